"""Losses of several terms and targets, against JAX on the whole batch, at several micro-batch sizes."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onert_train as ot
from onert_train.backends.reference.registry import KERNELS
from onert_train.losses import Loss, Target, Term, cross_entropy
from onert_train.ops.composites.cross_entropy import CrossEntropy
from onert_train.ops.labels import SameArgMax
from tests.support import assert_close

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((7, 5, 4), np.float32)  # Each of 5 positions is an anchor, a pixel or a token.
BOXES = RANDOM.standard_normal((7, 5, 2), np.float32)
# The first samples have nothing to count, so a mean of micro-batches' means would be wrong.
LABELS = RANDOM.integers(0, 3, (7, 5)) * (np.arange(7) > 1)[:, None]
MASK = (np.arange(5) < RANDOM.integers(1, 6, (7, 1))).astype(np.int32)
GROUPS = np.array([0, 1, 0, 1, 2, 0, 1])
FACTORS = RANDOM.random(7, np.float32) * 2
surprise = optax.softmax_cross_entropy_with_integer_labels


def model(*heads, masked=False):
    b = ot.Builder()
    x = b.input([1, 5, 4], name="x")
    if masked:
        x = x * b.input([1, 5], "int32", name="mask").astype("float32")[..., None]
    return b.finish([b.dense(x, units, name=f"head{at}") for at, units in enumerate(heads)])


def head(weights, at=0, x=X):
    return x @ weights[f"head{at}/kernel"].T + weights[f"head{at}/bias"]


def trainer_for(net, loss, batch_size=7, **settings):
    return ot.Trainer(net, loss=loss, optimizer=ot.optimizers.SGD(0.0), batch_size=batch_size, **settings)


def matched(boxes, labels):
    return (labels > 0).sum()


class Ssd(Loss):
    """The host has matched the boxes to the anchors, and class 0 is the background."""

    terms = (Term("box", per=matched), Term("class", per=matched))

    def targets(self, outputs):
        boxes, scores = outputs
        return [Target("boxes", boxes.shape), Target("labels", scores.shape[:-1], "int32", bounds=(0, 2))]

    def emit(self, outputs, targets, inputs):
        boxes, labels = targets
        is_object = (labels > 0).astype("float32")
        return [abs(outputs[0].value - boxes).sum(-1) * is_object, cross_entropy(outputs[1].logits, labels)]


def ssd(w):
    return ((jnp.abs(head(w) - BOXES).sum(-1) * (LABELS > 0)) + surprise(head(w, 1), LABELS)) / (
        LABELS > 0
    ).sum()


class Assigned(Loss):
    """The graph assigns one box to the anchors, by how near their own boxes are."""

    terms = (Term("box"), Term("score", per="batch"))

    def targets(self, outputs):
        return [Target("box", (2,))]

    def emit(self, outputs, targets, inputs):
        distance = ((outputs[0].value - targets[0][:, None]) ** 2).sum(-1)
        quality, score = (-distance).softmax().stop_gradient(), outputs[1].logits[..., 0]
        return [distance * quality, score.softplus() - quality * score]


def assigned(w):
    distance = ((head(w) - BOXES[:, :1]) ** 2).sum(-1)
    quality = jax.lax.stop_gradient(jax.nn.softmax(-distance))
    return distance * quality / len(X) + optax.sigmoid_binary_cross_entropy(head(w, 1)[..., 0], quality)


class Contrastive(Loss):
    """Khosla et al. (2020), on masked means of the tokens."""

    inputs, relates_samples = ("mask",), True

    def targets(self, outputs):
        return [Target("group", (), "int32")]

    def predictions(self, outputs, inputs):
        mask = inputs[0].astype("float32")[..., None]
        pooled = (outputs[0].value * mask).sum(1) / mask.sum(1)
        return [pooled / (pooled * pooled).sum(-1, keepdims=True).sqrt()]

    def emit(self, outputs, targets, inputs):
        (z,), (group,) = self.predictions(outputs, inputs), targets
        itself = np.eye(z.shape[0])
        log_p = (z @ z.transpose((1, 0)) / 0.5 - 1e9 * itself).log_softmax()
        positive = group[:, None].equal(group).astype("float32") - itself
        return [-(log_p * positive).sum(1) / positive.sum(1).clip(1)]


def contrastive(w):
    z = jnp.stack([head(w)[at, : MASK[at].sum()].mean(0) for at in range(7)])
    z /= jnp.linalg.norm(z, axis=1, keepdims=True)
    others = ~np.eye(7, dtype=bool)
    log_p = jax.nn.log_softmax((z @ z.T / 0.5)[others].reshape(7, 6))
    positive = (GROUPS[:, None] == GROUPS)[others].reshape(7, 6)
    return -(log_p * positive).sum(1) / np.maximum(positive.sum(1), 1) / 7


class Reconstruction(Loss):
    inputs = (0,)

    def targets(self, outputs):
        return []

    def emit(self, outputs, targets, inputs):
        return [((outputs[0].value - inputs[0]) ** 2).mean((1, 2))]


class ScoredTokens(Loss):
    """Only the listed positions reach the softmax. A label of -1 pads the list."""

    terms = (Term("tokens", per=lambda positions, labels: (labels >= 0).sum()),)
    relates_samples = False

    def targets(self, outputs):
        return [Target("positions", (2,), "int32"), Target("labels", (2,), "int32")]

    def emit(self, outputs, targets, inputs):
        logits, (positions, labels) = outputs[0].logits, targets
        return [cross_entropy(logits[np.arange(logits.shape[0])[:, None], positions], labels)]


POSITIONS, TOKENS = RANDOM.integers(0, 5, (7, 2)), LABELS[:, :2] - 1


def scored_tokens(w):
    logits = jnp.take_along_axis(head(w), POSITIONS[..., None], 1)
    return surprise(logits, TOKENS.clip(0)) * (TOKENS >= 0) / (TOKENS >= 0).sum()


def pixels(w, smoothing=0.0, by_class=(1, 1, 1)):
    rows = optax.softmax_cross_entropy(head(w), optax.smooth_labels(np.eye(3)[LABELS], smoothing))
    return rows * np.array(by_class)[LABELS] * (LABELS > 0) / (LABELS > 0).sum()


Sparse, MASKS = ot.losses.SparseCategoricalCrossentropy, np.where(LABELS > 0, LABELS, 255)
# The loss, the model, x, y, and each sample's part of the loss given the weights.
CASES = {
    "ssd": (Ssd(), model(2, 3), X, {"boxes": BOXES, "labels": LABELS}, ssd),
    "assigned": (Assigned(), model(2, 1), X, BOXES[:, 0], assigned),
    "contrastive": (Contrastive(), model(6, masked=True), [X, MASK], GROUPS, contrastive),
    "reconstruction": (Reconstruction(), model(4), X, (), lambda w: (head(w) - X) ** 2 / X.size),
    "tokens": (ScoredTokens(), model(3), X, [POSITIONS, TOKENS], scored_tokens),
    "pixels": (Sparse(ignore_label=255), model(3), X, MASKS, pixels),
    "ignored class": (
        Sparse(ignore_label=0, label_smoothing=0.1, class_weights=[1, 2, 3]),
        model(3),
        X,
        LABELS,
        lambda w: pixels(w, 0.1, (1, 2, 3)),
    ),
}


@cache
def weighted(parts):
    return jax.jit(jax.value_and_grad(lambda w: parts(w).reshape(7, -1).sum(1) @ FACTORS))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("size", "backend"), [(1, "native"), (3, "native"), (7, "native"), (2, "reference")])
def test_loss_and_gradients_are_those_of_the_whole_batch(name, size, backend):
    loss, net, x, y, parts = CASES[name]
    # A trainer's micro-batch is no larger than its batch size, and a step takes any number of samples.
    trainer = trainer_for(net, loss, size, backends=[backend, "reference"][: 1 + (backend == "native")])
    assert trainer.plan.slice_size <= size
    value, gradients = weighted(parts)(dict(trainer.weights))
    assert_close(trainer.gradients(x, y, FACTORS), gradients)
    assert trainer.step(x, y, FACTORS) == pytest.approx(float(value), rel=1e-5)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"contrastive"}))
def test_means_over_an_epoch_are_those_of_one_batch(name):
    loss, net, x, y, parts = CASES[name]
    trainer = trainer_for(net, loss, 2, memory_budget="1MiB")
    wanted = pytest.approx(float(jax.jit(parts)(dict(trainer.weights)).sum()), rel=1e-5)
    history = trainer.fit(x, y, validation=(x, y), progress=False)
    assert [*history["loss"], *history["val_loss"]] == [wanted] * 2


def test_a_resumed_epoch_keeps_its_counts(tmp_path):
    class Interrupt(ot.Callback):
        def on_step(self, trainer, record):
            if record["step"] == 2:
                raise KeyboardInterrupt

    loss, net, x, y, _ = CASES["ssd"]
    whole = trainer_for(net, loss, 2).fit(x, y, progress=False)
    with pytest.raises(KeyboardInterrupt):
        trainer_for(net, loss, 2).fit(
            x, y, checkpoint=tmp_path / "c", callbacks=[Interrupt()], progress=False
        )
    resumed = trainer_for(net, loss, 2).fit(x, y, checkpoint=tmp_path / "c", resume=True, progress=False)
    assert [resumed[name] for name in ("loss_box", "loss_class")] == [whole["loss_box"], whole["loss_class"]]


def test_a_loss_reads_an_input_behind_cached_features(capsys):
    b = ot.Builder()
    x, mask = b.input([1, 5, 4]), b.input([1, 5], "int32", name="mask")
    wide = b.dense(
        b.dense(x * mask.astype("float32")[..., None], 512, activation="relu"), 512, activation="relu"
    )
    net = b.finish(b.dense(b.dense(wide, 8), 6, name="tail"))
    trained = []
    for caches in (True, False):
        trainer = ot.Trainer(
            net, loss=Contrastive(), optimizer=ot.optimizers.SGD(0.1), trainable="tail", batch_size=4
        )
        trainer.fit([X, MASK], GROUPS, epochs=2, cache=caches)
        trained.append(dict(trainer.weights))
        assert ("run once" in capsys.readouterr().out) == caches
    assert_close(*trained)


def test_ignored_labels_count_in_no_metric():
    trainer = trainer_for(model(3), Sparse(ignore_label=255), 2)
    scores = trainer.evaluate(X, MASKS, metrics=["top_1_accuracy", "confusion"])
    right = (trainer.predict(X).argmax(-1) == MASKS)[MASKS != 255]
    assert scores["accuracy"] == scores["top_1_accuracy"] == right.mean()
    assert scores.confusion.sum() == len(right)
    assert trainer.step(X[:2], MASKS[:2]) == 0
    with pytest.raises(ot.Error, match="from 0 to 2, but holds 254"):
        trainer.step(X, np.where(LABELS == 1, 254, MASKS))


def test_a_c_library_refuses_counts_that_it_cannot_make(tmp_path):
    with pytest.raises(ot.Error, match="counts in its targets"):
        ot.export_c(trainer_for(model(3), Sparse(ignore_label=255)), tmp_path / "library")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"emit": lambda _, y, t, x: [y[0].value - x[0].mean(0)]}, "relates_samples"),
        ({"emit": lambda _, y, t, x: [y[0].value.sum()]}, "Leave axis 0"),
        ({"emit": lambda _, y, t, x: y[0].value}, "a list of 1 value"),
        ({"emit": lambda _, y, t, x: [y[0].value.apply(SameArgMax(), x[0])]}, "has no gradient"),
        ({"inputs": ("mask",)}, "the model's inputs are"),
        ({"terms": (Term("a", per="token"),)}, "per='sample'"),
    ],
)
def test_a_loss_that_breaks_the_contract_is_refused(members, message):
    with pytest.raises(ot.Error, match=message):
        trainer_for(model(4), type("Broken", (Reconstruction,), members)())


class BoxError(ot.metrics.Metric):
    names, higher_is_better = ("closeness",), True

    def __init__(self):
        self.errors = []

    def add(self, predictions, targets):
        self.errors.extend(np.abs(predictions[0] - targets[0]).mean((1, 2)))

    def result(self):
        return {"closeness": -np.mean(self.errors)}


def test_a_metric_object_is_monitored_and_decides_the_guard(tmp_path):
    loss, net, x, y, _ = CASES["ssd"]
    metric, trainer = BoxError(), ot.Trainer(net, loss=loss, optimizer=ot.optimizers.SGD(0.1), batch_size=3)
    closeness = trainer.evaluate(x, y, metrics=[metric])["closeness"]
    assert closeness == pytest.approx(-np.abs(trainer.predict(X)[0] - BOXES).mean())
    settings = {"validation": (x, y), "metrics": [metric], "monitor": "val_closeness"}
    history = trainer.fit(x, y, epochs=4, patience=4, progress=False, **settings)
    assert history.best_epoch == 1 + np.argmax(history["val_closeness"]) > 1
    assert not trainer.export(tmp_path / "better.tflite", **settings).is_worse
    metric.higher_is_better = False
    with pytest.raises(ot.WorseModelError, match="closeness"):
        trainer.export(tmp_path / "worse.tflite", **settings)
    assert not metric.errors


@pytest.mark.parametrize(
    ("metrics", "message"), [(["f1"], "ot.metrics.Metric"), ([BoxError()] * 2, "two scores")]
)
def test_metrics_that_do_not_fit_are_refused(metrics, message):
    loss, net, x, y, _ = CASES["ssd"]
    with pytest.raises(ot.Error, match=message):
        trainer_for(net, loss).evaluate(x, y, metrics=metrics)


def test_a_backend_without_the_fused_kernel_takes_its_parts(monkeypatch):
    loss, net, x, y, parts = CASES["pixels"]
    monkeypatch.delitem(KERNELS, CrossEntropy)
    trainer = trainer_for(net, loss, 3, backends=["reference"])
    assert_close(trainer.gradients(x, y), jax.jit(jax.grad(lambda w: parts(w).sum()))(dict(trainer.weights)))
