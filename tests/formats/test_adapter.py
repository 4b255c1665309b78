"""Adapter files: round trips, refusals, and a sample of each version."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import onert_train as ot
from onert_train.formats.state.adapter import VERSION
from tests.formats import test_quantized_tflite as quantized
from tests.formats.onnx import files
from tests.formats.onnx.files import node, normal
from tests.formats.tflite_files import options
from tests.support import classifier_data, classifier_trainer, small_classifier

SAMPLES = Path(__file__).parent / "samples"
X, Y = classifier_data(16)


def run(model, x=X):
    return ot.Session(model).run([x])[0]


def trained(model, path, x=X, y=Y, **settings):
    trainer = classifier_trainer(model, **settings)
    trainer.fit(x, y, progress=False)
    trainer.save_adapter(path)
    return trainer


@pytest.fixture
def saved(tmp_path):
    trained(ot.add_lora(small_classifier(), rank=2), tmp_path / "adapter")
    return tmp_path / "adapter"


def test_an_adapter_brings_back_all_that_trained(tmp_path):
    model = small_classifier().with_classes(["a", "b", "c"]).with_preprocessing({"scale": 0.5})
    trainer = trained(ot.add_lora(model, rank=2, alpha=5), tmp_path / "a", trainable=["new", "biases"])
    loaded = ot.load_adapter(small_classifier(), str(tmp_path / "a"))
    assert (loaded.classes, loaded.preprocessing) == (model.classes, model.preprocessing)
    assert load_file(tmp_path / "a").keys() == trainer.weights.keys()
    np.testing.assert_allclose(run(loaded), trainer.predict(X), atol=1e-6)
    # The biases no longer train, and still belong to the next adapter and to an export.
    further = trained(loaded, tmp_path / "a")
    further.export(tmp_path / "m.tflite")
    assert set(further.weights) == set(loaded.added)
    for again in (ot.load_adapter(small_classifier(), tmp_path / "a"), ot.load(tmp_path / "m.tflite")):
        np.testing.assert_allclose(run(again), further.predict(X), atol=1e-5)


@pytest.mark.parametrize("scheme", ["int8", "float16"])
def test_quantized_weights_and_ranges_come_back(tmp_path, scheme):
    x, y, base = quantized.X, quantized.Y, ot.load(quantized.network(scheme).save(tmp_path / "m.tflite"))
    model, fast = ot.add_lora(base, rank=2), ot.optimizers.Adam(0.03)
    for trainable in ("all", ["new", "second"]):
        trainer = trained(model, tmp_path / "a", x, y, trainable=trainable, optimizer=fast)
        model = ot.load_adapter(base, tmp_path / "a")
        assert abs(run(model, x) - trainer.predict(x)).mean() < 2e-3
    trainer.export(tmp_path / "trained.tflite")
    classifier_trainer(model).export(tmp_path / "loaded.tflite")
    assert (tmp_path / "trained.tflite").read_bytes() == (tmp_path / "loaded.tflite").read_bytes()
    quantized.assert_near(run(model, x), quantized.litert(tmp_path / "loaded.tflite"))


def test_running_statistics_come_back(tmp_path):
    nodes = [node("MatMul", "x w", "h"), node("BatchNormalization", "h scale offset mean variance", "y")]
    weights = {"w": normal(4, 3), "scale": normal(3), "offset": normal(3), "mean": normal(3)}
    main = files.graph(nodes, {"x": ["batch", 4]}, "y", variance=np.ones(3, "float32"), **weights)
    base, x = ot.load(files.save(tmp_path / "m.onnx", main)), normal(16, 4)
    trainer = trained(ot.add_lora(base), tmp_path / "a", x, trainable=["new", "scale"], batch_norm="update")
    np.testing.assert_allclose(run(ot.load_adapter(base, tmp_path / "a"), x), trainer.predict(x), atol=1e-5)


def int8_file(folder):
    s = quantized.Quantizer("int8")
    x = s.input(1, 6, 6, 2, name="x", **s.range(-2, 2.1))
    for name, shape in (("hidden", (8, 72)), ("last", (3, 8))):
        inputs = [x, *s.weights(name, x, normal(*shape) / 8)]
        x = s.operator(
            "FULLY_CONNECTED",
            inputs,
            options("FullyConnected"),
            shape=(1, shape[0]),
            **s.range(-4, 4 + shape[0]),
        )
    s.operator("SOFTMAX", [x], options("Softmax", beta=1.0), shape=(1, 3), **s.range(0, 1))
    return s.save(folder / "int8.tflite")


@pytest.mark.parametrize("change", [ot.replace_head, ot.add_classes, ot.add_head])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_original_model_is_enough_to_bring_a_head_back(tmp_path, change, is_quantized):
    base = ot.load(int8_file(tmp_path)) if is_quantized else small_classifier()
    headed = change(base, ["p", "q", "r", "s"], seed=3)
    model = ot.add_lora(headed, rank=2)
    assert not any(f"{name}/lora_A" in model.added for name in headed.added)
    trainer = trained(model, tmp_path / "a")
    for given in (base, headed):
        loaded = ot.load_adapter(given, tmp_path / "a")
        assert (loaded.classes, loaded.added) == (model.classes, model.added)
        np.testing.assert_allclose(run(loaded), trainer.predict(X), atol=0.03 if is_quantized else 1e-6)


def test_heads_that_pool_differently_are_told_apart(tmp_path):
    inputs = {"other": ["batch", 5], "mask": ["batch", 5], "x": ["batch", 5, 4]}
    base = ot.load(
        files.save(
            tmp_path / "m.onnx", files.graph([node("MatMul", "x w", "y")], inputs, "y", w=normal(4, 6))
        )
    )
    x = [np.ones((16, 5), "float32"), np.tri(16, 5, dtype="float32"), normal(16, 5, 4)]
    for pooling in ({"pool": "first"}, {"mask": "mask"}):
        trainer = trained(ot.add_lora(ot.add_head(base, 3, **pooling)), tmp_path / "a", x)
        (y,) = ot.Session(ot.load_adapter(base, tmp_path / "a")).run(x)
        np.testing.assert_allclose(y, trainer.predict(x), atol=1e-6)
        with pytest.raises(ot.Error, match="the adapter has another"):
            ot.load_adapter(ot.add_head(base, 3, mask="other"), tmp_path / "a")


def test_a_head_behind_an_inner_tensor_comes_back_too(tmp_path):
    inner = small_classifier().with_outputs(["hidden"])
    for headed in (
        ot.add_head(small_classifier(), 3, output="hidden"),
        ot.add_classes(ot.add_head(inner, 2), 1),
    ):
        trainer = trained(ot.add_lora(headed), tmp_path / "a")
        again = ot.load_adapter(small_classifier(), tmp_path / "a")
        np.testing.assert_allclose(run(again), trainer.predict(X), atol=1e-6)


def sample_base():
    """Its weights are exact, so that the samples' digests hold on every machine."""
    net = ot.Builder()
    kernel = (np.arange(12, dtype=np.float32).reshape(3, 4) - 5) / 8
    return net.finish(net.dense(net.input([1, 4]), 3, kernel=kernel, name="dense"))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_format_version_opens_whole(version):
    path, x = SAMPLES / f"adapter-v{version}.safetensors", normal(2, 4)
    model, tensors = ot.load_adapter(sample_base(), path), load_file(path)
    change = 3 / 2 * tensors["dense/kernel/lora_B"] @ tensors["dense/kernel/lora_A"]
    assert change.all() and (model.classes, model.preprocessing) == (("a", "b", "c"), {"scale": 0.5})
    features = run(sample_base(), x) + x @ change.T + tensors["dense/bias"]
    kernel, bias = (tensors[name] for name in model.added[:2])
    wanted = features @ kernel.T + bias
    np.testing.assert_allclose(run(model, x), wanted, atol=1e-6)


def test_another_model_is_refused(saved, tmp_path):
    adapted = ot.load_adapter(small_classifier(), saved)
    classifier_trainer(adapted).export(tmp_path / "merged.tflite")
    for model, message in (
        (small_classifier(seed=1), "other values in 'conv/kernel'"),
        (ot.load(tmp_path / "merged.tflite"), "other values in 'hidden/kernel'.*not a merged export"),
        (sample_base(), "has no weight 'conv/kernel'"),
        (ot.add_head(small_classifier(), 2), "the adapter has none"),
        (adapted, "has adapters already"),
    ):
        with pytest.raises(ot.Error, match=message):
            ot.load_adapter(model, saved)


def test_a_damaged_file_is_refused(saved):
    content = saved.read_bytes()
    for damaged, message in (
        (content[:-1] + bytes([content[-1] ^ 1]), "checksum does not match"),
        (content.replace(b'"alpha": "2.0"', b'"alpha": "3.0"'), "checksum does not match"),
        (content.replace(b'"rank"', b'"rang"'), "damaged"),
        (content[:-4], "damaged"),
        (content.replace(b'"version": "2"', b'"version": "9"'), "format '9'.*upgrade"),
    ):
        saved.write_bytes(damaged)
        with pytest.raises(ot.Error, match=message):
            ot.load_adapter(small_classifier(), saved)


def test_a_checkpoint_is_no_adapter():
    with pytest.raises(ot.Error, match="not one that save_adapter wrote"):
        ot.load_adapter(small_classifier(), SAMPLES / "checkpoint-v1.safetensors")


def test_a_model_without_adapters_has_none_to_save(tmp_path):
    with pytest.raises(ot.Error, match="add_lora"):
        classifier_trainer().save_adapter(tmp_path / "a")
