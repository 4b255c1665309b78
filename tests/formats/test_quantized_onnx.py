"""QDQ files from ONNX Runtime's own quantizer, held against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_static

import onert_train as ot
from tests.formats.tflite_files import normal

X = normal(32, 2, 6, 6)
Y = np.argmax(X.mean((2, 3)) @ normal(2, 3), 1)
node = helper.make_node


def save(path, nodes, arrays, x=(1, 2, 6, 6), y=(1, 3)):
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("x", x), ("y", y))
    )
    graph = helper.make_graph(
        nodes, "g", *ends, [numpy_helper.from_array(np.asarray(a), n) for n, a in arrays.items()]
    )
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def quantized(folder, **settings):
    nodes = [
        node("Conv", ["x", "w", "b"], ["conv"], pads=[1] * 4),
        node("Relu", ["conv"], ["relu"]),
        node("MaxPool", ["relu"], ["pool"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten", ["pool"], ["flat"]),
        node("Gemm", ["flat", "v", "c"], ["logits"], transB=1),
        node("Softmax", ["logits"], ["y"]),
    ]
    arrays = {"w": normal(4, 2, 3, 3) / 4, "b": normal(4) / 9, "v": normal(3, 36) / 9, "c": normal(3) / 9}
    feeds = iter([{"x": each[None]} for each in X])
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    quantize_static(save(folder / "float.onnx", nodes, arrays), folder / "qdq.onnx", reader, **settings)
    return folder / "qdq.onnx"


def stock(path, x=X):
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", "1")  # Or sums saturate without VNNI.
    session = onnxruntime.InferenceSession(path, settings)
    return np.concatenate([session.run(None, {"x": each[None]})[0] for each in x])


@pytest.mark.parametrize(
    "settings",
    [{}, {"per_channel": True}, {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}],
    ids=["int8", "per channel", "uint8"],
)
def test_runs_trains_and_exports(tmp_path, settings):
    path, out = quantized(tmp_path, **settings), tmp_path / "out.onnx"
    model, loss = ot.load(path), "sparse_categorical_crossentropy"
    np.testing.assert_allclose(ot.Session(model).run([X])[0], stock(path), atol=0.02)
    trainer = ot.Trainer(model, loss=loss, optimizer=ot.optimizers.Adam(2e-2), batch_size=8)
    trainer.export(out)
    assert out.read_bytes() == path.read_bytes()
    trainer.fit(X, Y, epochs=15, progress=False)
    trainer.export(out)
    onnx.checker.check_model(out, full_check=True)
    np.testing.assert_allclose(trainer.predict(X), stock(out), atol=0.03)
    assert (stock(path).argmax(1) == Y).mean() < 0.6 and (stock(out).argmax(1) == Y).mean() > 0.9
    old, new = (
        {x.name: numpy_helper.to_array(x) for x in onnx.load(p).graph.initializer} for p in (path, out)
    )
    assert {name: x.dtype for name, x in old.items()} == {name: x.dtype for name, x in new.items()}
    assert new["logits_scale"] > old["logits_scale"] and new["y_scale"] == old["y_scale"]
    np.testing.assert_allclose(new["b_quantized_scale"], new["x_scale"] * new["w_scale"], rtol=1e-6)


def shared_scale(path, between=()):
    """The input, the weight and the output read one scale and one zero point."""
    nodes = [
        node("QuantizeLinear", ["x", "s", "z"], ["xq"]),
        node("DequantizeLinear", ["xq", "s", "z"], ["xd"]),
        node("DequantizeLinear", ["w", "s"], ["wd"]),
        node("MatMul", ["xd", "wd"], ["product"]),
        node("QuantizeLinear", ["product", "t", "z"], ["yq"]),
        *between,
        node("DequantizeLinear", ["moved" if between else "yq", "t", "z"], ["y"]),
    ]
    arrays = {"s": np.float32(0.02), "t": np.float32(0.03), "z": np.int8(3), "w": np.eye(3, dtype="int8")}
    return save(path, nodes, arrays, x=(1, 3))


def test_shared_parameters_go_separate_ways(tmp_path):
    model, x, out = (
        ot.load(shared_scale(tmp_path / "m.onnx")),
        np.clip(normal(16, 3), -2, 2),
        tmp_path / "o.onnx",
    )
    trainer = ot.Trainer(model, loss="mse", optimizer=ot.optimizers.Adam(0.1))
    for _ in range(200):
        trainer.step(x, 4 * x)  # Beyond both the weight's range and the output's.
    trainer.export(out)
    onnx.checker.check_model(out, full_check=True)
    np.testing.assert_allclose(stock(out, x), 4 * x, atol=0.3)


def test_integers_between_layers_run_but_pass_no_gradient(tmp_path):
    path = shared_scale(tmp_path / "m.onnx", [node("Abs", ["yq"], ["moved"])])
    np.testing.assert_allclose(
        ot.Session(ot.load(path)).run([normal(8, 3)])[0], stock(path, normal(8, 3)), atol=1e-6
    )
    with pytest.raises(ot.Error, match="used as integers"):
        ot.Trainer(ot.load(path), loss="mse", optimizer=ot.optimizers.SGD(0.1))


def tuned(path, out, rate=0.05, steps=24):
    loss, optimizer = "sparse_categorical_crossentropy", ot.optimizers.Adam(rate)
    trainer = ot.Trainer(ot.load(path), loss=loss, optimizer=optimizer, threads=1)
    for _ in range(steps):
        trainer.step(X, Y)
    trainer.export(out)
    return trainer, {x.name: numpy_helper.to_array(x) for x in onnx.load(out).graph.initializer}


@pytest.mark.parametrize("pairs", [False, True], ids=["integer kernels", "float kernels"])
def test_kernels_keep_seven_bits_and_biases_their_scales(tmp_path, pairs):
    path = quantized(tmp_path, reduce_range=True, extra_options={"AddQDQPairToWeight": pairs})
    trainer, new = tuned(path, tmp_path / "out.onnx")
    for kernel in "wv":
        integers = np.rint(new[kernel] / new[f"{kernel}_scale"]) if pairs else new[f"{kernel}_quantized"]
        assert 48 <= abs(integers).max() <= 64
    np.testing.assert_allclose(new["b_quantized_scale"], new["x_scale"] * new["w_scale"], rtol=1e-6)
    np.testing.assert_allclose(trainer.predict(X), stock(tmp_path / "out.onnx"), atol=0.05)
    makers = {x.output[0]: x for x in onnx.load(tmp_path / "out.onnx").graph.node}
    before = makers[makers["pool"].input[0]]
    after = next(x for x in makers.values() if x.input[0] == "pool")
    assert new[before.input[1]] == new[after.input[1]]


def test_uint8_channels_keep_their_one_zero_point(tmp_path):
    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    path = quantized(tmp_path, per_channel=True, extra_options={"WeightSymmetric": True}, **types)
    trainer, new = tuned(path, tmp_path / "out.onnx")
    assert len(set(new["w_zero_point"])) == len(set(new["v_zero_point"])) == 1
    np.testing.assert_allclose(trainer.predict(X), stock(tmp_path / "out.onnx"), atol=0.05)


def test_the_bias_follows_its_kernel_behind_integers_that_were_moved(tmp_path):
    nodes = [
        node("QuantizeLinear", ["x", "s"], ["xq"]),
        node("Flatten", ["xq"], ["flat"]),
        node("DequantizeLinear", ["flat", "s"], ["xd"]),
        node("DequantizeLinear", ["w", "t"], ["wd"]),
        node("DequantizeLinear", ["b", "u"], ["bd"]),
        node("Gemm", ["xd", "wd", "bd"], ["y"]),
    ]
    s, t = np.float32(0.02), np.float32(0.001)
    arrays = {"s": s, "t": t, "u": s * t, "w": (30 * normal(72, 3)).astype("int8"), "b": np.ones(3, "int32")}
    _, new = tuned(save(tmp_path / "m.onnx", nodes, arrays), tmp_path / "out.onnx")
    assert new["t"] > t and new["u"] == pytest.approx(s * new["t"])
