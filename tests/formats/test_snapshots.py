"""A model's file is written again while it trains."""

import gc
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onert_train as ot
from onert_train.files import snapshots
from onert_train.files.snapshots import map_file


def save_tflite(width):
    b = ot.Builder()
    model = b.finish(b.dense(b.dense(b.input([1, width]), width), 2))
    ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD()).export("model.tflite")
    return "model.tflite", Path("model.tflite")


def save_onnx(width):
    random = np.random.default_rng(0)
    shapes = {"a": (width, width), "b": (width, 2)}
    kernels = [
        numpy_helper.from_array(random.normal(0, 0.05, x).astype("f"), name) for name, x in shapes.items()
    ]
    nodes = [helper.make_node("MatMul", ["x", "a"], ["h"]), helper.make_node("MatMul", ["h", "b"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, 1, [1, size]) for name, size in (("x", width), ("y", 2)))
    model = helper.make_model(helper.make_graph(nodes, "two", [x], [y], kernels))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="model.data", size_threshold=0)
    return "model.onnx", Path("model.data")


class Rewrite(ot.Callback):
    def __init__(self, path, content):
        self._path, self._content = path, content

    def on_step(self, trainer, record):
        self._path.write_bytes(self._content)


def run(model, width, **keywords):
    trainer = ot.Trainer(ot.load(model), loss="mse", optimizer=ot.optimizers.SGD(1e-4), trainable="last:1")
    x = np.random.default_rng(0).random((8, width), np.float32)
    trainer.fit(x, x[:, :2], epochs=3, cache=False, progress=False, **keywords)
    trainer.export(f"tuned{Path(model).suffix}")
    return {each.name: each.read_bytes() for each in Path().glob("tuned*")}


def refuse_lease(*arguments):
    raise PermissionError


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("is_emptied", [False, True])
@pytest.mark.parametrize(("width", "is_own"), [(8, True), (600, True), (600, False)])
@pytest.mark.parametrize("save", [save_tflite, save_onnx])
def test_the_export_is_that_of_an_undisturbed_run(save, width, is_own, is_emptied, monkeypatch):
    model, file = save(width)
    wanted = run(model, width)
    if not is_own:
        monkeypatch.setattr(snapshots.Original, "lease", refuse_lease)
    assert (
        run(model, width, callbacks=[Rewrite(file, b"" if is_emptied else file.read_bytes()[::-1])]) == wanted
    )


@pytest.mark.parametrize("save", [save_tflite, save_onnx])
def test_without_room_for_a_copy_the_run_stops_and_is_saved(save, monkeypatch):
    model, file = save(600)
    wanted, content = run(model, 600), file.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ot.Error, match=f"{file} was written again"):
        patch.setattr("tempfile.tempdir", "absent")
        run(model, 600, callbacks=[Rewrite(file, b"")], checkpoint="run")
    file.write_bytes(content)
    assert run(model, 600, resume="run") == wanted


def test_a_large_file_is_not_copied_until_it_is_written_and_leaves_nothing_open():
    (path := Path("large").absolute()).write_bytes(bytes(2**21))
    gc.collect()
    descriptors, data = len(os.listdir("/proc/self/fd")), map_file(path)  # noqa: PTH208
    assert str(path) in Path("/proc/self/maps").read_text()
    del data
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # A lease would refuse this.
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208
