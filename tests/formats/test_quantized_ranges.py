"""Ranges follow what training changes, and nothing else."""

from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from tests.formats.test_quantized_tflite import Quantizer, X, Y, litert, network, scales, train
from tests.formats.tflite_files import normal, options

SAMPLES = Path(__file__).parent / "samples"
ROWS = np.clip(normal(32, 8), -2, 2)


def chain(path, *ranges):
    """Dense layers w0, w1, ..., whose results a0, a1, ... have these ranges, and a float output."""
    s = Quantizer("int8")
    x = s.input(1, 8, name="x", **s.range(-2, 2.1))
    for at, bounds in enumerate(ranges):
        inputs = [x, *s.weights(f"w{at}", x, normal(8, 8, seed=at + 1) / 3)]
        x = s.operator(
            "FULLY_CONNECTED",
            inputs,
            options("FullyConnected"),
            name=f"a{at}",
            shape=(1, 8),
            **s.range(*bounds),
        )
    s.operator("DEQUANTIZE", [x], name="y", shape=(1, 8))
    return s.save(path)


def regressor(model, rate=0.05, **settings):
    return ot.Trainer(model, loss="mse", optimizer=ot.optimizers.Adam(rate), threads=1, **settings)


def stretched(path, steps=16, rate=0.05, **settings):
    trainer, y = regressor(ot.load(path), rate, **settings), 5 * litert(path, ROWS)
    for _ in range(steps):
        trainer.step(ROWS, y)
    return trainer


@pytest.mark.parametrize("clamp", [(0, 0.5), (-0.37, 1.234), (-9.3, 11.17)])
def test_steps_of_no_size_change_no_range(tmp_path, clamp):
    path, out = chain(tmp_path / "m.tflite", clamp, (-5, 6.13)), tmp_path / "out.tflite"
    trainer = stretched(path, rate=1e-12)
    trainer.export(out)
    assert out.read_bytes() == path.read_bytes()
    trainer.export(out, calibration=ROWS)
    assert scales(out)["a0"][0] <= scales(path)["a0"][0]


def test_a_written_clamp_outlasts_training_while_the_output_grows(tmp_path):
    path, out = chain(tmp_path / "m.tflite", (0, 0.5), (-1.1, 1.23)), tmp_path / "out.tflite"
    stretched(path).export(out)
    assert scales(out)["a0"] == scales(path)["a0"]
    assert abs(litert(out, ROWS)).max() > 2


def test_a_range_shrinks_with_its_layer(tmp_path):
    path, out = chain(tmp_path / "m.tflite", (-5, 6.13)), tmp_path / "out.tflite"
    trainer = regressor(ot.load(path), 1e-12)
    trainer.set_weights({name: x / 8 for name, x in trainer.weights.items()})
    trainer.fit(ROWS, ROWS, epochs=16, progress=False)
    trainer.export(out)
    assert scales(out)["a0"][0][0] < 0.7 * scales(path)["a0"][0][0]
    assert scales(out)["w0"][0][0] == pytest.approx(scales(path)["w0"][0][0] / 8, rel=1 / 254)


def test_updates_far_smaller_than_a_step_act_as_they_would_in_float(tmp_path):
    path = chain(tmp_path / "m.tflite", (-5, 6.13))
    (step,), trainer = scales(path)["w0"][0][:1], regressor(ot.load(path))
    before = trainer.weights["w0"]
    trainer.set_weights({"w0": before + step / 4})
    trainer.export(path := tmp_path / "out.tflite")
    (after,) = (x.real for x in ot.load(path).graph.operands if x.name == "w0" and x.data is not None)
    assert (after - before).mean() == pytest.approx(step / 4, rel=0.4)


def test_the_export_rounds_its_biases_as_training_did(tmp_path):
    trainer = train(network("int8").save(tmp_path / "m.tflite"))
    trainer.export(out := tmp_path / "out.tflite")
    x = np.clip(normal(400, *X.shape[1:]), -2, 2)
    assert (ot.Session(ot.load(out)).run([x])[0] == trainer.predict(x)).all(1).mean() > 0.99


def test_unrelated_tensors_with_equal_scales_move_apart(tmp_path):
    path, out = chain(tmp_path / "m.tflite", *[(-5, 6.13)] * 2), tmp_path / "out.tflite"
    trainer = stretched(path, rate=0.2, trainable="w1*")
    trainer.export(out)
    assert scales(out)["a0"] == scales(path)["a0"] and scales(out)["a1"][0] > scales(path)["a1"][0]
    np.testing.assert_allclose(litert(out, ROWS), trainer.predict(ROWS), atol=0.3)


def test_one_outlier_does_not_round_all_the_other_weights_again(tmp_path):
    path, out = network("uint8").save(tmp_path / "m.tflite"), tmp_path / "out.tflite"
    trainer, ((step,), _) = train(path, epochs=0), scales(path)["second"]
    kernel = trainer.weights["second"]
    kernel.flat[kernel.argmax()] = 129 * step
    trainer.set_weights({"second": kernel})
    trainer.export(out)
    assert scales(out)["second"] == scales(path)["second"]
    assert trainer.gradients(X, Y)["second"].flat[kernel.argmax()]


@pytest.mark.parametrize("scheme", ["int8", "uint8"])
def test_a_head_that_is_set_at_once_keeps_its_large_logits(tmp_path, scheme):
    model = ot.replace_head(ot.load(network(scheme).save(tmp_path / "m.tflite")), 3)
    (features,) = ot.Session(model.with_outputs(["flat"])).run([X])
    kernel, bias = 2 * normal(3, 36), np.full(3, 60, "float32")
    logits = features @ kernel.T
    bias -= logits.mean(0)
    trainer, out = regressor(model), tmp_path / "out.tflite"
    trainer.set_weights(dict(zip(model.added, (kernel, bias), strict=True)))
    trainer.export(out)
    assert (litert(out).argmax(1) == (logits + bias).argmax(1)).mean() > 0.9


def test_a_variance_that_rounds_to_zero_trains(tmp_path):
    s = Quantizer("int8")
    x = s.input(1, 8, name="x", **s.range(-2, 2.1))
    inputs = [x, *s.weights("w", x, normal(8, 8) / 3)]
    x = s.operator("FULLY_CONNECTED", inputs, options("FullyConnected"), shape=(1, 8), **s.range(-4, 4.1))
    squares = s.operator("MUL", [x, x], options("Mul"), shape=(1, 8), **s.range(0, 17.3))
    x = s.operator("RSQRT", [squares], name="inverse", shape=(1, 8), **s.range(0, 5.13))
    s.operator("DEQUANTIZE", [x], shape=(1, 8))
    path, out = s.save(tmp_path / "m.tflite"), tmp_path / "out.tflite"
    trainer, wanted = regressor(ot.load(path)), litert(path, ROWS)
    assert wanted.max() == pytest.approx(5.13)
    assert trainer.step(ROWS, 0 * ROWS) == pytest.approx((wanted**2).mean(), rel=0.05)
    trainer.export(out)
    assert scales(out)["inverse"] == scales(path)["inverse"]


def stored_model(folder):
    return ot.load(chain(folder / "m.tflite", (-3, 3.13), (-3, 3.13), (-4, 4.13), (-3, 3.13)))


@pytest.mark.parametrize("version", [1, 2])
def test_stored_ranges_give_the_numbers_that_they_gave(tmp_path, version):
    wanted, model = np.load(SAMPLES / f"ranges-v{version}.npy"), stored_model(tmp_path)
    trainer = regressor(model, trainable=["w2*", "w3*"])
    trainer.load_checkpoint(SAMPLES / f"ranges-checkpoint-v{version}.safetensors")
    adapted = ot.load_adapter(model, SAMPLES / f"ranges-adapter-v{version}.safetensors")
    found = trainer.predict(ROWS[:4]), ot.Session(adapted).run([ROWS[:4]])[0]
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_an_integer_output_follows_a_new_head_but_no_other_training(tmp_path):
    s, out = network("int8"), tmp_path / "out.tflite"
    s.graph.outputs = s.graph.operators.pop().inputs
    path = s.save(tmp_path / "m.tflite")
    for model, follows in ((ot.load(path), False), (ot.replace_head(ot.load(path), 3), True)):
        trainer = regressor(model)
        trainer.set_weights({list(trainer.weights)[-1]: np.full(3, 50.0)})
        trainer.export(out)
        assert (litert(out).max() > 45) == follows
        assert (scales(out)["logits"] != scales(path)["logits"]) == follows
