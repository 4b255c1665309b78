import jax
import numpy as np
import optax
import pytest

import onert_train as ot
from onert_train.optimizers import SGD, cosine_decay, exponential_decay, linear_decay
from tests.optimizers.oracle import BATCHES, WEIGHTS, small_trainer
from tests.support import assert_identical

RISE_AND_FALL = [optax.linear_schedule(0, 0.3, 4), optax.linear_schedule(0.3, 0.1, 6)]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (cosine_decay(0.3, 10), optax.cosine_decay_schedule(0.3, 10)),
        (cosine_decay(0.3, 10, 4, 0.1), optax.warmup_cosine_decay_schedule(0, 0.3, 4, 10, 0.1)),
        (linear_decay(0.3, 10), optax.linear_schedule(0.3, 0, 10)),
        (linear_decay(0.3, 10, 4, 0.1), optax.join_schedules(RISE_AND_FALL, [4])),
        (exponential_decay(0.3, 4, 0.5), optax.exponential_decay(0.3, 4, 0.5)),
        (exponential_decay(0.3, 4, 0.5, True), optax.exponential_decay(0.3, 4, 0.5, staircase=True)),
    ],
)
def test_follows_optax(ours, theirs):
    np.testing.assert_allclose(list(map(ours, range(14))), jax.jit(theirs)(np.arange(14)), atol=1e-7)


@pytest.mark.parametrize(
    "make",
    [
        lambda: cosine_decay(-1, 10),
        lambda: cosine_decay(1, 0),
        lambda: linear_decay(1, 10, warmup=11),
        lambda: linear_decay(1, 10, warmup=0.1),
        lambda: exponential_decay(1, 10, 0),
        lambda: exponential_decay(1, 10, 2),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ot.Error):
        make()


def test_a_schedule_counts_updates_and_not_batches():
    asked = []
    trainer = small_trainer(SGD(lambda done: asked.append(done) or 0.1, accumulate=2))
    for batch in BATCHES:
        trainer.step(*batch)
    assert asked == [0, 1, 2]


@pytest.mark.parametrize("rate", [-0.1, float("nan"), None, np.ones(2)])
def test_a_bad_rate_from_a_schedule_changes_nothing(rate):
    trainer = small_trainer(SGD(lambda done: rate))
    with pytest.raises(ot.Error, match="schedule's learning rate after 0 updates"):
        trainer.step(*BATCHES[0])
    assert_identical(trainer.weights, WEIGHTS)
