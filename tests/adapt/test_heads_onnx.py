"""Changing the head of ONNX models, held against the checker and ONNX Runtime."""

import numpy as np
import onnx
import pytest

import onert_train as ot
from tests.adapt.test_heads import run, stored, tuned
from tests.formats.onnx.files import declared, graph, node, normal, save, stock

X, IMAGES = normal(4, 3), normal(4, 3, 2, 2)
ROWS, SCORES = {"x": ("n", 3)}, {"y": ("n", 3)}


def assert_stock_agrees(trainer, path, inputs, tolerance=1e-5):
    trainer.export(path, overwrite_source=True)
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_allclose(stock(path, inputs)[0], trainer.predict(inputs), atol=tolerance, strict=True)
    main = onnx.load(path).graph
    assert {x.name for x in main.initializer} <= {name for x in main.node for name in x.input}


def gemm():
    nodes = [node("Gemm", "x w", "z", transB=1), node("Softmax", "z", "y")]
    main = graph(nodes, ROWS, SCORES, w=normal(3, 3))
    main.value_info.append(declared("z", ("n", 3)))
    return main


def matmul():
    """The kernel is shared, and reached through a Transpose."""
    nodes = [node("MatMul", "x w", "h"), node("Transpose", "w", "t"), node("MatMul", "h t", "p")]
    return graph([*nodes, node("Add", "b p", "y")], ROWS, SCORES, w=normal(3, 3), b=normal(1, 3))


def convolution():
    nodes = [
        node("Conv", "x w b", "c"),
        node("GlobalAveragePool", "c", "p"),
        node("Shape", "p", "batch", end=1),
    ]
    nodes += [node("Constant", "", "three", value_ints=[3]), node("Concat", "batch three", "shape", axis=0)]
    nodes.append(node("Reshape", "p shape", "y"))
    main = graph(nodes, {"x": ("n", 3, 2, 2)}, SCORES, w=normal(3, 3, 1, 1), b=normal(3))
    main.value_info.append(declared("p", ("n", 3, 1, 1)))
    return main


def qdq():
    def rounded(x, y):
        return [node("QuantizeLinear", f"{x} s zero", f"{x}q"), node("DequantizeLinear", f"{x}q s zero", y)]

    nodes = [node("DequantizeLinear", "w ws", "wr", axis=1), node("DequantizeLinear", "b bs", "br", axis=0)]
    nodes += [
        *rounded("x", "xr"),
        node("Gemm", "xr wr br", "z"),
        *rounded("z", "zr"),
        node("Softmax", "zr", "y"),
    ]
    scale, scales = np.float32(0.04), np.array([0.01, 0.02, 0.015], "float32")
    w, b = (30 * normal(3, 3)).astype("int8"), np.array([100, -200, 300], "int32")
    return graph(nodes, ROWS, SCORES, w=w, ws=scales, b=b, bs=scale * scales, s=scale, zero=np.uint8(120))


@pytest.mark.parametrize("make", [gemm, matmul, convolution, qdq])
def test_a_head_is_replaced_and_widened(make, tmp_path):
    old, x = ot.load(save(tmp_path / "old.onnx", make())), IMAGES if make is convolution else X
    wider = ot.add_classes(old, 2)
    before, after = run(old, x), run(wider, x)
    np.testing.assert_array_equal(after.argmax(1), before.argmax(1))
    kept = after[:, :3] / (after[:, :3].sum(1, keepdims=True) if make in (gemm, qdq) else 1)
    np.testing.assert_allclose(kept, before, atol=1e-5)
    for new in (wider, ot.replace_head(old, 5)):
        assert [stored(new, name).data.dtype.kind for name in new.added] == ["i" if make is qdq else "f"] * 2
        trainer = tuned(new, x, [3, 4, 3, 4])
        assert_stock_agrees(trainer, tmp_path / "new.onnx", [x], 0.02 if make is qdq else 1e-5)


def test_an_old_file_with_one_sigmoid_and_labels(tmp_path):
    nodes, w = [node("MatMul", "x w", "z"), node("Sigmoid", "z", "y")], normal(3, 1)
    path = save(tmp_path / "old.onnx", graph(nodes, ROWS | {"w": w}, {"y": ("n", 1)}, w=w), 8, 3)
    ot.load(path).write(path, metadata={"labels": b"stale", "author": b"kept"})
    trainer = tuned(ot.replace_head(ot.load(path), 3), X, [0, 1, 2, 0])
    np.testing.assert_allclose(trainer.predict(X).sum(1), 1, atol=1e-6)
    with pytest.warns(UserWarning, match="no longer true"):
        assert_stock_agrees(trainer, path, [X])
    assert [entry.key for entry in onnx.load(path).metadata_props] == ["author"]


def test_external_data_stays_mapped(tmp_path):
    path = save(
        tmp_path / "old.onnx", matmul(), save_as_external_data=True, location="data", size_threshold=0
    )
    old = ot.load(path)
    (tmp_path / "data").unlink()
    new = ot.replace_head(old, 2)
    assert np.shares_memory(stored(new, "w").data, stored(old, "w").data)
    assert_stock_agrees(tuned(new, X, [0, 1, 0, 1]), tmp_path / "new.onnx", [X])


def test_the_scores_behind_an_argmax(tmp_path):
    nodes = [
        node("Transpose", "w", "t"),
        node("MatMul", "x t", "z"),
        node("ArgMax", "z", "y", axis=1, keepdims=0),
    ]
    old = ot.load(
        save(tmp_path / "old.onnx", graph(nodes, ROWS, {"y": np.zeros(4, "int64")}, w=normal(3, 3)))
    )
    trainer = tuned(ot.replace_head(old.with_outputs(["op:1"]), list("abcd")), X, [3, 2, 1, 0])
    trainer.export(path := tmp_path / "new.onnx")
    np.testing.assert_array_equal(stock(path, [X])[0], trainer.predict(X).argmax(1))
    assert ot.load(path).classes == tuple("abcd")


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("pooling", [{}, {"pool": "first"}, {"mask": "mask"}])
def test_a_head_is_added_to_a_sequence_of_any_length(opset, pooling, tmp_path):
    nodes = [node("MatMul", "x w", "h"), node("Tanh", "h", "y"), node("Neg", "y", "other")]
    outputs = dict.fromkeys(("y", "other"), ("n", "length", 5))
    main = graph(nodes, {"x": ("n", "length", 3), "mask": ("n", "length")}, outputs, w=normal(3, 5))
    old = ot.load(save(tmp_path / "old.onnx", main, opset))
    new = ot.add_head(old, 2, output="y", **pooling)
    inputs = [normal(2, 4, 3), np.array([[1, 1, 0, 0], [1, 1, 1, 1]], "float32")]
    features = run(old, *inputs)[0, : {"pool": 1, "mask": 2, "": 4}["".join(pooling)]].mean(0)
    np.testing.assert_allclose(run(new, *inputs)[0], stored(new, new.added[0]).data @ features, atol=1e-5)
    assert_stock_agrees(tuned(new, inputs, [0, 1]), tmp_path / "new.onnx", inputs)


@pytest.mark.parametrize(
    ("tail", "shape"),
    [
        (node("Relu", "c", "y"), (5, 2, 2)),
        (node("GlobalAveragePool", "c", "y"), (5, 1, 1)),
        (node("Transpose", "c", "y", perm=[0, 2, 3, 1]), (2, 2, 5)),
    ],
)
def test_a_head_finds_the_channels_of_a_feature_map(tail, shape, tmp_path):
    nodes = [node("Conv", "x w", "c"), tail]
    main = graph(nodes, {"x": ("n", 3, 2, 2)}, {"y": ("n", *shape)}, w=normal(5, 3, 1, 1))
    new = ot.add_head(ot.load(save(tmp_path / "old.onnx", main)), 2)
    assert stored(new, new.added[0]).type.shape == (2, 5)
    assert_stock_agrees(tuned(new, IMAGES, [0, 1, 0, 1]), tmp_path / "new.onnx", [IMAGES])
