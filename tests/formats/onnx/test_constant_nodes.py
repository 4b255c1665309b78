import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onert_train as ot
from tests.formats.onnx.files import assert_trains, graph, node, normal, save, stock, trainer


def literal(name, array):
    return node("Constant", "", name, value=numpy_helper.from_array(array))


@pytest.fixture
def without_initializers(tmp_path):
    nodes = [literal("w", normal(3, 4)), literal("b", normal(4)), literal("v", normal(4, 2))]
    nodes += [node("Gemm", "x w b", "h"), node("Tanh", "h", "t"), node("MatMul", "t v", "y")]
    return save(tmp_path / "model.onnx", graph(nodes, {"x": [2, 3]}, {"y": [2, 2]}))


def test_parameters_in_constant_nodes_train_and_stay_there(without_initializers, tmp_path):
    x, y, tuned = normal(2, 3), normal(2, 2), trainer(without_initializers)
    assert_trains(without_initializers, x, y, ["w", "b", "v"])
    tuned.step(x, y)
    tuned.export(tmp_path / "tuned.onnx")
    assert not onnx.load(tmp_path / "tuned.onnx").graph.initializer
    np.testing.assert_allclose(stock(tmp_path / "tuned.onnx", [x])[0], tuned.predict(x), atol=1e-5)


def test_they_still_train_under_a_larger_new_head(without_initializers):
    model = ot.replace_head(ot.load(without_initializers), 50)
    assert [x.name for x in ot.list_weights(model) if not x.frozen_because] == ["w", "b", *model.added]


def test_a_constant_node_among_initializers_is_no_weight(tmp_path):
    nodes = [literal("w", normal(3, 4)), node("MatMul", "x w", "h"), node("MatMul", "h v", "y")]
    path = save(tmp_path / "model.onnx", graph(nodes, {"x": [2, 3]}, {"y": [2, 8]}, v=normal(4, 8)))
    assert list(trainer(path).weights) == ["v"]
