"""A weight that a file stores twice trains as one."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onert_train as ot
from tests.formats.onnx.files import graph, node, save, stock, trainer
from tests.formats.test_quantized_tflite import parameters
from tests.formats.tflite_files import Sketch, normal, options, run_litert

TABLE, X = normal(7, 5) / 2, normal(4, 7, seed=1)
TOKENS = np.arange(4)


def autoencoder(path, is_folded=True, first="MatMul"):
    nodes = [node(first, "table x" if first == "Gather" else "x table", "h"), node("Tanh", "h", "t")]
    nodes += [node("MatMul", "t mix", "m"), *([] if is_folded else [node("Transpose", "table", "copy")])]
    constants = {"table": TABLE, "mix": normal(5, 5), **({"copy": TABLE.T} if is_folded else {})}
    inputs = {"x": TOKENS if first == "Gather" else X}
    return save(path, graph([*nodes, node("MatMul", "m copy", "y")], inputs, {"y": [4, 7]}, **constants))


def stored(path):
    return {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}


@pytest.mark.parametrize(("first", "x"), [("MatMul", X), ("Gather", TOKENS)])
@pytest.mark.parametrize("trainable", ["all", "last:1", "cop*"])
def test_two_copies_train_as_the_weight_stored_once(first, x, trainable, tmp_path):
    twice = trainer(autoencoder(tmp_path / "twice.onnx", first=first), 4, trainable=trainable)
    once = trainer(autoencoder(tmp_path / "once.onnx", False, first), 4, trainable=list(twice.weights))
    for each in (twice, once) * 2:
        each.step(x, X)
    twice.export(tmp_path / "tuned.onnx")
    after = stored(tmp_path / "tuned.onnx")
    np.testing.assert_allclose(after["table"], once.weights["table"], atol=1e-4)
    assert np.array_equal(after["copy"], after["table"].T) and not np.array_equal(after["table"], TABLE)


def test_freezing_the_copy_freezes_the_weight_and_naming_it_unties_it(tmp_path):
    path = autoencoder(tmp_path / "model.onnx")
    assert list(trainer(path, 4, freeze="copy").weights) == ["mix"]
    apart = trainer(path, 4, trainable=["table", "copy"])
    apart.step(X, X)
    apart.export(tmp_path / "tuned.onnx")
    assert not np.allclose(apart.weights["copy"], apart.weights["table"].T)
    np.testing.assert_allclose(stock(tmp_path / "tuned.onnx", [X])[0], apart.predict(X), atol=1e-4)


@pytest.mark.parametrize(("first", "x", "kernels"), [("MatMul", X, 2), ("Gather", TOKENS, 1)])
def test_copies_share_an_adapter_or_take_none(first, x, kernels, tmp_path):
    base = ot.load(autoencoder(tmp_path / "model.onnx", first=first))
    model = ot.add_lora(base, rank=2)
    tuned = ot.Trainer(
        model, loss="mse", optimizer=ot.optimizers.Adam(0.05), batch_size=4, trainable=["new", "table"]
    )
    for _ in range(3):
        tuned.step(x, X)
    tuned.export(tmp_path / "tuned.onnx")
    tuned.save_adapter(tmp_path / "adapter.safetensors")
    after, again = stored(tmp_path / "tuned.onnx"), ot.load_adapter(base, tmp_path / "adapter.safetensors")
    assert len(model.added) == 2 * kernels and np.array_equal(after["copy"], after["table"].T)
    np.testing.assert_allclose(stock(tmp_path / "tuned.onnx", [x])[0], tuned.predict(x), atol=1e-4)
    np.testing.assert_allclose(ot.Session(again).run([x])[0], tuned.predict(x), atol=1e-4)


def test_a_new_head_is_no_copy(tmp_path):
    model = ot.replace_head(ot.load(autoencoder(tmp_path / "model.onnx")), 7)
    assert [weight.role for weight in ot.list_weights(model)] == ["learned"] * len(ot.list_weights(model))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_tflite_copies_stay_alike(dtype, tmp_path):
    s = Sketch()
    x, table = s.input(1, 7), (TABLE * 80).astype(dtype) if dtype == "int8" else TABLE.astype(dtype)
    for name, array, axis in (("table", table.T, 1), ("copy", table, 0)):
        fields = (
            {"quantization": parameters(np.linspace(0.01, 0.02, 7), axis=axis)} if dtype == "int8" else {}
        )
        kernel = s.constant(np.ascontiguousarray(array), name=name, **fields)
        kernel = kernel if dtype == "float32" else s.operator("DEQUANTIZE", [kernel], shape=array.shape)
        x = s.operator("FULLY_CONNECTED", [x, kernel, -1], options("FullyConnected"), shape=(1, len(array)))
    tuned = trainer(s.save(tmp_path / "model.tflite"), 4)
    assert list(tuned.weights) == ["table"] and tuned.step(X, X) > tuned.step(X, X)
    tuned.export(tmp_path / "tuned.tflite")
    np.testing.assert_allclose(
        run_litert(tmp_path / "tuned.tflite", [X[:1]])[0], tuned.predict(X[:1]), atol=1e-4
    )
    assert [weight.role for weight in ot.list_weights(ot.load(tmp_path / "tuned.tflite"))] == [
        "learned",
        "copy",
    ]


def test_the_zeros_and_ones_of_new_layers_are_not_tied():
    b = ot.Builder()
    x = b.input([1, 4])
    for kernel in (np.zeros((4, 4)), np.ones((4, 4)), np.eye(4)) * 2:
        x = b.dense(x, 4, kernel=kernel, bias=np.array([0, 1, 0, 0]))
    assert {weight.role for weight in ot.list_weights(b.finish(x))} == {"learned"}
