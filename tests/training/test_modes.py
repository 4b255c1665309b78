"""Dropout, batch statistics and losses on inner tensors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onert_train as ot
from onert_train.ops.indexing import ArgMax
from onert_train.ops.normalization import BatchNorm, Dropout
from tests.support import (
    assert_close,
    assert_identical,
    classifier_data,
    classifier_trainer,
    small_classifier,
)

SGD = ot.optimizers.SGD
RANDOM = np.random.default_rng(0)


def dropout_trainer(**options):
    """With MAE against -1, the gradient of each scale is the mean of its masks."""
    b = ot.Builder()
    y = (b.input([1, 4000]) * b.weight(np.ones(4000), "scale")).apply(Dropout(0.25))
    return ot.Trainer(b.finish(y), loss="mae", optimizer=SGD(0), **options)


def masks(trainer, samples=1):
    ones = np.ones((samples, 4000), np.float32)
    return trainer.gradients(ones, -ones)["scale"] * 4000


def test_dropout_drops_its_share_in_training_only():
    trainer, ones = dropout_trainer(), np.ones((1, 4000), np.float32)
    mask = masks(trainer)
    assert set(mask.round(4)) == {0, np.float32(1.3333)} and (mask == 0).mean() == pytest.approx(
        0.25, abs=0.03
    )
    np.testing.assert_array_equal(trainer.predict(ones), ones)
    assert trainer.evaluate(ones, ones)["loss"] == 0
    assert masks(dropout_trainer(dropout=False)).all()


def test_masks_depend_on_seed_step_and_sample_alone():
    first = masks(dropout_trainer(), 6)
    assert len(set(first.round(3))) > 4
    for options in (
        {"backends": ["reference"], "batch_size": 1},
        {"backends": ["xla"]},
        {"threads": 1, "batch_size": 4},
    ):
        np.testing.assert_allclose(masks(dropout_trainer(**options), 6), first, rtol=1e-5)
    later = dropout_trainer()
    later.step(np.ones((1, 4000)), np.ones((1, 4000)))
    assert not np.allclose(masks(later, 6), first) and not np.allclose(
        masks(dropout_trainer(seed=1), 6), first
    )


START = {name: RANDOM.random(3, np.float32) + 0.5 for name in ("scale", "offset", "mean", "variance")}
KERNEL = RANDOM.standard_normal((3, 2), np.float32)
X, Y = RANDOM.standard_normal((5, 4, 2), np.float32), RANDOM.standard_normal((5, 4, 3), np.float32)


def norm_trainer(**options):
    b = ot.Builder()
    h = b.dense(b.input([1, 4, 2]), 3, kernel=b.weight(KERNEL, "kernel"), bias=False)
    y = h.apply(BatchNorm(1e-3, 0.9), *(b.weight(array, name) for name, array in START.items()))
    return ot.Trainer(b.finish(y), loss="mse", batch_size=4, **{"optimizer": SGD(0)} | options)


def normalised(w, mean=None, variance=None):
    h = X @ w["kernel"].T
    mean, variance = (h.mean((0, 1)), h.var((0, 1))) if mean is None else (mean, variance)
    return (h - mean) / jnp.sqrt(variance + 1e-3) * w["scale"] + w["offset"]


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("mode", ["stored", "update"])
def test_batch_normalisation(mode, backend):
    trainer = norm_trainer(batch_norm=mode, backends=[backend])
    weights, stored = dict(trainer.weights), (START["mean"], START["variance"])
    assert list(weights) == ["kernel", "scale", "offset"]
    used = stored if mode == "stored" else ()
    assert_close(
        trainer.gradients(X, Y), jax.grad(lambda w: ((normalised(w, *used) - Y) ** 2).mean())(weights)
    )
    trainer.step(X, Y)
    if mode == "update":
        h = X @ KERNEL.T
        stored = 0.9 * stored[0] + 0.1 * h.mean((0, 1)), 0.9 * stored[1] + 0.1 * h.var((0, 1), ddof=1)
    np.testing.assert_allclose(trainer.predict(X), normalised(weights, *stored), atol=1e-5)


def test_updated_statistics_are_checkpointed(tmp_path):
    first, second = (norm_trainer(batch_norm="update", optimizer=SGD(0.1)) for _ in range(2))
    first.fit(X, Y, progress=False)
    first.save_checkpoint(tmp_path / "run")
    second.load_checkpoint(tmp_path / "run")
    assert_identical({0: second.predict(X)}, {0: first.predict(X)})


def test_updating_statistics_that_do_not_exist_is_refused():
    with pytest.raises(ot.Error, match="finds no batch normalisation"):
        classifier_trainer(batch_norm="update")


def test_a_model_that_ends_in_arg_max_trains_on_the_tensor_that_the_error_names():
    b = ot.Builder()
    model = b.finish(b.dense(b.flatten(b.input([1, 6, 6, 2])), 3).apply(ArgMax(1)))
    with pytest.raises(ot.Error, match=r"with_outputs\(\['op:1'\]\)"):
        classifier_trainer(model)
    history = classifier_trainer(model.with_outputs(["op:1"])).fit(
        *classifier_data(200), epochs=4, progress=False
    )
    assert history["accuracy"][-1] > 0.9


def test_a_loss_on_an_inner_tensor_leaves_later_layers_alone_and_exports_the_whole_file(tmp_path):
    (x, _), model = classifier_data(8), small_classifier()
    trainer = classifier_trainer(model.with_outputs(["hidden"]), loss="mse")
    trainer.step(x, np.ones((8, 8)))
    trainer.export(tmp_path / "tuned.tflite")
    tuned = ot.load(tmp_path / "tuned.tflite")
    assert "head/kernel" not in trainer.weights and ot.Session(tuned).run([x])[0].shape == (8, 3)
    np.testing.assert_allclose(
        ot.Session(tuned.with_outputs(["hidden"])).run([x])[0], trainer.predict(x), atol=1e-6
    )
    with pytest.raises(ot.Error, match="no tensor 'hiden'"):
        model.with_outputs(["hiden"])


def test_masks_position_tables_and_running_statistics_stay_frozen():
    b, angles = ot.Builder(), np.arange(6)[:, None] / 10000 ** (np.arange(3) / 3)
    constants = {
        "positions": np.concatenate([np.sin(angles), np.cos(angles)], 1),
        "causal": np.triu(np.full((6, 6), -np.inf), 1),
        "learnt": RANDOM.standard_normal((6, 6)),
        "zeros": np.zeros((6, 6)),
    }
    x = b.dense(b.input([1, 6, 6]), 6, bias=False, name="d")
    for name, array in constants.items():
        x = x + b.weight(array, name)
    x = (x * b.weight(np.tril(np.ones((6, 6))), "keep") - b.weight(np.ones(6), "mean")) * b.weight(
        np.ones(6), "ones"
    )
    model = b.finish(b.dense(x, 2, bias=False, name="last"))
    trained = [weight.name for weight in ot.list_weights(model) if not weight.frozen_because]
    assert trained == ["d/kernel", "learnt", "zeros", "ones", "last/kernel"]
