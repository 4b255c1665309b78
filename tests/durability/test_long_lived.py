"""A process that tunes again and again, and a model that is tuned again and again, stay the same size."""

import gc
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import onert_train as ot
from onert_train.data import load_data
from onert_train.ir.errors import DataError
from tests.formats.gguf_files import write_model
from tests.formats.onnx.files import graph, node, normal, save
from tests.support import classifier_data, classifier_trainer, small_classifier
from tests.tasks.test_chat import CHATS, METADATA, TOKENS

QUICK = {"epochs": 1, "threads": 1, "force": True, "progress": False}
X = np.random.default_rng(0).random((24, 4), np.float32)
Y = np.arange(24) % 3


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dense_file(suffix):
    path = Path(f"model{suffix}")
    if suffix == ".onnx":
        nodes = [node("MatMul", "x v", "h"), node("MatMul", "h w", "z"), node("Softmax", "z", "y")]
        save(path, graph(nodes, {"x": ("n", 4)}, {"y": ("n", 3)}, v=normal(4, 16), w=normal(16, 3)))
    else:
        net = ot.Builder()
        net.finish(net.dense(net.dense(net.input([1, 4]), 16), 3, activation="softmax")).write(path)
    return path


def table():
    np.savetxt("rows.csv", np.c_[X, Y], delimiter=",", fmt="%g", header="a,b,c,d,label", comments="")
    return "rows.csv"


def tune_tflite():
    ot.finetune(
        dense_file(".tflite"), table(), new_head=True, export="tuned.tflite", report="a.html", **QUICK
    )


def tune_onnx():
    ot.finetune(dense_file(".onnx"), table(), lora=2, export="tuned.onnx", memory_budget="1MiB", **QUICK)
    ot.evaluate("tuned.onnx", "rows.csv", progress=False)


def step_and_run():
    small_classifier().write(Path("model.tflite"))
    x, y = classifier_data(8)
    classifier_trainer(ot.load("model.tflite")).fit(x, y, validation=(x, y), patience=1, progress=False)
    ot.Session(ot.load("model.tflite")).run([x])


def read_images():
    for number in range(4):
        Path(folder := f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30), (number, 0, 0)).save(f"{folder}/{number}.{('jpg', 'png')[number // 2]}")
    net = ot.Builder()
    load_data("photos", net.finish(net.dense(net.flatten(net.input([1, 8, 8, 3])), 2)))


def fail():
    Path("bad.csv").write_text("a,b,c,d,label\n1,2,3,4,x\n1,2,,4,y\n")
    try:
        ot.finetune(dense_file(".tflite"), "bad.csv", **QUICK)
    except DataError:
        return
    pytest.fail("the empty cell was taken")


def handles():
    mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if "(deleted)" in line]
    return len([*Path("/proc/self/fd").iterdir()]), len(mappings)


@pytest.mark.parametrize("work", [tune_tflite, tune_onnx, step_and_run, read_images, fail])
def test_what_is_dropped_goes_without_the_cycle_collector(work):
    work()  # Imports make cycles.
    gc.collect()
    gc.disable()
    try:
        before = handles()
        work()
        assert handles() == before
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect(1)
        kinds = {type(each) for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert not [kind for kind in kinds if kind.__module__.startswith("onert_train")]


@pytest.mark.thorough
def test_thirty_runs_hold_no_more_objects_than_ten():
    blocks = []
    for number in range(1, 31):
        tune_tflite()
        tune_onnx()
        if number % 10 == 0:
            gc.collect()  # It also empties Python's lists of free objects.
            blocks.append(sys.getallocatedblocks())
    assert blocks[2] - blocks[0] < 1000, blocks


CHANGES = {
    "lora": lambda model, day: ot.add_lora(model, rank=2),
    "new head": lambda model, day: ot.replace_head(model, [f"{day}{name}" for name in "abc"]),
    "classes": lambda model, day: ot.add_classes(ot.replace_head(model, list("ab")), [f"c{day}"]),
}


@pytest.mark.parametrize("suffix", [".tflite", ".circle", ".onnx"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_is_tuned_daily_does_not_grow(suffix, change):
    path, sizes = dense_file(suffix), []
    for day in range(4):
        trainer = classifier_trainer(CHANGES[change](ot.load(path), day), threads=1)
        trainer.step(X[:8], Y[:8])
        trainer.export(path := Path(f"{day}{suffix}"))
        sizes.append(path.stat().st_size)
    assert sizes[3] <= sizes[1] <= sizes[0] + 16, sizes  # Buffers start on multiples of 16.


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*more precisely")
def test_a_language_model_that_is_tuned_daily_does_not_grow():
    path, sizes = write_model(Path("model.gguf"), vocabulary=len(TOKENS), blocks=1, metadata=METADATA), []
    for day in range(3):
        ot.finetune(path, CHATS[:20], export=(path := Path(f"{day}.gguf")), **QUICK)
        sizes.append(path.stat().st_size)
    assert len(set(sizes)) == 1, sizes
