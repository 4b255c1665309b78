import json
import re

import numpy as np
import pytest

import onert_train as ot
from tests.formats.tflite_files import Sketch, normal


@pytest.fixture
def train(cli, model, data, tmp_path):
    """Trains for an epoch of five batches, and gives the tuned model's outputs."""

    def train(*flags):
        outcome = cli(
            model, "--data", data, "--scale", "1/255", "--force", "--export", tmp_path / "out.tflite", *flags
        )
        assert outcome.status == 0, outcome.err
        return outputs(tmp_path / "out.tflite")

    return train


def outputs(path):
    return ot.Session(ot.load(path)).run([np.eye(12, dtype=np.float32)])[0]


def test_the_runtime_flags_reach_the_compiler(cli, model, data):
    flags = "--executor parallel --planner bump --sequence-limit 2 --place 0=reference --place SOFTMAX=native"
    for words in ((model, "--data", data, "--learning-rate", 0.01), ("inspect", model)):
        assert cli(*words, *flags.split()).field("Memory").endswith("on native and reference")
    assert cli("profile", model, "--runs", 1, *flags.split()).status == 0


@pytest.mark.thorough
def test_training_on_xla_matches_native(train, cli, model):
    np.testing.assert_allclose(train("--backends", "xla:nchw", "--executor", "dataflow"), train(), atol=1e-4)
    assert re.search(r"FULLY_CONNECTED .* xla ", cli("inspect", model, "--place", "FULLY_CONNECTED=xla").out)


@pytest.mark.parametrize("command", ["train", "inspect", "profile"])
def test_the_observer_flags(command, cli, model, data, tmp_path):
    files = ("--trace", tmp_path / "t.json", "--minmax", tmp_path / "m.bin", "--dump", tmp_path / "dumps")
    outcome = cli(command, model, *files, "--verbose", *(("--data", data) if command == "train" else ()))
    assert outcome.status == 0
    assert "training plan" in outcome.err and "training plan" not in outcome.out
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {"run", "forward", "backward", "update"} <= {event.get("cat") for event in events}
    assert (tmp_path / "m.bin").read_bytes().startswith(b"DMMO") and (tmp_path / "m.bin").stat().st_size > 60
    assert list((tmp_path / "dumps/compilation-1").glob("*-training-plan.dot"))


def test_outputs_overwrite_no_input(cli, model, data):
    before = model.read_bytes(), data.read_bytes()
    for flag, path in (("--trace", model), ("--minmax", data)):
        assert "would overwrite" in cli(model, "--data", data, flag, path).err
    assert "would overwrite" in cli("profile", model, "--exec-time", model).err
    assert (model.read_bytes(), data.read_bytes()) == before


def test_profile(cli, model):
    outcome = cli("profile", model, "--runs", 3)
    assert (outcome.status, outcome.err) == (0, "")
    assert "3 training runs" in outcome.out
    assert re.search(r"0 +FULLY_CONNECTED +native +\d+( +[\d.]+){3} +[\d.]+% +[\d.]+ +body", outcome.out)
    assert "training step on 32 samples" in outcome.field("Unwatched")
    assert "one at a time" in outcome.field("Watched")
    outcome = cli("profile", model, "--inference")
    assert (
        "inference on 1 sample" in outcome.out and "SOFTMAX" in outcome.out and "Backward" not in outcome.out
    )


def test_input_shape(cli, tmp_path):
    s = Sketch()
    s.operator(
        "MUL", [s.input(1, 1, 4, name="serving_default_audio:0", shapeSignature=[-1, -1, 4]), normal(4)]
    )
    model = s.save(tmp_path / "open.tflite")
    assert "--input-shape sets them" in cli("inspect", model).out
    for shape in ("1x7x4", "audio=1x7x4", "0=1x7x4"):
        outcome = cli("profile", model, "--inference", "--input-shape", shape, "--trace", tmp_path / "t.json")
        assert outcome.status == 0 and "--input-shape sets them" not in outcome.out
        assert "float32[1, 7, 4]" in (tmp_path / "t.json").read_text()
    for shape, message in (("1x7x5", "dynamic dimensions"), ("video=1x7x4", "audio"), ("1,7,4", "1x100x40")):
        assert message in cli("profile", model, "--inference", "--input-shape", shape).err


def test_measuring_then_scheduling(cli, model, data, tmp_path):
    times = tmp_path / "exec_time.json"
    assert "--exec-time" in cli(model, "--data", data, "--schedule", times).err
    assert cli("profile", model, "--exec-time", times, "--runs", 1).status == 0
    stored = json.loads(times.read_text())
    assert {"cpu/training", "reference/training"} <= stored.keys()
    outcome = cli(model, "--data", data, "--schedule", times)
    assert outcome.status == 0
    assert re.search(r"operators? on (native|reference)", outcome.field("Schedule"))


@pytest.mark.parametrize(
    ("flags", "make"),
    [
        ("--optimizer rmsprop --clip-value 0.01", lambda: ot.optimizers.RMSprop(1e-3, clip_value=0.01)),
        ("--optimizer lion --accumulate 2", lambda: ot.optimizers.Lion(1e-4, accumulate=2)),
        (
            "--optimizer sgd --learning-rate 1 --lr-schedule cosine --warmup 2 --clip-norm 0.1",
            lambda: ot.optimizers.SGD(ot.optimizers.cosine_decay(1, 5, warmup=2), clip_norm=0.1),
        ),
        (
            "--optimizer optax.sgd --learning-rate 1 --lr-schedule cosine --warmup 2 --clip-norm 0.1",
            lambda: ot.optimizers.SGD(ot.optimizers.cosine_decay(1, 5, warmup=2), clip_norm=0.1),
        ),
        (
            "--optimizer optax.sgd --learning-rate 1 --lr-schedule linear --accumulate 2 --clip-value 0.01",
            lambda: ot.optimizers.SGD(ot.optimizers.linear_decay(1, 2), accumulate=2, clip_value=0.01),
        ),
    ],
)
def test_the_optimizer_flags_match_python(flags, make, train, model, samples, tmp_path):
    x, y = samples
    trainer = ot.Trainer(ot.load(model), loss="sparse_categorical_crossentropy", optimizer=make())
    trainer.fit(x[:160].reshape(-1, 12) / np.float32(255), y[:160], progress=False)
    trainer.export(tmp_path / "python.tflite")
    wanted, start = outputs(tmp_path / "python.tflite"), outputs(model)
    np.testing.assert_allclose(train(*flags.split()), wanted, atol=np.abs(wanted - start).max() / 100)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--place xla", 2, "CONV_2D=xla"),
        ("--place 9=native", 1, "operators are 0 to 2"),
        ("--place 0=gpu", 1, "no backend 'gpu'"),
        ("--place 0=native --schedule t.json", 2, "not allowed with"),
        ("--optimizer lamb", 2, "optax.NAME"),
        ("--optimizer optax.chain", 1, "lamb"),
        ("--warmup 2", 1, "Add --lr-schedule"),
        ("--lr-schedule cosine --warmup 5", 1, "schedule's 5 updates"),
        ("--resume", 1, "need --checkpoint"),
        ("--accumulate 6 --epochs 1", 1, "never update"),
    ],
)
def test_wrong_flags(flags, status, message, cli, model, data):
    outcome = cli(model, "--data", data, *flags.split())
    assert outcome.status == status and message in outcome.err
