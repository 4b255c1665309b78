"""Our optimizers against optax, fed the same gradients."""

import numpy as np
import optax
import pytest

import onert_train as ot
from tests.support import assert_close, assert_identical, classifier_data, classifier_trainer

SGD, Adam, AdamW = ot.optimizers.SGD, ot.optimizers.Adam, ot.optimizers.AdamW


class SignMomentum(ot.optimizers.Optimizer):
    """As a user would write one."""

    def init(self, weight):
        return {"trace": np.zeros_like(weight)}

    def update(self, weight, gradient, state, step):
        trace = 0.5 * state["trace"] + gradient
        return weight - step.learning_rate * trace.sign(), {"trace": trace}


# The two place Adam's epsilon differently, so it is made too small to matter.
PAIRS = [
    (SGD(0.1), optax.sgd(0.1)),
    (SGD(0.1, momentum=0.9), optax.sgd(0.1, 0.9)),
    (SGD(0.1, momentum=0.8, nesterov=True), optax.sgd(0.1, 0.8, nesterov=True)),
    (Adam(0.01, beta1=0.8, epsilon=1e-15), optax.adam(0.01, b1=0.8, eps=1e-15)),
    (AdamW(0.01, weight_decay=0.5, epsilon=1e-15), optax.adamw(0.01, weight_decay=0.5, eps=1e-15)),
    (SignMomentum(0.01), optax.chain(optax.trace(0.5), optax.scale_by_sign(), optax.scale(-0.01))),
]


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_follows_optax(ours, theirs, backend):
    trainer = classifier_trainer(optimizer=ours, backends=[backend])
    weights = dict(trainer.weights)
    state = theirs.init(weights)
    for seed in range(5):
        x, y = classifier_data(8, seed)
        updates, state = theirs.update(trainer.gradients(x, y), state, weights)
        weights = optax.apply_updates(weights, updates)
        trainer.step(x, y)
        assert_close(trainer.weights, weights, 1e-5)


def test_adams_epsilon_stands_where_keras_has_it():
    b = ot.Builder()
    model = b.finish(b.dense(b.input([1, 1]), 1, kernel=np.zeros((1, 1)), bias=False, name="d"))
    trainer = ot.Trainer(model, loss="mae", optimizer=Adam(1.0))
    trainer.step([[1e-6]], [[-1.0]])
    # Keras's first step for a gradient of 1e-6; the paper's placement gives 0.909.
    assert trainer.weights["d/kernel"].item() == pytest.approx(-0.24025, rel=1e-4)


def test_the_learning_rate_can_change_between_steps():
    trainer = classifier_trainer(optimizer=SGD(0.1))
    trainer.step(*classifier_data(8))
    before, trainer.optimizer.learning_rate = trainer.weights, 0.0
    trainer.step(*classifier_data(8))
    assert_identical(trainer.weights, before)


def test_state_may_hold_the_old_weight():
    class Swap(ot.optimizers.Optimizer):
        def init(self, weight):
            return {"other": weight + 1}

        def update(self, weight, gradient, state, step):
            return state["other"], {"other": weight}

    trainer = classifier_trainer(optimizer=Swap(0))
    start = trainer.weights
    trainer.step(*classifier_data(8))
    assert_identical(trainer.weights, {name: array + 1 for name, array in start.items()})
    trainer.step(*classifier_data(8))
    assert_identical(trainer.weights, start)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SGD(-1),
        lambda: SGD("0.1"),
        lambda: SGD(nesterov=True),
        lambda: Adam(beta2=1),
        lambda: Adam(epsilon=0),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ot.Error):
        make()


def test_a_subclass_may_use_the_old_weight_and_change_the_new_one():
    class Remembering(SGD):
        def init(self, weight):
            return {"previous": np.zeros(weight.size)}

        def update(self, weight, gradient, state, step):
            previous = weight.reshape(-1)
            stepped = super().update(weight, gradient, {}, step)[0]
            return stepped + 0 * state["previous"].sum() + 0.5**step.number, {"previous": previous}

    trainer, (x, y) = classifier_trainer(optimizer=Remembering(0.1)), classifier_data(8)
    before, gradients = trainer.weights, trainer.gradients(x, y)
    trainer.step(x, y)
    assert_close(trainer.weights, {name: before[name] - 0.1 * gradients[name] + 0.5 for name in before})


def test_weights_that_an_optimizer_ruined_are_not_written(tmp_path):
    class Ruinous(ot.optimizers.Optimizer):
        def update(self, weight, gradient, state, step):
            return weight / (gradient * 0), {}

    trainer = classifier_trainer(optimizer=Ruinous(1))
    trainer.step(*classifier_data(8))
    for write in (trainer.export, trainer.save_checkpoint):
        with pytest.raises(ot.NonFiniteError, match="conv/kernel"):
            write(tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())
