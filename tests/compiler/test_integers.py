"""Frozen quantized layers run in integers, and give their runtime's numbers."""

import platform

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnxruntime.quantization import QuantFormat, QuantType

import onert_train as ot
from onert_train.ops.integer import IntegerAdd, IntegerLayer, IntegerPool2D
from tests.formats import test_quantized_onnx as onnx_files
from tests.formats.test_quantized_tflite import Quantizer, X, Y, network
from tests.formats.tflite_files import ints, normal, options


class Integers(ot.observers.Observer):
    """Notes the layers that run in integers, for each graph that is compiled."""

    def __init__(self):
        self.kinds = []

    def on_compile(self, stage, graph):
        if stage == "placed":
            found = [
                x for x in graph.operations if isinstance(x.op, IntegerLayer | IntegerPool2D | IntegerAdd)
            ]
            self.kinds.append([each.origin.kind for each in found])


def residual_block(scheme):
    s, steps = Quantizer(scheme), {"strideW": 1, "strideH": 1}
    x = s.input(1, 6, 6, 2, name="x", **s.range(-2, 2.1))
    border = s.constant(np.array([[0, 0], [1, 1], [2, 0], [0, 0]], "int32"))
    x = s.operator("PAD", [x, border], shape=(1, 8, 8, 2), **s.range(-2, 2.1))
    conv = options("Conv2D", padding=1, fusedActivationFunction=1, **steps)
    inputs = [x, *s.weights("first", x, normal(20, 3, 3, 2) / 4, 0)]
    x = s.operator("CONV_2D", inputs, conv, shape=(1, 6, 6, 20), **s.range(-1, 4))
    inputs = [x, *s.weights("second", x, normal(1, 3, 3, 20) / 3, 3)]
    conv = options("DepthwiseConv2D", depthMultiplier=1, **steps)
    y = s.operator("DEPTHWISE_CONV_2D", inputs, conv, shape=(1, 6, 6, 20), **s.range(-3, 2))
    # Twice the summands' scale makes half of the sums ties, as a quarter of the averages are.
    x = s.operator("ADD", [x, y], options("Add"), shape=(1, 6, 6, 20), **s.range(-3, 7))
    pool = options("Pool2D", strideW=2, strideH=2, filterWidth=2, filterHeight=2)
    x = s.operator("AVERAGE_POOL_2D", [x], pool, shape=(1, 3, 3, 20), **s.range(-3, 7))
    mean = options("Reducer", keepDims=False)
    s.operator("MEAN", [x, ints(1, 2)], mean, name="y", shape=(1, 20), **s.range(-1, 2.3))
    return s


def litert(path):
    """With XNNPACK, as applications get it."""
    interpreter, results = Interpreter(str(path), num_threads=1), []
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    (scale, zero_point), (out_scale, out_zero_point) = source["quantization"], result["quantization"]
    for x in (np.rint(X / scale) + zero_point).astype(source["dtype"]):
        interpreter.set_tensor(source["index"], x[None])
        interpreter.invoke()
        results.append(interpreter.get_tensor(result["index"]).astype("float32"))
    return (np.concatenate(results) - out_zero_point) * out_scale


@pytest.fixture
def int8(tmp_path):
    return network("int8").save(tmp_path / "int8.tflite")


@pytest.mark.parametrize("scheme", ["int8", "uint8"])
def test_a_session_gives_literts_integers(tmp_path, scheme):
    path, seen = residual_block(scheme).save(tmp_path / "block.tflite"), Integers()
    (ours,) = ot.Session(ot.load(path), observers=[seen]).run([X])
    assert seen.kinds[0] == ["CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "AVERAGE_POOL_2D", "MEAN"]
    # On Arm, LiteRT rounds some sums the other way than it does on x86: in uint8, a seventh of these outputs.
    levels = np.rint(abs(ours - litert(path)) * 255 / 3.3)
    assert levels.max() <= 1
    assert levels.mean() < (0.2 if (platform.machine(), scheme) == ("aarch64", "uint8") else 0.01)
    for settings in ({"backends": ["reference"]}, {"observers": [ot.observers.MinMax()]}):
        np.testing.assert_array_equal(ot.Session(ot.load(path), **settings).run([X])[0], ours)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_a_session_gives_onnx_runtimes_integers(tmp_path, form):
    settings = {"quant_format": form, "per_channel": True, "activation_type": QuantType.QUInt8}
    path, seen = onnx_files.quantized(tmp_path, **settings), Integers()
    (ours,) = ot.Session(ot.load(path), observers=[seen]).run([onnx_files.X])
    assert len(seen.kinds[0]) == 3
    np.testing.assert_allclose(ours, onnx_files.stock(path), atol=1 / 255)


@pytest.mark.parametrize(("trained", "frozen"), [("dense", 3), ("second", 1), ("first", 0)])
def test_a_step_keeps_floats_where_a_gradient_passes(int8, trained, frozen):
    seen, loss = Integers(), "sparse_categorical_crossentropy"
    settings = {
        "loss": loss,
        "optimizer": ot.optimizers.SGD(0.1),
        "batch_size": 8,
        "trainable": [trained],
        "observers": [seen],
    }
    ot.Trainer(ot.load(int8), **settings).step(X[:8], Y[:8])
    assert len(seen.kinds[-1]) == frozen


def test_a_layer_that_is_placed_by_its_float_operation_stays_one(int8):
    seen = Integers()
    ot.Session(ot.load(int8), placement={"Conv2D": "reference"}, observers=[seen]).run([X])
    assert seen.kinds[0] == ["MAX_POOL_2D", "FULLY_CONNECTED"]


def test_nan_in_a_sample_is_not_lost_among_the_integers(int8):
    x, model = X[:8].copy(), ot.load(int8)
    x[5, 1, 2, 0] = np.nan
    assert np.isnan(ot.Session(model).run([x])[0]).any(axis=1).tolist() == [at == 5 for at in range(8)]
    for backend in ("native", "reference"):
        settings = {"optimizer": ot.optimizers.SGD(0.1), "trainable": ["dense"], "backends": [backend]}
        trainer = ot.Trainer(model, loss="sparse_categorical_crossentropy", batch_size=8, **settings)
        with pytest.raises(ot.NonFiniteError, match="holds nan in sample 5"):
            trainer.step(x, Y[:8])
        with pytest.raises(ot.NonFiniteError, match="NaN reaches a quantized layer"):
            trainer.evaluate(x, Y[:8])
