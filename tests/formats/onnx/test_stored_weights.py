"""Files from ONNX Runtime's own quantizers and converters, held against ONNX Runtime."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

import onert_train as ot
from tests.formats.onnx.files import graph, node, normal, reseed, save, stock

MICROSOFT = {"domain": "com.microsoft"}


@pytest.fixture(autouse=True)
def seeded():
    reseed()


def encoder(path):
    """Its rows of 40 numbers end in part of a block."""
    nodes = [
        node("Gather", "table x", "e"),
        node("MatMul", "e w", "h"),
        node("Add", "h b", "a"),
        node("Tanh", "a", "t"),
        node("ReduceMean", "t axes", "m", keepdims=0),
        node("MatMul", "m v", "p"),
        node("Add", "p c", "y"),
    ]
    weights = {"w": normal(32, 40) / 6, "b": normal(40) / 4, "v": normal(40, 6) / 3, "c": normal(6) / 4}
    main = graph(
        nodes, {"x": np.zeros((1, 3), np.int64)}, {"y": ["n", 6]}, table=normal(20, 32), axes=[1], **weights
    )
    main.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return save(path, main, opset=21, ir_version=10), np.abs(normal(8, 3) * 6).astype(np.int64) % 20


def network(path):
    """Has every kind of operator that the quantizer turns into one on integers."""
    nodes = [
        node("Conv", "x w b", "c", pads=[1] * 4),
        node("LeakyRelu", "c", "r"),
        node("Pad", "r pads", "padded"),
        node("MaxPool", "padded", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p u", "d"),
        node("Sigmoid", "d", "s"),
        node("Mul", "p s", "m"),
        node("Add", "m p", "a"),
        node("Concat", "a d", "j", axis=1),
        node("AveragePool", "j", "q", kernel_shape=[2, 2]),
        node("GlobalAveragePool", "q", "g"),
        node("Reshape", "g shape", "f"),
        node("MatMul", "f k", "h"),
        node("Gemm", "h v e", "y", transB=1),
    ]
    weights = {
        "w": normal(8, 2, 3, 3) / 3,
        "b": normal(8) / 4,
        "u": normal(8, 8, 1, 1) / 3,
        "k": normal(16, 12) / 4,
    }
    weights |= {"v": normal(6, 12) / 3, "e": normal(6) / 4, "shape": [-1, 16], "pads": [0, 0, 1, 1] * 2}
    return save(path, graph(nodes, {"x": ["n", 2, 4, 4]}, {"y": ["n", 6]}, **weights)), normal(8, 2, 4, 4)


def halves(**settings):
    return lambda path, x: onnx.save(convert_float_to_float16(onnx.load(path), **settings), path)


def n_bits(**settings):
    def convert(path, x):
        quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16, **settings)
        quantizer.process()
        onnx.save(quantizer.model.model, path)

    return convert


def bnb4(kind):
    def convert(path, x):
        quantizer = MatMulBnb4Quantizer(onnx.load(path), kind, 16)
        quantizer.process()
        onnx.save(quantizer.model.model, path)

    return convert


def dynamic(**settings):
    return lambda path, x: quantize_dynamic(path, path, **{"weight_type": QuantType.QUInt8} | settings)


def operators(**settings):
    def convert(path, x):
        feeds = iter([{"x": x}])
        reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
        types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
        quantize_static(path, path, reader, QuantFormat.QOperator, **types | settings)

    return convert


def optimized(path, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options)


def external(path, x):
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=64)


TABLES = {"op_types_to_quantize": ("MatMul", "Gather")}
# The model, its conversions, an operator that they give, and the relative error that is allowed.
SCHEMES = {
    "float16": (encoder, [halves()], "MatMul", 0.003),
    "float16 inside": (network, [halves(keep_io_types=True)], "Cast", 0.003),
    "4 bits": (encoder, [n_bits(is_symmetric=True), external], "MatMulNBits", 1e-4),
    "4 bits, zero points": (encoder, [n_bits(**TABLES)], "GatherBlockQuantized", 1e-4),
    "4 bits, float16": (encoder, [n_bits(), halves(keep_io_types=True)], "MatMulNBits", 0.005),
    "8 bits in blocks": (encoder, [n_bits(bits=8)], "MatMulNBits", 1e-4),
    "4-bit QDQ": (encoder, [n_bits(quant_format=QuantFormat.QDQ)], "DequantizeLinear", 0.02),
    "NF4": (encoder, [bnb4(1)], "MatMulBnb4", 1e-4),
    "FP4": (encoder, [bnb4(0)], "MatMulBnb4", 1e-4),
    "dynamic": (
        encoder,
        [dynamic(weight_type=QuantType.QInt8, per_channel=True, reduce_range=True)],
        "MatMulInteger",
        0.03,
    ),
    "dynamic, fused": (encoder, [dynamic(), optimized], "DynamicQuantizeMatMul", 0.03),
    "dynamic convolutions": (network, [dynamic()], "ConvInteger", 0.03),
    "QOperator": (network, [operators()], "QLinearConcat", 0.03),
    "QOperator, per channel": (
        network,
        [operators(weight_type=QuantType.QInt8, per_channel=True, reduce_range=True)],
        "QGemm",
        0.03,
    ),
    "QOperator, sequences": (encoder, [operators()], "QLinearAdd", 0.03),
}


def kinds(path):
    return {each.op_type for each in onnx.load(path).graph.node}


def assert_near(got, wanted, tolerance):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def tuned(model, x, y, out, tolerance, rate=0.02, **settings):
    """Returns what the export gives in ONNX Runtime, which is what the trainer predicts."""
    trainer = ot.Trainer(
        model, loss="mse", optimizer=ot.optimizers.Adam(rate), batch_size=8, threads=1, **settings
    )
    for _ in range(40):
        trainer.step(x, y)
    trainer.export(out)
    (after,) = stock(out, [x])
    assert_near(after, trainer.predict(x), max(3 * tolerance, 0.03))
    return after.astype(np.float32)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_runs_learns_and_exports(tmp_path, scheme):
    make, conversions, kind, tolerance = SCHEMES[scheme]
    (path, x), out = make(tmp_path / "model.onnx"), tmp_path / "out.onnx"
    for convert in conversions:
        convert(path, x)
    assert kind in kinds(path)
    model, (before,) = ot.load(path), stock(path, [x])
    (ours,) = ot.Session(model, threads=1).run([x])
    assert ours.dtype == before.dtype
    assert_near(ours, before, tolerance)

    y = -2 * before.astype(np.float32)  # Beyond the file's ranges.
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        after = tuned(ot.add_lora(model, rank=4), x, y, out, tolerance)
    assert np.mean((after - y) ** 2) < 0.2 * np.mean((before - y) ** 2)
    assert any("8 bits in 2 adapted" in str(each.message) for each in said) == ("4" in scheme)
    assert kinds(out) == {each.replace("Bnb4", "NBits") for each in kinds(path)}
    exported = onnx.load(out).graph
    assert {each.name for each in exported.initializer} <= {
        name for each in exported.node for name in each.input
    }
    assert_near(ot.Session(ot.load(out), threads=1).run([x])[0], after, 2 * tolerance)

    y = y[:, :2] / 4 + 1
    after = tuned(ot.replace_head(model, 2), x, y, out, 3 * tolerance)
    assert np.mean((after - y) ** 2) < 0.2 * np.mean(y**2)


@pytest.mark.parametrize("scheme", ["float16", "4 bits", "dynamic"])
def test_an_encoder_takes_a_first_head(tmp_path, scheme):
    make, conversions, _, tolerance = SCHEMES[scheme]
    path, x = make(tmp_path / "model.onnx")
    for convert in conversions:
        convert(path, x)
    y = normal(8, 2) / 4 + 1
    after = tuned(
        ot.add_head(ot.load(path), 2), x, y, tmp_path / "out.onnx", tolerance, 0.05, trainable="new"
    )
    assert np.mean((after - y) ** 2) < 0.2 * np.mean(y**2)


def test_a_4_bit_head_with_a_bias_keeps_its_classes(tmp_path):
    layer = node("MatMulNBits", "x w s z - b", "y", K=32, N=3, bits=4, block_size=16, **MICROSOFT)
    weights = {"w": (normal(3, 2, 8) * 99).astype(np.int64).astype(np.uint8), "s": np.abs(normal(3, 2)) / 9}
    main = graph([layer], {"x": ["n", 32]}, {"y": ["n", 3]}, z=normal(3, 2) + 8, b=normal(3), **weights)
    path, x = save(tmp_path / "model.onnx", main), normal(4, 32)
    ot.Trainer(ot.add_classes(ot.load(path), 1), loss="mse", optimizer=ot.optimizers.SGD(0.1)).export(
        tmp_path / "out.onnx"
    )
    assert_near(stock(tmp_path / "out.onnx", [x])[0][:, :3], stock(path, [x])[0], 1e-5)


@pytest.mark.parametrize(
    ("shape", "scales", "attributes"),
    [
        ((6, 5), (6, 2), {"axis": 1, "block_size": 4}),
        ((6, 5), (5,), {}),
        ((6, 5), (), {}),
        ((2, 6, 5), (2, 3, 5), {"block_size": 2}),
    ],
)
def test_4_bit_integers_of_any_shape(tmp_path, shape, scales, attributes):
    nibbles = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
    w, z = (
        numpy_helper.from_array((normal(*s) * 3).clip(-8, 7).astype(nibbles), n)
        for n, s in (("w", shape), ("z", scales))
    )
    nodes = [node("DequantizeLinear", "w s z", "real", **attributes), node("MatMul", "x real", "y")]
    main = graph(nodes, {"x": [2, 3, 6]}, {"y": [2, 3, 5]}, w=w, z=z, s=np.abs(normal(*scales)))
    path, x = save(tmp_path / "model.onnx", main, opset=21, ir_version=10), normal(2, 3, 6)
    # ONNX Runtime rounds the activations of some of these to 8 bits.
    assert_near(ot.Session(ot.load(path)).run([x])[0], stock(path, [x])[0], 0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 2}, "have 2 bits"),
        ({"block_size": 0}, "positive"),
        ({"N": 5}, "5 rows"),
        ({"K": 64}, "12 scales"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, changes, message):
    layer = node("MatMulNBits", "x w s", "y", **{"K": 32, "N": 3, "block_size": 16} | changes, **MICROSOFT)
    main = graph([layer], {"x": [1, 32]}, {"y": [1, 3]}, w=np.zeros((3, 2, 8), np.uint8), s=normal(6))
    with pytest.raises(ot.Error, match=message):
        ot.Session(ot.load(save(tmp_path / "model.onnx", main))).run([normal(1, 32)])


def test_merging_into_8_bits_keeps_a_change_of_less_than_a_step(tmp_path):
    main = graph([node("MatMul", "x w", "y")], {"x": ["n", 256]}, {"y": ["n", 16]}, w=normal(256, 16))
    path, out, x = save(tmp_path / "model.onnx", main), tmp_path / "out.onnx", np.ones((1, 256), np.float32)
    dynamic()(path, x)
    factors = {"w_quantized/lora_A": x, "w_quantized/lora_B": np.full((16, 1), 0.005, np.float32)}
    ot.add_lora(ot.load(path), rank=1).source.export(factors, out)
    np.testing.assert_allclose(stock(out, [x])[0] - stock(path, [x])[0], 256 * 0.005, rtol=0.15)


def test_quantized_attention_softmax_and_selection(tmp_path):
    nodes = [
        node("DynamicQuantizeLinear", "x", "q s z"),
        node("QAttention", "q w b s ws - z wz", "a", num_heads=2, **MICROSOFT),
        node("QuantizeLinear", "a step middle", "i"),
        node("QLinearWhere", "c i step middle other step middle step middle", "j", **MICROSOFT),
        node("QLinearSoftmax", "j step middle fine zero", "p", axis=-1, opset=13, **MICROSOFT),
        node("DequantizeLinear", "p fine zero", "y"),
    ]
    scales = {"ws": np.float32(0.004), "step": np.float32(0.03), "fine": np.float32(1 / 256)}
    integers = {
        "wz": np.uint8(128),
        "middle": np.uint8(128),
        "zero": np.uint8(0),
        "other": np.uint8([120] * 8),
    }
    w = (normal(8, 24) * 40 + 128).clip(0, 255).astype(np.uint8)
    main = graph(nodes, {"x": [2, 3, 8]}, "y", w=w, b=normal(24), c=np.arange(8) > 1, **scales, **integers)
    path, x = save(tmp_path / "model.onnx", main), normal(2, 3, 8)
    assert_near(ot.Session(ot.load(path)).run([x])[0], stock(path, [x])[0], 0.04)
