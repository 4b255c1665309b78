"""Whole jobs on 12-megapixel images, under a limit on the process."""

import sys

import numpy as np
import pytest
from PIL import Image

import onert_train as ot
from recipes.benchmarks.architectures import write_model
from recipes.benchmarks.memory.photographs import SIZE, write_folder
from tests.compiler.test_limit import COMMAND, MIB, child, least_in

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def test_mobilenet_v2_trains_on_every_kind_within_128_mib_as_it_does_without_a_limit(tmp_path):
    write_model("mobilenet_v2", tmp_path / "model.tflite")
    write_folder(tmp_path / "photos", 2)
    job = "model.tflite --data photos --new-head --trainable all --scale 1/255 --batch-size 8 --threads 2"
    words = [*job.split(), "--learning-rate", "1e-5", "--force", "--export"]
    run, peak = child(
        tmp_path, COMMAND, *words, "tight.tflite", "--report", "a.html", "--memory-limit", "128MiB"
    )
    assert run.returncode == 0, run.stderr
    assert peak <= 128 * MIB
    assert child(tmp_path, COMMAND, *words, "free.tflite")[0].returncode == 0
    x = np.random.default_rng(0).random((1, 224, 224, 3), np.float32)
    tight, free = (ot.Session(ot.load(tmp_path / f"{name}.tflite")).run([x])[0] for name in ("tight", "free"))
    np.testing.assert_allclose(tight, free, atol=1e-3)


def test_mobilenet_v2_keeps_both_its_replicas_in_64_mib(tmp_path):
    write_model("mobilenet_v2", tmp_path / "model.tflite")
    settings = {"loss": "mse", "optimizer": ot.optimizers.Adam(), "batch_size": 8, "threads": 2}
    plan = ot.Trainer(ot.load(tmp_path / "model.tflite"), **settings, memory_budget="64MiB").plan
    assert plan.lanes == 2


@pytest.mark.parametrize("mask", ["png", "tif"])
def test_a_segmenter_reads_and_writes_large_masks_within_the_figure_that_a_refusal_gives(tmp_path, mask):
    b = ot.Builder()
    b.finish(b.conv2d(b.input((1, 32, 32, 3)), 2, 1)).write(tmp_path / "model.tflite")
    colours = Image.fromarray(np.uint8([[[200, 0, 0], [0, 0, 200]]])).resize(SIZE, Image.Resampling.NEAREST)
    for folder, suffix in ("images", "png"), ("masks", mask):
        (tmp_path / "data" / folder).mkdir(parents=True)
        colours.save(first := tmp_path / "data" / folder / f"0.{suffix}", compress_level=1)
        first.with_stem("1").hardlink_to(first)
    train = (
        "model.tflite --data data --new-head --scale 1/255 --learning-rate 0.01 --force --export tuned.tflite"
    )
    for words in train.split(), ["predict", "tuned.tflite", "--data", "data/images", "--out", "found"]:
        refused, peak = child(tmp_path, COMMAND, *words, "--memory-limit", "40MiB")
        assert peak < 80 * MIB
        least = least_in(refused.stderr)
        assert least < 80 or "0.tif takes" in refused.stderr or "1.tif takes" in refused.stderr
        run, peak = child(tmp_path, COMMAND, *words, "--memory-limit", f"{least}MiB")
        assert run.returncode == 0, run.stderr
        assert peak <= least * MIB
    assert Image.open(tmp_path / "found/0.png").size == SIZE
