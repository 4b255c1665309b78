"""What an output holds and where its classes lie, against cross-entropy worked out from the predictions."""

import numpy as np
import pytest

import onert_train as ot
from onert_train import losses
from onert_train.compiler.training.logits import output_info
from onert_train.ops.composites import resize
from tests.formats.onnx.files import graph, node, normal, save, stock

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.standard_normal((6, 4, 5), np.float32), RANDOM.integers(0, 3, (6, 4))


def model_of(head):
    b = ot.Builder()
    x = b.input([1, 4, 5])
    return b.finish(head(b.dense(x, 3), b.dense(x, 3)))


def trainer(model, loss="sparse_categorical_crossentropy"):
    return ot.Trainer(model, loss=loss, optimizer=ot.optimizers.SGD(), batch_size=4, threads=1)


def normalised(x, epsilon=0):
    total = x.sum(-1, keepdims=True)
    return x / (total + epsilon if epsilon else total)


def by_the_way(a, b):
    """Probabilities, through a route that hides them."""
    return a.softmax().sqrt() ** 2


def cross_entropy(scores, labels, are_probabilities):
    p = scores if are_probabilities else np.exp(scores.astype(float))
    return -np.log(np.take_along_axis(p / p.sum(-1, keepdims=True), labels[..., None], -1)).mean()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("head", "values"),
    [
        (lambda a, b: (a + b) / 2, "logits"),
        (lambda a, b: a.log_softmax(), "logits"),
        (lambda a, b: a.softmax().log(), "logits"),
        (lambda a, b: (a.softmax() + b.softmax()) / 2, "probabilities"),
        (lambda a, b: 0.3 * a.softmax() + b.log_softmax().exp() * 0.7, "probabilities"),
        (lambda a, b: a.softmax() * b.sigmoid().mean(-1, keepdims=True) + b.softmax(), "probabilities"),
        (lambda a, b: normalised(a.sigmoid()), "probabilities"),
        (lambda a, b: normalised(a * a + 0.1, 1e-6), "probabilities"),
        (lambda a, b: 1 / (powers := a.sigmoid()).sum(-1, keepdims=True) * powers, "probabilities"),
        (
            lambda a, b: resize.resample(a.softmax(), {1: resize.linear(4, np.arange(4) * 0.7)}),
            "probabilities",
        ),
    ],
)
def test_cross_entropy_is_right_for_logits_and_for_probabilities(head, values):
    model = model_of(head)
    assert output_info(model.graph, model.graph.outputs[0]).values == values
    tuned = trainer(model)
    wanted = cross_entropy(tuned.predict(X), LABELS, values == "probabilities")
    assert tuned.evaluate(X, LABELS)["loss"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "head",
    [
        lambda a, b: (a.sigmoid() + b.sigmoid()) / 2,
        lambda a, b: a.sigmoid() * b.sigmoid(),
        lambda a, b: 1 - a.sigmoid(),
        lambda a, b: (a / 20 + 0.5).clip(0, 1),
        lambda a, b: a.exp() / (1 + a.exp()),
    ],
)
def test_binary_cross_entropy_takes_what_lies_between_0_and_1_as_probabilities(head):
    tuned, y = trainer(model_of(head), "binary_crossentropy"), np.eye(3, dtype=np.float32)[LABELS]
    p = tuned.predict(X)
    assert tuned.evaluate(X, y)["loss"] == pytest.approx(-np.log(np.where(y, p, 1 - p)).mean(), rel=1e-4)


@pytest.mark.parametrize(("head", "are_probabilities"), [(by_the_way, True), (lambda a, b: a.tanh(), False)])
def test_an_unknown_output_is_pointed_out_and_its_rows_tell(head, are_probabilities):
    with pytest.warns(UserWarning, match="logits or probabilities.*from_logits=False"):
        tuned = trainer(model_of(head))
    wanted = cross_entropy(tuned.predict(X), LABELS, are_probabilities)
    assert tuned.evaluate(X, LABELS)["loss"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("from_logits", [True, False])
def test_from_logits_settles_an_unknown_output(from_logits):
    tuned = trainer(model_of(by_the_way), losses.SparseCategoricalCrossentropy(from_logits=from_logits))
    wanted = cross_entropy(tuned.predict(X), LABELS, not from_logits)
    assert tuned.evaluate(X, LABELS)["loss"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    "head",
    [
        lambda a, b: a.sigmoid() * 40,
        lambda a, b: (a.softmax() * np.arange(3)).sum(-1),
        lambda a, b: a.clip(0, 1),
    ],
)
def test_a_bounded_regression_keeps_its_loss(head):
    assert ot.infer_losses(model_of(head))[0].name == "mse"


def test_a_quantized_range_within_0_and_1_shows_probabilities(tmp_path):
    """Rounding keeps its rows from summing to one."""
    nodes = [
        node("MatMul", "x w", "z"),
        node("Exp", "z", "e"),
        node("LpNormalization", "e", "p", p=1),
        node("QuantizeLinear", "p scale zero", "q"),
        node("DequantizeLinear", "q scale zero", "y"),
    ]
    main = graph(
        nodes, {"x": ["n", 4, 5]}, "y", w=normal(5, 3) / 4, scale=np.float32(1 / 255), zero=np.uint8(0)
    )
    path = save(tmp_path / "m.onnx", main)
    wanted = cross_entropy(stock(path, [X])[0], LABELS, True)
    assert trainer(ot.load(path)).evaluate(X, LABELS)["loss"] == pytest.approx(wanted, rel=1e-3)


def segmenter(folder, *tail):
    """Three classes on 3 by 3 pixels, so that no size gives the axis away."""
    nodes = [node("Conv", "x w b", "t0")]
    nodes += [node(kind, f"t{at} {more}", f"t{at + 1}", **rest) for at, (kind, more, rest) in enumerate(tail)]
    stored = {"w": normal(3, 2, 1, 1), "b": normal(3), "ones": np.ones(4, np.float32), "flat": [0, 3, 9]}
    return save(folder / "m.onnx", graph(nodes, {"x": ["n", 2, 3, 3]}, f"t{len(tail)}", **stored))


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize(
    ("tail", "axis"),
    [
        ([], 1),
        ([("Softmax", "", {"axis": 1})], 1),
        ([("Softmax", "", {"axis": 2})], 2),
        ([("LogSoftmax", "", {"axis": 1}), ("Reshape", "flat", {})], 1),
        ([("Resize", "- ones", {"mode": "linear"})], 1),
        ([("Transpose", "", {"perm": [0, 2, 3, 1]})], 3),
    ],
)
def test_classes_lie_along_the_softmax_or_the_channels(tail, axis, sparse, tmp_path):
    path, x = segmenter(tmp_path, *tail), normal(6, 2, 3, 3)
    scores = np.moveaxis(stock(path, [x])[0], axis, -1)
    labels = RANDOM.integers(0, 3, scores.shape[:-1])
    y = labels if sparse else np.moveaxis(np.eye(3, dtype=np.float32)[labels], -1, axis)
    tuned = trainer(ot.load(path), "sparse_" * sparse + "categorical_crossentropy")
    found = tuned.evaluate(x, y, metrics=["confusion"])
    is_softmax = any(kind == "Softmax" for kind, _, _ in tail)
    assert found["loss"] == pytest.approx(cross_entropy(scores, labels, is_softmax), rel=1e-4)
    assert found["accuracy"] == pytest.approx((scores.argmax(-1) == labels).mean())
    assert (
        found.confusion.ravel().tolist()
        == np.bincount((3 * labels + scores.argmax(-1)).ravel(), None, 9).tolist()
    )


def test_binary_metrics_average_over_the_channels(tmp_path):
    path, x = segmenter(tmp_path, ("Sigmoid", "", {})), normal(6, 2, 3, 3)
    truth, chosen = RANDOM.random((6, 3, 3, 3)) < 0.5, stock(path, [x])[0] > 0.5
    found = trainer(ot.load(path), "binary_crossentropy").evaluate(x, truth, metrics=["recall"])
    assert found["recall"] == pytest.approx(((truth & chosen).sum((0, 2, 3)) / truth.sum((0, 2, 3))).mean())
