"""optax transformations as optimizers, against the same ones in a plain JAX loop."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from safetensors.numpy import load_file

import onert_train as ot
from tests.optimizers.oracle import BATCHES, WEIGHTS, run_by_optax, small_trainer
from tests.support import assert_close, assert_identical, classifier_trainer

# As a user might write one: its state starts as a plain integer, and its update takes no keywords.
BY_HAND = optax.GradientTransformation(
    lambda params: 0,
    lambda gradients, rate, params: (jax.tree.map(lambda g: -rate * g, gradients), rate + 0.05),
)

TRANSFORMATIONS = {
    "chain": optax.chain(
        optax.clip_by_global_norm(0.5),
        optax.adamw(
            optax.warmup_cosine_decay_schedule(0, 0.1, 2, 6),
            weight_decay=0.5,
            mask=lambda params: {name: name.endswith("kernel") for name in params},
        ),
    ),
    "by name, injected, bfloat16": optax.multi_transform(
        {
            "fast": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.3, 0, 6)),
            "slow": optax.sgd(0.01, 0.5, accumulator_dtype=jnp.bfloat16),
        },
        {"head/kernel": "fast", "head/bias": "slow"},
    ),
    "multi-steps, booleans": optax.MultiSteps(optax.apply_if_finite(optax.sgd(0.1), 2), 2),
    "random key": optax.noisy_sgd(0.1, key=jax.random.key(1)),
    "value": optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(0.5, 1, 0.9, accumulation_size=4)),
    "by hand": BY_HAND,
}


def train(trainer, batches):
    for batch in batches:
        trainer.step(*batch)
    return trainer


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_follows_optax_and_resumes_bit_for_bit(name, backend, tmp_path):
    trainer = train(small_trainer(TRANSFORMATIONS[name], backends=[backend]), BATCHES[:3])
    trainer.save_checkpoint(tmp_path / "middle")
    train(trainer, BATCHES[3:]).save_checkpoint(tmp_path / "unbroken")
    assert_close(trainer.weights, run_by_optax(TRANSFORMATIONS[name])[-1])
    trainer.load_checkpoint(tmp_path / "middle")
    train(trainer, BATCHES[3:]).save_checkpoint(tmp_path / "resumed")
    assert_identical(load_file(tmp_path / "resumed"), load_file(tmp_path / "unbroken"))


@pytest.mark.parametrize(
    "options",
    [
        {"backends": ["reference"], "executor": "dataflow"},
        {"backends": ["native", "xla"], "executor": "parallel"},
    ],
)
def test_a_run_continues_on_other_backends_and_executors(options, tmp_path):
    chain = TRANSFORMATIONS["random key"]
    train(small_trainer(chain), BATCHES[:3]).save_checkpoint(tmp_path / "middle")
    trainer = small_trainer(chain, **options)
    trainer.load_checkpoint(tmp_path / "middle")
    assert_close(train(trainer, BATCHES[3:]).weights, run_by_optax(chain)[-1])


def test_native_keeps_its_lanes():
    ours, theirs = (
        classifier_trainer(optimizer=optimizer, batch_size=256, threads=2).plan.lanes
        for optimizer in (ot.optimizers.SGD(), optax.sgd(0.1))
    )
    assert ours == theirs == 2


@pytest.mark.parametrize(
    ("other", "message"),
    [
        # These two hold the same tensors.
        (optax.adamw(0.1), r"saved with 'optax\(ScaleByAdam, Empty\)'"),
        (optax.adam(0.1, mu_dtype=jnp.bfloat16), r"its .*mu\['head/bias'\]. is float32"),
        (ot.optimizers.Adam(), "the trainer uses 'Adam'"),
    ],
)
def test_another_chains_checkpoint_is_refused(other, message, tmp_path):
    small_trainer(optax.adam(0.1)).save_checkpoint(tmp_path / "adam")
    with pytest.raises(ot.Error, match=message):
        small_trainer(other).load_checkpoint(tmp_path / "adam")


def test_state_that_copies_the_weights_starts_from_the_loaded_ones(tmp_path):
    other = train(small_trainer(ot.optimizers.SGD(0.1)), BATCHES)
    other.save_checkpoint(tmp_path / "other")
    trainer = small_trainer(optax.contrib.mechanize(optax.sgd(1e-6)))
    trainer.load_checkpoint(tmp_path / "other", weights_only=True)
    assert_close(train(trainer, BATCHES[:2]).weights, other.weights)


def test_a_non_finite_batch_never_reaches_the_transformation():
    trainer, (x, y) = small_trainer(optax.adam(0.1)), BATCHES[0]
    with pytest.raises(ot.NonFiniteError):
        trainer.step(x * float("nan"), y)
    assert_identical(trainer.weights, WEIGHTS)


@pytest.mark.parametrize(
    ("transformation", "message"),
    [
        (optax.lbfgs(), "leave out the line search"),
        (optax.masked(optax.sgd(0.1), {"absent": True}), "by weight name, such as 'head/kernel'"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "an update of shape"),
        (optax.chain(optax.clip(1), optax.contrib.schedule_free_adamw(0.1)), "schedule-free"),
        (optax.adam, "not an optimizer"),
    ],
)
def test_what_cannot_work_is_explained(transformation, message):
    with pytest.raises(ot.Error, match=message):
        small_trainer(transformation)


def test_setting_the_learning_rate_is_not_silently_ignored():
    with pytest.raises(ot.Error, match="give it a schedule"):
        small_trainer(optax.sgd(0.1)).optimizer.learning_rate = 0.01


def test_our_own_optimizers_import_no_jax(tmp_path):
    script = """
import sys, onert_train as ot
b = ot.Builder()
optimizer = ot.optimizers.Lion(ot.optimizers.cosine_decay(0.1, 9), clip_norm=1, accumulate=2)
trainer = ot.Trainer(b.finish(b.dense(b.input([1, 1]), 1)), loss="mse", optimizer=optimizer, batch_size=1)
trainer.fit([[1.0]] * 3, [[2.0]] * 3, progress=False)
trainer.save_checkpoint(sys.argv[1])
assert not {"jax", "optax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "run"], check=True)
