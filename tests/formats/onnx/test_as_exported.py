"""Files as exporters leave them: nodes out of order, training mode, and slices of broadcasts."""

import numpy as np
import pytest
from onnx import load, numpy_helper

import onert_train as ot
from tests.formats.onnx.files import (
    assert_runs_like_stock,
    assert_trains,
    graph,
    node,
    normal,
    save,
    stock,
    trainer,
)


def test_nodes_may_follow_their_readers_in_subgraphs_too(tmp_path):
    then = graph([node("Tanh", "a", "t"), node("Neg", "h", "a")], {}, {"t": [2, 3]})
    otherwise = graph([node("Abs", "h", "e")], {}, {"e": [2, 3]})
    nodes = [
        node("If", "flag", "y", then_branch=then, else_branch=otherwise),
        node("Add", "p b", "h"),
        node("MatMul", "x w", "p"),
    ]
    x, w, b = normal(2, 4), normal(4, 3), normal(3)
    path = save(tmp_path / "m.onnx", graph(nodes, {"x": [2, 4]}, "y", w=w, b=b, flag=True))
    np.testing.assert_allclose(ot.Session(ot.load(path)).run([x])[0], np.tanh(-x @ w - b), atol=1e-5)


def test_a_cycle_is_refused(tmp_path):
    nodes = [node("Add", "x b", "a"), node("Tanh", "a", "b"), node("Neg", "b", "y")]
    with pytest.raises(ot.Error, match="depends on its own result"):
        ot.load(save(tmp_path / "m.onnx", graph(nodes, {"x": [1, 4]}, "y")))


@pytest.mark.parametrize("shape", [(8,), (1, 8), (1,)])
def test_the_gradient_of_a_slice_reaches_what_was_broadcast(shape, tmp_path):
    nodes = [
        node("MatMul", "x w", "p"),
        node("MatMul", "x v", "q"),
        node("Add", "p b", "h"),
        node("Add", "q h", "s"),
        node("Slice", "s start stop axis", "y"),
    ]
    weights = {"w": normal(5, 8), "v": normal(5, 1), "b": normal(*shape)}
    main = graph(nodes, {"x": ["n", 5]}, "y", start=[0], stop=[6], axis=[1], **weights)
    x, y = normal(4, 5), normal(4, 6)
    tuned = trainer(save(tmp_path / "m.onnx", main), 4, trainable=list(weights))
    dy = np.pad(2 * (tuned.predict(x) - y) / y.size, [(0, 0), (0, 2)])
    gradients = tuned.gradients(x, y)
    np.testing.assert_allclose(gradients["v"], x.T @ dy.sum(1, keepdims=True), atol=1e-4)
    np.testing.assert_allclose(gradients["b"].ravel(), dy.sum(0 if shape[-1] > 1 else None), atol=1e-4)


@pytest.fixture
def measuring(tmp_path):
    nodes = [
        node("Conv", "x w", "c"),
        node("BatchNormalization", "c scale offset mean variance", "y m v", training_mode=1, momentum=0.8),
    ]
    vectors = {name: abs(normal(3)) for name in ("scale", "offset", "mean", "variance")}
    main = graph(nodes, {"x": ["n", 2, 4, 4]}, "y", w=normal(3, 2, 2, 2), **vectors)
    return save(tmp_path / "m.onnx", main)


def test_training_mode_normalises_by_the_batch_and_is_pointed_out(measuring):
    x = normal(4, 2, 4, 4)
    assert_runs_like_stock(measuring, x)
    with pytest.warns(UserWarning, match="training mode.*depends on the batch"):
        assert_trains(measuring, x, normal(4, 3, 3, 3), ["w", "scale", "offset"])


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_training_mode_moves_the_statistics_as_onnx_runtime_does(measuring, tmp_path):
    x, model = normal(4, 2, 4, 4), load(measuring)
    tuned = trainer(measuring, 4, batch_norm="update")
    tuned.step(x, normal(4, 3, 3, 3))
    tuned.export(tmp_path / "tuned.onnx")
    after = {each.name: each for each in load(tmp_path / "tuned.onnx").graph.initializer}
    model.graph.output.extend(graph([], {}, "m v").output)
    for name, wanted in zip(("mean", "variance"), stock(model.SerializeToString(), [x])[1:], strict=True):
        np.testing.assert_allclose(numpy_helper.to_array(after[name]), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_training", [True, False])
def test_dropout_that_stays_on_when_deployed_is_pointed_out(is_training, tmp_path, recwarn):
    nodes = [node("MatMul", "x w", "h"), node("Dropout", "h rate mode", "y")]
    main = graph(nodes, {"x": ["n", 4]}, "y", w=normal(4, 3), rate=np.float32(0.5), mode=is_training)
    trainer(save(tmp_path / "m.onnx", main))
    assert any("training mode" in str(each.message) for each in recwarn) == is_training
