import tempfile

import numpy as np
import pytest

import onert_train as ot
from onert_train.compiler.memory import allowance
from tests.support import assert_close, assert_identical, classifier_trainer

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.random((21, 16, 16, 3), np.float32), RANDOM.integers(0, 3, 21)


def backbone(batch=1):
    """Two tensors cross from the frozen layers to the others."""
    b = ot.Builder()
    x = b.conv2d(b.conv2d(b.input([batch, 16, 16, 3]), 16, 3, activation="relu"), 16, 3, activation="relu")
    pooled, strip = x.mean([1, 2]), x.mean([1, 3])
    return b.finish(b.dense(b.dense(pooled, 16, name="new") * strip, 3, name="head", activation="softmax"))


class Counted:
    def __init__(self, is_repeatable=True):
        self.shape, self.dtype, self.is_repeatable, self.reads = X.shape, X.dtype, is_repeatable, 0

    def __getitem__(self, indices):
        self.reads += len(X[indices])
        return X[indices]


def tuned(x=X, model=None, epochs=(3,), use_cache=True, **options):
    tuner = classifier_trainer(model or backbone(), **{"trainable": "last:4"} | options)
    for count in epochs:
        history = tuner.fit(x, Y, epochs=count, validation=(X[:5], Y[:5]), cache=use_cache)
    assert history["val_loss"][-1] == pytest.approx(tuner.evaluate(X[:5], Y[:5])["loss"], rel=1e-5)
    return tuner.weights


@pytest.mark.parametrize(
    "options",
    [{}, {"model": backbone(batch=2)}, {"memory_budget": "400kB"}, {"backends": "reference"}],
    ids=["plain", "fixed batch", "budget", "reference"],
)
def test_frozen_layers_run_once_and_change_nothing(options):
    data = Counted()
    assert_close(tuned(data, **options), tuned(use_cache=False, **options))
    assert data.reads < 3 * len(X)  # Once for the three epochs, and once for the digests.


def test_data_that_may_change_is_read_every_epoch():
    data = Counted(is_repeatable=False)
    tuned(data)
    assert data.reads == 3 * len(X)


def test_a_model_that_trains_whole_keeps_nothing(capsys):
    tuned(trainable="all")
    assert "frozen" not in capsys.readouterr().out


def test_the_bits_are_the_same_in_memory_on_disk_without_room_and_after_a_break(
    monkeypatch, capsys, tmp_path
):
    in_memory = tuned()
    assert "kept in memory" in capsys.readouterr().out
    assert_identical(tuned(epochs=(1, 2)), in_memory)
    monkeypatch.setattr(allowance, "_MAX_CACHE_BYTES", 0)
    assert_identical(tuned(), in_memory)
    assert "kept on disk" in capsys.readouterr().out
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert_identical(tuned(), in_memory)
    assert "has no room" in capsys.readouterr().out


def test_arrays_that_a_callback_changes_are_read_again():
    def losses(use_cache):
        x = X.copy()

        class Darken(ot.Callback):
            def on_epoch(self, trainer, record):
                x[...] *= -3

        tuner = classifier_trainer(backbone(), trainable="last:4")
        return tuner.fit(x, Y, epochs=3, callbacks=[Darken()], cache=use_cache)["loss"]

    assert losses(True) == pytest.approx(losses(False), rel=1e-4)
