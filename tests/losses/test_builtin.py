"""Each loss, and its gradient, against optax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onert_train as ot
from onert_train import losses
from onert_train.ops.reduction import LogSoftmax
from tests.support import assert_close

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((5, 2, 4), np.float32) * 2
LABELS = RANDOM.integers(0, 3, (5, 2))
SOFT = RANDOM.random((5, 2, 3), np.float32)
BY_CLASS = np.array([0.5, 1, 4], np.float32)

# The loss, the model's last activation, the targets, and the loss of each row given the logits.
CASES = [
    (
        partial(losses.SparseCategoricalCrossentropy, label_smoothing=0.2, class_weights=BY_CLASS),
        "softmax",
        LABELS,
        lambda z, y: optax.softmax_cross_entropy(z, optax.smooth_labels(np.eye(3)[y], 0.2)) * BY_CLASS[y],
    ),
    (
        partial(losses.BinaryCrossentropy, label_smoothing=0.2, class_weights=(1, 3)),
        "sigmoid",
        SOFT.round(),
        lambda z, y: (optax.sigmoid_binary_cross_entropy(z, 0.8 * y + 0.1) * (1 + 2 * y)).mean(-1),
    ),
    (
        partial(losses.Custom, lambda z, y: ((z - y).exp() + (y - z).exp()).log() - np.log(2)),
        None,
        SOFT,
        lambda z, y: optax.log_cosh(z, y).mean(-1),
    ),
    (losses.MeanSquaredError, None, SOFT, lambda z, y: optax.squared_error(z, y).mean(-1)),
    (losses.MeanAbsoluteError, None, SOFT, lambda z, y: jnp.abs(z - y).mean(-1)),
    (losses.Huber, None, SOFT, lambda z, y: optax.huber_loss(z, y).mean(-1)),
    (losses.CategoricalCrossentropy, None, SOFT, optax.softmax_cross_entropy),
    (losses.CategoricalCrossentropy, "softmax", SOFT, optax.softmax_cross_entropy),
    (
        losses.CategoricalCrossentropy,
        "sigmoid",
        SOFT,
        lambda z, y: optax.softmax_cross_entropy(jax.nn.log_sigmoid(z), y),
    ),
    (
        losses.SparseCategoricalCrossentropy,
        "softmax",
        LABELS,
        optax.softmax_cross_entropy_with_integer_labels,
    ),
    (losses.BinaryCrossentropy, None, SOFT, lambda z, y: optax.sigmoid_binary_cross_entropy(z, y).mean(-1)),
    (
        losses.BinaryCrossentropy,
        "sigmoid",
        SOFT,
        lambda z, y: optax.sigmoid_binary_cross_entropy(z, y).mean(-1),
    ),
    (
        losses.BinaryCrossentropy,
        "softmax",
        SOFT,
        lambda z, y: -(y * jax.nn.log_softmax(z) + (1 - y) * jnp.log1p(-jax.nn.softmax(z))).mean(-1),
    ),
]


def trainer_for(loss, activation, units=3, kernel=None, **options):
    b = ot.Builder()
    y = b.dense(b.input([1, 2, 4]), units, activation=activation, kernel=kernel, bias=False, name="d")
    return ot.Trainer(b.finish(y), loss=loss, optimizer=ot.optimizers.SGD(), batch_size=4, **options)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("kind", "activation", "targets", "rows"), CASES)
def test_loss_and_gradient(kind, activation, targets, rows, reduction, backend):
    trainer = trainer_for(kind(reduction=reduction), activation, backends=[backend])
    value, gradient = jax.value_and_grad(lambda w: getattr(rows(X @ w["d/kernel"].T, targets), reduction)())(
        dict(trainer.weights)
    )
    assert_close(trainer.gradients(X, targets), gradient)
    assert trainer.step(X, targets) == pytest.approx(float(value), rel=1e-4)


def test_a_confidently_wrong_softmax_keeps_its_loss_and_gradient():
    b = ot.Builder()
    p = b.dense(
        b.input([1, 1]), 2, kernel=np.array([[120.0], [0.0]]), bias=False, activation="softmax", name="d"
    )
    model = b.finish(p.reshape([1, 1, 2]).reshape([1, 2]))
    trainer = ot.Trainer(model, loss="sparse_categorical_crossentropy", optimizer=ot.optimizers.SGD())
    np.testing.assert_allclose(trainer.gradients([[1.0]], [1])["d/kernel"], [[1], [-1]])
    assert trainer.step([[1.0]], [1]) == pytest.approx(120)


def test_from_logits_overrides_what_the_graph_suggests():
    trainer = trainer_for(losses.CategoricalCrossentropy(from_logits=True), "softmax")
    wanted = optax.softmax_cross_entropy(trainer.predict(X), SOFT).mean()
    assert trainer.step(X, SOFT) == pytest.approx(float(wanted), rel=1e-5)


def test_accuracy():
    trainer = trainer_for("sparse_categorical_crossentropy", "softmax")
    assert trainer.evaluate(X, LABELS)["accuracy"] == pytest.approx(
        (trainer.predict(X).argmax(-1) == LABELS).mean()
    )
    trainer = trainer_for("binary_crossentropy", "sigmoid")
    wanted = ((trainer.predict(X) > 0.5) == (SOFT > 0.5)).mean()
    assert trainer.evaluate(X, SOFT > 0.5)["accuracy"] == pytest.approx(wanted)
    assert "accuracy" not in trainer_for("mse", None).evaluate(X, SOFT)


def test_losses_that_would_silently_learn_nothing_or_nonsense_are_refused():
    with pytest.raises(ot.Error, match="binary_crossentropy"):
        trainer_for("categorical_crossentropy", "sigmoid", units=1)
    b = ot.Builder()
    across = b.dense(b.input([1, 2, 4]), 3, activation="softmax").reshape([1, 6])
    with pytest.raises(ot.Error, match="softmax runs along another"):
        ot.Trainer(b.finish(across), loss="categorical_crossentropy", optimizer=ot.optimizers.SGD())
    with pytest.raises(ot.Error, match=r"no loss 'msee'.*mse"):
        trainer_for("msee", None)


@pytest.mark.parametrize(
    "last", [lambda b, z: z.apply(LogSoftmax(1)).exp(), lambda b, z: b.softmax(z).clip(1e-7, 1)]
)
def test_other_spellings_of_softmax_are_not_taken_for_logits(last):
    b = ot.Builder()
    model = b.finish(last(b, b.dense(b.input([1, 1]), 2, kernel=np.array([[3.0], [0.0]]), bias=False)))
    trainer = ot.Trainer(model, loss="sparse_categorical_crossentropy", optimizer=ot.optimizers.SGD())
    assert trainer.step([[1.0]], [1]) == pytest.approx(np.logaddexp(3, 0))


def test_a_custom_loss_gets_logits_and_one_hot_labels():
    def focal(logits, labels):
        log_p = logits.log_softmax()
        return -(labels * (1 - log_p.exp()) ** 2 * log_p).sum(-1)

    def wanted(weights):
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(X @ weights["d/kernel"].T, LABELS)
        return ((1 - jnp.exp(-cross_entropy)) ** 2 * cross_entropy).mean()

    trainer = trainer_for(losses.Custom(focal, targets="classes", logits=True), "softmax")
    assert_close(trainer.gradients(X, LABELS), jax.grad(wanted)(dict(trainer.weights)))
    assert trainer.evaluate(X, LABELS)["accuracy"] == pytest.approx(
        (trainer.predict(X).argmax(-1) == LABELS).mean()
    )


def test_a_custom_loss_may_take_targets_of_another_size():
    trainer = trainer_for(losses.Custom(lambda z, y: abs(z.sum(-1, keepdims=True) - y), targets=1), None)
    wanted = np.abs(trainer.predict(X).sum(-1) - SOFT[..., 0]).mean()
    assert trainer.step(X, SOFT[..., 0]) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda z, y: (z - y).mean(), "from that sample alone"),
        (lambda z, y: z - y.mean(0), "from that sample alone"),
        (lambda z, y: 1.0, "must return a value"),
        (losses.CategoricalCrossentropy(class_weights=[1, 2]), "2 class weights for 3 classes"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused(loss, message):
    with pytest.raises(ot.Error, match=message):
        trainer_for(loss, None)
