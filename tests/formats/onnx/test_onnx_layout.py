"""Convolutional networks run channels last, with no transposes between layers."""

import pytest

import onert_train as ot
from onert_train.compiler.passes.simplify import simplify
from tests.formats.onnx.files import assert_runs_like_stock, graph, node, normal, save


@pytest.mark.parametrize("axes", [1, 2])
def test_only_the_input_is_transposed(tmp_path, axes):
    nodes = [
        node("Conv", "x k1", "a"),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[2] * axes),
        node("Conv", "c k2", "d", pads=[1, 1] * axes),
        node("Add", "c d", "e"),
        node("Concat", "e c", "f", axis=1),
        node("GlobalAveragePool", "f", "y"),
    ]
    x, window = normal(2, 3, *[8] * axes), [3] * axes
    main = graph(nodes, {"x": x}, "y", k1=normal(4, 3, *window), k2=normal(4, 4, *window))
    path = save(tmp_path / "model.onnx", main)
    assert_runs_like_stock(path, x)
    simple = simplify(ot.load(path).graph)
    assert [each.inputs for each in simple.operations if each.op.name == "Transpose"] == [simple.inputs]
