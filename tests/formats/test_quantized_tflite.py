"""Quantized .tflite files, made here and held against LiteRT's integer kernels."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import onert_train as ot
from tests.formats.tflite_files import Sketch, filled, ints, normal, options, parse, run_litert

SCHEMES = ["int8", "uint8", "int16", "dynamic", "old dynamic", "float16"]
X = np.clip(normal(32, 6, 6, 2), -2, 2)
Y = np.argmax(X.mean((1, 2)) @ normal(2, 3), 1)


def parameters(scale, zero_point=0, axis=0):
    scale = np.ravel(scale)
    zero_points = [int(zero_point)] * len(scale)
    return filled(
        schema.QuantizationParametersT(), scale=list(scale), zeroPoint=zero_points, quantizedDimension=axis
    )


class Quantizer(Sketch):
    """Stores tensors as a converter would."""

    def __init__(self, scheme):
        super().__init__()
        self.scheme, self.is_integer = scheme, "int" in scheme

    def range(self, low, high):
        if not self.is_integer:
            return {}
        if self.scheme == "int16":
            return {"dtype": "int16", "quantization": parameters(max(-low, high) / 32768)}
        scale = (high - low) / 255 if (low, high) != (0, 1) else 1 / 256
        return {
            "dtype": self.scheme,
            "quantization": parameters(scale, np.iinfo(self.scheme).min - round(low / scale)),
        }

    def weights(self, name, x, w, axis=None):
        bias = 0.1 * normal(w.shape[axis or 0], seed=7)
        if self.scheme == "float16":
            halves = {name: w, f"{name}/bias": bias}.items()
            return [
                self.operator("DEQUANTIZE", [self.constant(a.astype("float16"), name=n)], shape=a.shape)
                for n, a in halves
            ]
        per_channel = axis is not None and self.scheme in ("int8", "int16", "dynamic")
        others = tuple(at for at in range(w.ndim) if at != axis or not per_channel)
        scale, zero_point = abs(w).max(others, keepdims=True) / 127, 128 * (self.scheme == "uint8")
        stored = (np.rint(w / scale) + zero_point).astype("uint8" if zero_point else "int8")
        stored = stored.view("uint8") if self.scheme == "old dynamic" else stored
        kernel = self.constant(
            stored, name=name, quantization=parameters(scale, zero_point, axis if per_channel else 0)
        )
        if not self.is_integer:
            return [kernel, self.constant(bias, name=f"{name}/bias")]
        scale = scale.ravel() * self.graph.tensors[x].quantization.scale[0]
        stored = np.rint(bias / scale).astype("int64" if self.scheme == "int16" else "int32")
        return [kernel, self.constant(stored, name=f"{name}/bias", quantization=parameters(scale))]


def network(scheme, first=None):
    """In the integer schemes, the convolutions' ranges stand in for their ReLU6 and ReLU."""
    s = Quantizer(scheme)
    x, same = s.input(1, 6, 6, 2, name="x", **s.range(-2, 2.1)), {"strideW": 1, "strideH": 1}
    first = normal(8, 3, 3, 2) / 4 if first is None else first
    fused = not s.is_integer or scheme == "int16"
    conv = options("Conv2D", fusedActivationFunction=3 * fused, **same)
    x = s.operator(
        "CONV_2D",
        [x, *s.weights("first", x, first, 0)],
        conv,
        name="relu6",
        shape=(1, 6, 6, 8),
        **s.range(0, 6),
    )
    conv = options("Conv2D", fusedActivationFunction=1 * fused, **same)
    inputs = [x, *s.weights("second", x, normal(4, 3, 3, 8) / 8, 0)]
    x = s.operator("CONV_2D", inputs, conv, name="relu", shape=(1, 6, 6, 4), **s.range(0, 2.43))
    pool = options("Pool2D", strideW=2, strideH=2, filterWidth=2, filterHeight=2)
    x = s.operator("MAX_POOL_2D", [x], pool, name="pool", shape=(1, 3, 3, 4), **s.range(0, 2.43))
    x = s.operator("RESHAPE", [x, ints(1, 36)], name="flat", shape=(1, 36), **s.range(0, 2.43))
    inputs = [x, *s.weights("dense", x, normal(3, 36) / 8)]
    x = s.operator(
        "FULLY_CONNECTED", inputs, options("FullyConnected"), name="logits", shape=(1, 3), **s.range(-2, 3)
    )
    s.operator("SOFTMAX", [x], options("Softmax", beta=1.0), name="y", shape=(1, 3), **s.range(0, 1))
    return s


def litert(path, x=X):
    interpreter = Interpreter(str(path))
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    (scale, zero_point), (out_scale, out_zero_point) = source["quantization"], result["quantization"]
    stored = (np.rint(x / scale) + zero_point).astype(source["dtype"]) if scale else x
    y = np.concatenate([run_litert(path, [each[None]])[0] for each in stored])
    return (y.astype("float32") - out_zero_point) * out_scale if out_scale else y


def assert_near(ours, theirs):
    assert ours.dtype == np.float32 and abs(ours - theirs).max() < 0.05 and abs(ours - theirs).mean() < 0.01


def train(path, epochs=10, rate=1e-2, **settings):
    loss, optimizer = "sparse_categorical_crossentropy", ot.optimizers.Adam(rate)
    trainer = ot.Trainer(ot.load(path), loss=loss, optimizer=optimizer, batch_size=8, **settings)
    trainer.fit(X, Y, epochs=epochs, progress=False)
    return trainer


def scales(path):
    tensors = [x for x in parse(path).subgraphs[0].tensors if x.quantization]
    return {x.name.decode(): (list(x.quantization.scale), list(x.quantization.zeroPoint)) for x in tensors}


@pytest.fixture
def int8(tmp_path):
    return network("int8").save(tmp_path / "int8.tflite")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.tflite"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_runs_trains_and_exports_in_its_own_scheme(tmp_path, out, scheme):
    path = network(scheme).save(tmp_path / "m.tflite")
    assert_near(ot.Session(ot.load(path), backends=["native", "reference"]).run([X])[0], litert(path))
    train(path, epochs=0).export(out)
    assert out.read_bytes() == path.read_bytes()
    trainer = train(path)
    trainer.export(out)
    assert_near(trainer.predict(X), litert(out))
    assert (litert(path).argmax(1) == Y).mean() < 0.6 and (litert(out).argmax(1) == Y).mean() > 0.9
    np.testing.assert_allclose(ot.Session(ot.load(out)).run([X])[0], trainer.predict(X), atol=0.02)
    before, after = ([(x.name, x.type) for x in parse(each).subgraphs[0].tensors] for each in (path, out))
    assert before == after
    assert list(trainer.weights) == ["first", "first/bias", "second", "second/bias", "dense", "dense/bias"]


@pytest.mark.parametrize("scheme", ["int8", "float16"])
def test_gradients_agree_with_finite_differences(tmp_path, scheme):
    report = ot.gradcheck(ot.load(network(scheme).save(tmp_path / "m.tflite")), X[:2])
    assert report.ok and all(weight.norm for weight in report.weights)


def test_ranges_follow_within_the_kernels_rules(int8, out):
    train(int8).export(out)
    old, new = scales(int8), scales(out)
    assert (new["x"], new["y"]) == (old["x"], old["y"])
    assert new["relu"] == new["pool"] == new["flat"] != old["relu"]
    assert new["relu"][1] == new["relu6"][1] == [-128] and new["relu6"][0][0] * 255 <= 6.0001
    assert new["logits"][0][0] > 1.1 * old["logits"][0][0]
    assert new["dense"][0] > old["dense"][0] and not any(new["second"][1])
    for x, kernel in (("x", "first"), ("relu6", "second"), ("flat", "dense")):
        np.testing.assert_allclose(
            new[f"{kernel}/bias"][0], np.multiply(new[x][0], new[kernel][0]), rtol=1e-6
        )


def test_frozen_layers(int8, out):
    trainer = train(int8, rate=0.1, trainable="second*")
    trainer.export(out)
    old, new = scales(int8), scales(out)
    assert {name for name in old if old[name] == new[name]} >= {"x", "first", "first/bias", "relu6", "dense"}
    assert new["dense/bias"] != old["dense/bias"]
    before, after = (train(each, epochs=0).weights for each in (int8, out))
    np.testing.assert_allclose(after["dense/bias"], before["dense/bias"], atol=new["dense/bias"][0][0])
    assert_near(trainer.predict(X), litert(out))


def test_frozen_weights_stay_quantized_in_memory(tmp_path):
    s, layers, width = Quantizer("int8"), 12, 128
    x = s.input(1, width, **s.range(-2, 2))
    for at in range(layers):
        inputs = [x, *s.weights(f"w{at}", x, normal(width, width, seed=at) / 11)]
        x = s.operator(
            "FULLY_CONNECTED", inputs, options("FullyConnected"), shape=(1, width), **s.range(-3, 3 + at)
        )
    model, sgd = ot.load(s.save(tmp_path / "deep.tflite")), ot.optimizers.SGD(0.1)
    trainer = ot.Trainer(
        model, loss="mse", optimizer=sgd, batch_size=1, trainable="w0/bias", backends=["native"]
    )
    # The gradient passes through every layer, and still only about one is ever held as floats.
    assert trainer.plan.peak_bytes < (layers + 8) * width**2
    assert trainer.gradients(normal(1, width), normal(1, width, seed=1))["w0/bias"].any()


def test_calibration_sets_the_ranges_and_leaves_the_trainer_alone(int8, out, tmp_path):
    trainer = train(int8)
    trainer.export(tmp_path / "before.tflite")
    trainer.export(out, calibration=X / 4)
    (relu,) = ot.Session(ot.load(out).with_outputs(["relu"])).run([X / 4])
    assert relu.max() == pytest.approx(scales(out)["relu"][0][0] * 255, rel=0.02)
    assert scales(out)["relu"][0] < scales(tmp_path / "before.tflite")["relu"][0]
    with pytest.raises(ot.Error, match="calibration data"):
        trainer.export(out, calibration=X * np.nan)
    trainer.export(out)
    assert out.read_bytes() == (tmp_path / "before.tflite").read_bytes()


def test_a_checkpoint_resumes_with_its_ranges(int8, out, tmp_path):
    whole, resumed = train(int8, epochs=3), train(int8, epochs=0)
    whole.save_checkpoint(tmp_path / "state")
    resumed.load_checkpoint(tmp_path / "state")
    for trainer, path in ((whole, tmp_path / "whole.tflite"), (resumed, out)):
        trainer.fit(X, Y, epochs=2, progress=False)
        trainer.export(path)
    assert out.read_bytes() == (tmp_path / "whole.tflite").read_bytes()


def test_a_bias_that_would_overflow_widens_its_kernel(tmp_path, out):
    first = normal(8, 3, 3, 2) / 4
    first[0] *= 1e-5
    model = ot.load(network("int8", first).save(tmp_path / "m.tflite"))
    model.source.export({"first/bias": np.full(8, 3, "float32")}, out)
    np.testing.assert_allclose(train(out, epochs=0).weights["first/bias"], 3, rtol=1e-3)


def test_arrays_of_the_files_type_are_quantized_values(int8):
    session, ((scale,), (zero_point,)) = ot.Session(ot.load(int8)), scales(int8)["x"]
    stored = (np.rint(X / scale) + zero_point).astype("int8")
    np.testing.assert_array_equal(session.run([stored])[0], session.run([X])[0])
    with pytest.raises(ot.Error, match="quantized values as int8"):
        session.run([stored.astype("uint8")])
    trainer = ot.Trainer(ot.load(int8), loss="mse", optimizer=ot.optimizers.SGD(0.1))
    assert trainer.evaluate(stored, np.zeros((32, 3), "int8")) == trainer.evaluate(X, np.full((32, 3), 0.5))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scale": [-1.0] * 8}, "negative"),
        ({"quantizedDimension": 1}, "do not fit axis"),
        ({"zeroPoint": [999] * 8}, "zero points"),
    ],
)
def test_impossible_parameters_are_refused(out, fields, message):
    s = network("int8")
    filled(s.graph.tensors[1].quantization, **fields)
    with pytest.raises(ot.Error, match=message):
        ot.load(s.save(out))
