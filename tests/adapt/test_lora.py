"""Adapters in training and merged on export, held against LiteRT and ONNX Runtime."""

import numpy as np
import pytest

import onert_train as ot
from tests.formats import test_quantized_onnx as qdq
from tests.formats import test_quantized_tflite as quantized
from tests.formats.onnx import files
from tests.formats.onnx.files import graph, node, normal
from tests.formats.tflite_files import run_litert
from tests.support import assert_close, classifier_data, classifier_trainer, small_classifier

# Nodes, the input's shape and the weights' shapes. Those named w take adapters.
FORMS = {
    "matmul": ([node("MatMul", "x w", "y")], (2, 3, 4), {"w": (4, 5)}),
    "left": ([node("MatMul", "w x", "y")], (2, 4, 3), {"w": (5, 4)}),
    "leading ones": ([node("MatMul", "x w", "y")], (2, 3, 4), {"w": (1, 4, 5)}),
    "vector": ([node("MatMul", "x w", "y")], (2, 3, 4), {"w": (4,)}),
    "gemm": ([node("Gemm", "x w b", "y", transB=1, alpha=0.5)], (2, 4), {"w": (5, 4), "b": (5,)}),
    "both transposed": (
        [
            node("Transpose", "x", "t"),
            node("Gemm", "w x", "h", transA=1, transB=1),
            node("Gemm", "t w2", "g", transA=1),
            node("Transpose", "h", "f"),
            node("Mul", "f g", "y"),
        ],
        (2, 4),
        {"w": (4, 5), "w2": (4, 5)},
    ),
    "rearranged": (
        [
            node("Transpose", "w", "t", perm=[1, 2, 0]),
            node("Flatten", "t", "f", axis=2),
            node("MatMul", "x f", "y"),
        ],
        (2, 6),
        {"w": (5, 2, 3)},
    ),
    "strided and padded": (
        [node("Conv", "x v", "h"), node("Conv", "h w b", "y", strides=[2, 1], pads=[1, 0, 0, 1])],
        (2, 3, 5, 5),
        {"v": (4, 3, 2, 2), "w": (5, 4, 1, 1), "b": (5,)},
    ),
    "1-D convolution": ([node("Conv", "x w", "y")], (2, 3, 5), {"w": (4, 3, 1)}),
    "shared and tied": (
        [
            node("MatMul", "x w", "h"),
            node("Tanh", "h", "t"),
            node("Gemm", "t w", "g", transB=1),
            node("MatMul", "g w", "y"),
        ],
        (2, 4),
        {"w": (4, 4)},
    ),
}


def onnx_file(folder, nodes, x, shapes):
    weights = {name: normal(*shape) / 2 for name, shape in shapes.items()}
    return files.save(folder / "m.onnx", graph(nodes, {"x": x}, "y", **weights))


def adapted_kernels(model):
    return [name.removesuffix("/lora_A") for name in model.added if name.endswith("/lora_A")]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_layer_trains_and_merges(tmp_path, form):
    nodes, shape, shapes = FORMS[form]
    path, x = onnx_file(tmp_path, nodes, shape, shapes), normal(*shape)
    model, before = ot.add_lora(ot.load(path), rank=2, alpha=3), files.stock(path, [x])
    assert adapted_kernels(model) == [name for name in shapes if name.startswith("w")]
    trainer, y = ot.Trainer(model, loss="mse", optimizer=ot.optimizers.Adam(0.1)), normal(*before[0].shape)
    assert set(trainer.weights) == set(model.added)
    files.assert_same([trainer.predict(x)], before)
    for _ in range(2):
        trainer.step(x, y)
    trainer.export(tmp_path / "merged.onnx")
    assert abs(trainer.predict(x) - before[0]).max() > 0.05
    files.assert_same([trainer.predict(x)], files.stock(tmp_path / "merged.onnx", [x]))
    # With B no longer zero, A has a gradient too.
    trainer.save_adapter(tmp_path / "adapter")
    assert ot.gradcheck(ot.load_adapter(ot.load(path), tmp_path / "adapter"), x, y, trainable="new").ok


def test_the_change_is_alpha_over_rank_times_b_a(tmp_path):
    trainer = classifier_trainer(ot.add_lora(small_classifier(), rank=2, alpha=6, layers="hidden"))
    (a, b), start = trainer.weights.values(), classifier_trainer().weights["hidden/kernel"]
    assert (a.shape, b.shape) == ((2, 36), (8, 2)) and not b.any() and 0.15 < abs(a).max() <= 1 / 6
    trainer.fit(*classifier_data(16), progress=False)
    trainer.export(tmp_path / "m.circle")
    (a, b), merged = trainer.weights.values(), classifier_trainer(ot.load(tmp_path / "m.circle")).weights
    np.testing.assert_allclose(merged["hidden/kernel"], start + 3 * b @ a, atol=1e-6)


def test_the_seed_decides_a():
    starts = [classifier_trainer(ot.add_lora(small_classifier(), seed=seed)).weights for seed in (0, 0, 1)]
    first, again, other = (each["head/kernel/lora_A"] for each in starts)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_base_weights_that_train_too_are_merged(tmp_path):
    (x, y), trainer = (
        classifier_data(16),
        classifier_trainer(ot.add_lora(small_classifier()), trainable="all"),
    )
    trainer.fit(x, y, progress=False)
    trainer.export(tmp_path / "m.tflite")
    assert {"hidden/kernel", "hidden/kernel/lora_A"} <= trainer.weights.keys()
    np.testing.assert_allclose(
        run_litert(tmp_path / "m.tflite", [x[:1]])[0], trainer.predict(x[:1]), atol=1e-5
    )


def test_other_input_shapes_have_the_adapters(tmp_path):
    path = onnx_file(tmp_path, [node("MatMul", "x w", "y")], ("batch", "time", 4), {"w": (4, 5)})
    trainer = ot.Trainer(ot.add_lora(ot.load(path)), loss="mse", optimizer=ot.optimizers.Adam(0.1))
    trainer.step(normal(2, 3, 4), normal(2, 3, 5))
    trainer.export(tmp_path / "merged.onnx")
    x = normal(1, 7, 4)
    files.assert_same([trainer.predict(x)], files.stock(tmp_path / "merged.onnx", [x]))


@pytest.mark.parametrize("scheme", ["int8", "uint8", "dynamic", "float16", "qdq"])
def test_a_quantized_base_stays_quantized(tmp_path, scheme):
    if scheme == "qdq":
        path, x, y, stock = qdq.quantized(tmp_path, per_channel=True), qdq.X, qdq.Y, qdq.stock
    else:
        path = quantized.network(scheme).save(tmp_path / "m.tflite")
        x, y, stock = quantized.X, quantized.Y, quantized.litert
    base, merged = ot.load(path), path.with_stem("merged")
    model = ot.add_lora(base, rank=2)
    trainer = classifier_trainer(model)
    trainer.fit(x, y, epochs=4, progress=False)
    trainer.export(merged)
    assert abs(trainer.predict(x) - stock(path, x)).max() > 0.15
    quantized.assert_near(trainer.predict(x), stock(merged, x))
    (kernel,) = adapted_kernels(model)
    stored, held, written = (
        next(each.data for each in m.graph.operands if each.name == kernel and each.data is not None)
        for m in (base, model, ot.load(merged))
    )
    assert held is stored and written.dtype == stored.dtype and stored.itemsize <= 2


def test_a_large_frozen_kernel_is_held_once():
    net = ot.Builder()
    model = ot.add_lora(net.finish(net.dense(net.dense(net.input([256, 8]), 256), 256, name="large")))
    x, y = normal(256, 8), normal(256, 256)
    ours, reference = (
        ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(0.1), batch_size=256, backends=[backend])
        for backend in ("native", "reference")
    )
    assert ours.plan.bytes_by_kind["packed weights"] < 256 * 256 * 4 / 2
    assert ours.step(x, y) == pytest.approx(reference.step(x, y), rel=1e-5)


def test_a_budget_need_not_hold_frozen_kernels_twice():
    net = ot.Builder()
    x = net.input([1, 4, 4, 256])
    for _ in range(8):
        x = net.conv2d(x, 256, 1)
    model, x = ot.add_lora(net.finish(x), rank=1), normal(2, 4, 4, 256)
    free, limited = (
        ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(0.1), batch_size=2, memory_budget=budget)
        for budget in (None, "3MiB")
    )
    assert_close(limited.gradients(x, x), free.gradients(x, x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": "conv"}, "selects no kernel that can take an adapter .*CONV_2D 'conv'"),
        ({"layers": "biases"}, "selects no kernel"),
        ({"layers": []}, "selects no kernel"),
        ({"layers": ["conv/kernel", "head"]}, "'conv/kernel' can take no adapter"),
        ({"layers": "nothing*"}, "no weight or layer is named like"),
        ({"rank": 0}, "rank must be a whole number"),
        ({"rank": 2.5}, "rank must be a whole number"),
        ({"alpha": 0}, "alpha must be a number above 0"),
        ({"alpha": "8"}, "alpha must be a number above 0"),
        ({"alpha": float("nan")}, "alpha must be a number above 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ot.Error, match=message):
        ot.add_lora(small_classifier(), **arguments)


def test_adapters_are_added_once():
    with pytest.raises(ot.Error, match="has adapters already"):
        ot.add_lora(ot.add_lora(small_classifier()))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("MatMul", "x w", "h"), node("Add", "h w", "y")], "Add .* does not apply 'w'"),
        (
            [
                node("MatMul", "x w", "h"),
                node("Flatten", "w", "column", axis=2),
                node("Flatten", "h", "row", axis=0),
                node("MatMul", "row column", "y"),
            ],
            "read it as different matrices",
        ),
    ],
)
def test_a_kernel_that_merging_would_change_elsewhere_is_refused(tmp_path, nodes, message):
    with pytest.raises(ot.Error, match=message):
        ot.add_lora(ot.load(onnx_file(tmp_path, nodes, (4, 4), {"w": (4, 4)})))


def test_a_head_comes_before_the_adapters():
    with pytest.raises(ot.Error, match="head first"):
        ot.replace_head(ot.add_lora(small_classifier()), 2)
