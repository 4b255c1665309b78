"""Our optimizers against optax, fed the same gradients."""

import numpy as np
import optax
import pytest

import onert_train as ot
from onert_train.optimizers import SGD, Adam, AdamW, Lion, RMSprop, cosine_decay
from tests.optimizers.oracle import BATCHES, run_by_optax, small_trainer
from tests.support import assert_close, assert_identical, classifier_data, classifier_trainer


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
    (RMSprop(0.01, rho=0.8, epsilon=1e-5), optax.rmsprop(0.01, 0.8, 1e-5)),
    (Lion(0.01, beta1=0.8, beta2=0.9, weight_decay=0.5), optax.lion(0.01, 0.8, 0.9, weight_decay=0.5)),
    (
        SGD(optax.linear_schedule(0.2, 0, 4), clip_value=0.02),
        optax.chain(optax.clip(0.02), optax.sgd(optax.linear_schedule(0.2, 0, 4))),
    ),
    (SGD(0.1, clip_norm=0.1), optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1))),
    (SGD(0.1, clip_norm=100, accumulate=3), optax.MultiSteps(optax.sgd(0.1), 3)),
    (
        AdamW(cosine_decay(0.02, 4, warmup=1), epsilon=1e-15, clip_value=0.05, clip_norm=0.2, accumulate=2),
        optax.MultiSteps(
            optax.chain(
                optax.clip(0.05),
                optax.clip_by_global_norm(0.2),
                optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.02, 1, 4), eps=1e-15, weight_decay=0.01),
            ),
            2,
        ),
    ),
    (
        SignMomentum(0.01, clip_value=0.01, accumulate=2),
        optax.MultiSteps(
            optax.chain(optax.clip(0.01), optax.trace(0.5), optax.scale_by_sign(), optax.scale(-0.01)), 2
        ),
    ),
]


@pytest.mark.parametrize("backend", ["native", "reference", "xla"])
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_follows_optax(ours, theirs, backend):
    trainer = small_trainer(ours, backends=[backend])
    for batch, weights in zip(BATCHES, run_by_optax(theirs), strict=True):
        trainer.step(*batch)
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
        lambda: RMSprop(rho=1),
        lambda: Lion(weight_decay=-1),
        lambda: SGD(clip_norm=0),
        lambda: SGD(clip_value=float("nan")),
        lambda: SGD(accumulate=0),
        lambda: SGD(accumulate=1.5),
        lambda: classifier_trainer(optimizer=Adam),
        lambda: classifier_trainer(optimizer=ot.optimizers.Optimizer(0.1)),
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


def test_an_optimizer_may_see_all_weights_and_the_loss():
    class Polyak(ot.optimizers.Optimizer):
        def update_all(self, weights, gradients, state, step):
            rate = step.loss / sum((gradient * gradient).sum() for gradient in gradients.values())
            return {name: weights[name] - rate * gradient for name, gradient in gradients.items()}, {}

    trainer = small_trainer(Polyak(0))
    for batch in BATCHES:
        trainer.step(*batch)
    assert_close(trainer.weights, run_by_optax(optax.polyak_sgd(max_learning_rate=1e9))[-1])


def test_a_users_new_values_do_not_pile_up():
    b = ot.Builder()
    x = b.input([1, 64])
    for _ in range(12):
        x = b.dense(x, 64, bias=False)
    model = b.finish(x)
    own, fused = (
        ot.Trainer(model, loss="mse", optimizer=optimizer, batch_size=1, threads=1).plan.peak_bytes
        for optimizer in (SignMomentum(0.1), SGD(momentum=0.9))
    )
    assert own - fused <= 3 * 64 * 64 * 4


@pytest.mark.parametrize("backend", ["native", "reference", "xla"])
def test_a_non_finite_batch_is_not_accumulated(backend):
    clean, disturbed = (small_trainer(Adam(0.1, accumulate=2), backends=[backend]) for _ in range(2))
    for x, y in BATCHES[:4]:
        with pytest.raises(ot.NonFiniteError):
            disturbed.step(x * np.nan, y)
        clean.step(x, y)
        disturbed.step(x, y)
    assert_identical(disturbed.weights, clean.weights)


@pytest.mark.parametrize("executor", ["linear", "dataflow", "parallel"])
def test_accumulated_batches_equal_one_large_batch(executor):
    x, y = classifier_data(48)
    large = classifier_trainer(optimizer=SGD(0.1, momentum=0.9, clip_norm=0.3), batch_size=24)
    optimizer = SGD(0.1, momentum=0.9, clip_norm=0.3, accumulate=3)
    small = classifier_trainer(optimizer=optimizer, executor=executor, threads=2)
    for trainer in (large, small):
        trainer.fit(x, y, shuffle=False, progress=False)
    assert_close(small.weights, large.weights, 1e-5)
