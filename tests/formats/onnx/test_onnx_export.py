"""An export is the source with new weights."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onert_train as ot
from onert_train.demo import __file__ as demo
from tests.formats.onnx.files import (
    assert_same,
    assert_trains,
    declared,
    dense,
    graph,
    node,
    normal,
    save,
    stock,
    trainer,
)

X, Y = normal(2, 4), normal(2, 2)
OUTSIDE = {"save_as_external_data": True, "location": "model.onnx.data"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def trained(path, **arguments):
    training = trainer(path, **arguments)
    training.step(X, Y)
    return training


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir() if each.is_file()}


@pytest.mark.parametrize("raw", [False, True])
def test_only_the_bytes_of_the_weights_change(path, raw):
    main = dense()
    main.doc_string = "kept"
    old = numpy_helper.to_array(main.initializer[2])
    main.initializer[2].CopyFrom(helper.make_tensor("v", 1, old.shape, old.tobytes() if raw else old, raw))
    unknown_field = b"\xfa\x07\x03new"
    path.write_bytes(source := save(path, main).read_bytes() + unknown_field)
    training = trained(path, trainable=["v"])
    training.export(path, overwrite_source=True)
    assert path.read_bytes() == source.replace(old.tobytes(), training.weights["v"].tobytes()) != source


def test_halves_that_are_stored_as_integers_are_replaced(path):
    halves = helper.make_tensor("w", onnx.TensorProto.FLOAT16, [4, 2], normal(4, 2).astype(np.float16))
    nodes = [node("Cast", "w", "wide", to=onnx.TensorProto.FLOAT), node("MatMul", "x wide", "y")]
    new = normal(4, 2).astype(np.float16)
    ot.load(save(path, graph(nodes, {"x": X}, {"y": Y}, w=halves))).source.export({"w": new}, path)
    onnx.checker.check_model(path)
    assert_same(stock(path, [X]), [X @ new.astype(np.float32)])


def test_external_data_goes_to_a_file_of_its_own(path):
    training = trained(save(path, dense(), **OUTSIDE), trainable=["w"])
    before, elsewhere = contents(path.parent), path.parent / "elsewhere"
    elsewhere.mkdir()
    for _ in range(2):
        training.export(elsewhere / "tuned.onnx")
    assert contents(path.parent) == before
    assert set(contents(elsewhere)) == {"tuned.onnx", "tuned.onnx.data"}
    assert_same(stock(elsewhere / "tuned.onnx", [X]), [training.predict(X)])


def test_an_export_over_the_source_leaves_its_data_file(path):
    training = trained(save(path, dense(), **OUTSIDE))
    before = contents(path.parent)
    training.export(path, overwrite_source=True)
    assert contents(path.parent)["model.onnx.data"] == before["model.onnx.data"]
    assert_same(stock(path, [X]), [training.predict(X)])


def test_a_failed_export_changes_nothing(path):
    training = trained(save(path, dense(), **OUTSIDE))
    path.with_name("tuned.onnx").write_bytes(b"earlier")
    path.with_name("tuned.onnx.data").mkdir()
    before = contents(path.parent)
    with pytest.raises(ot.Error, match="cannot write"):
        training.export(path.with_name("tuned.onnx"))
    assert contents(path.parent) == before


def test_formats_are_not_converted(path):
    with pytest.raises(ot.Error, match=r"End the name with \.onnx"):
        trainer(save(path, dense())).export(path.with_suffix(".tflite"))
    with pytest.raises(ot.Error, match="only a model that was read from ONNX"):
        ot.load(path.parent.joinpath(demo).with_name("clothes.tflite")).source.export({}, path)


def deduplicated():
    """As PyTorch writes two layers whose biases are equal by chance, and whose kernel is shared."""
    nodes = [
        node("Identity", "b1", "b2"),
        node("Identity", "w1", "w2"),
        node("Gemm", "x w1 b1", "h"),
        node("Tanh", "h", "t"),
        node("Gemm", "t w2 b2", "y"),
    ]
    return graph(nodes, {"x": X}, {"y": X}, w1=normal(4, 4), b1=np.zeros(4, np.float32))


@pytest.mark.parametrize("storage", [{}, {**OUTSIDE, "size_threshold": 0}, {"ir_version": 3, "opset": 8}])
def test_weights_that_were_equal_by_chance_train_apart(path, storage):
    main = deduplicated()
    if "ir_version" in storage:
        main.input.extend(declared(each.name, list(each.dims)) for each in main.initializer)
    assert_trains(save(path, main, **storage), X, normal(2, 4), ["w1", "b1", "b2"])
    onnx.checker.check_model(path.with_name("moved.onnx"))
    assert set(trainer(path.with_name("moved.onnx")).weights) == {"w1", "b1", "b2"}


def test_an_untrained_export_is_the_source(path):
    trainer(save(path, deduplicated())).export(path.with_name("same.onnx"))
    assert path.with_name("same.onnx").read_bytes() == path.read_bytes()


def test_an_earlier_export_keeps_its_own_data_until_it_is_replaced(tmp_path, monkeypatch):
    main = graph([node("MatMul", "x w", "y")], {"x": (1, 32)}, "y", w=normal(32, 32))
    source, path, x = (
        ot.load(save(tmp_path / "model.onnx", main, **OUTSIDE)).source,
        tmp_path / "tuned.onnx",
        normal(1, 32),
    )
    rename = os.replace

    def fail_for_the_model(old, new):
        return rename(old, new) if new != path else rename(old, tmp_path / "absent" / "folder")

    for factor in (1, 2, 3):
        source.export({"w": factor * np.eye(32, dtype="float32")}, path)
        assert len(list(tmp_path.glob("tuned.*data"))) == 1
        with monkeypatch.context() as patch, pytest.raises(ot.Error, match="cannot write"):
            patch.setattr(os, "replace", fail_for_the_model)
            source.export({"w": np.zeros((32, 32), "float32")}, path)
        np.testing.assert_allclose(stock(path, [x])[0], factor * x)


def test_no_write_replaces_the_data_of_the_source_or_of_a_renamed_export(path):
    training, tuned = trained(save(path, dense(), **OUTSIDE)), path.with_name("tuned.onnx")
    with pytest.raises(ot.Error, match="that the model was loaded from"):
        training.save_checkpoint(path.with_name("model.onnx.data"))
    training.export(tuned)
    best, wanted = tuned.rename(path.with_name("best.onnx")), training.predict(X)
    training.step(X, wanted + 1)
    training.export(tuned)
    assert_same(stock(best, [X]) + stock(tuned, [X]), [wanted, training.predict(X)])


def test_tuning_in_place_reuses_its_data_file_unless_a_copy_needs_it(path):
    save(path, dense(), **OUTSIDE)
    for _ in range(4):
        trained(path).export(path, overwrite_source=True)
    assert len(list(path.parent.glob("*.data"))) == 2
    (copy := path.with_name("copy.onnx")).write_bytes(path.read_bytes())
    wanted = stock(copy, [X])
    trained(path).export(path, overwrite_source=True)
    assert_same(stock(copy, [X]), wanted)
