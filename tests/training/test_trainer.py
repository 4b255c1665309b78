import subprocess
import sys

import numpy as np
import pytest

import onert_train as ot
from tests.support import assert_identical, classifier_data, classifier_trainer, small_classifier

X, Y = classifier_data(8)


def test_fit_learns_and_reports(capsys):
    trainer = classifier_trainer()
    history = trainer.fit(*classifier_data(203), epochs=5, validation=classifier_data(100, seed=1))
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy", "seconds"]
    assert history["val_accuracy"][-1] > 0.9 and history["loss"][-1] < history["loss"][0] / 2
    assert capsys.readouterr().out.splitlines()[-1].startswith("epoch 5/5  loss ")


def test_fit_trains_on_the_short_last_batch():
    x, y = classifier_data(11)
    fitted, stepped = classifier_trainer(), classifier_trainer()
    history = fitted.fit(x, y, shuffle=False, progress=False)
    first, last = stepped.step(x[:8], y[:8]), stepped.step(x[8:], y[8:])
    assert_identical(fitted.weights, stepped.weights)
    assert history["loss"] == [pytest.approx((8 * first + 3 * last) / 11)]


def test_the_seed_fixes_every_bit():
    def run(seed):
        trainer = classifier_trainer(seed=seed)
        trainer.fit(*classifier_data(40), epochs=2, progress=False)
        return trainer.weights

    assert_identical(run(1), run(1))
    assert not np.array_equal(run(1)["head/kernel"], run(2)["head/kernel"])


def test_looking_changes_nothing(tmp_path):
    watched, plain = classifier_trainer(), classifier_trainer()
    for _ in range(3):
        watched.step(X, Y)
        (
            watched.evaluate(X, Y),
            watched.predict(X),
            watched.gradients(X, Y),
            watched.export(tmp_path / "m.tflite"),
        )
        plain.step(X, Y)
    assert_identical(watched.weights, plain.weights)
    np.testing.assert_allclose(
        ot.Session(ot.load(tmp_path / "m.tflite")).run([X])[0], plain.predict(X), rtol=1e-5
    )


def test_training_leaves_the_model_as_it_was():
    model = small_classifier()
    (before,) = ot.Session(model).run([X])
    classifier_trainer(model).step(X, Y)
    np.testing.assert_array_equal(ot.Session(model).run([X])[0], before)


def misaligned(x):
    raw = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    raw[...] = x
    return raw


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.astype(np.float64),
        lambda x: x.tolist(),
        lambda x: [x],
        misaligned,
    ],
)
def test_any_form_of_array_gives_the_same_step(form):
    assert classifier_trainer().step(form(X), form(Y)) == classifier_trainer().step(X, Y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:, :5], Y, r"'image' must have the shape \[samples, 6, 6, 2\], but has \[8, 5, 6, 2\]"),
        (X.transpose(0, 3, 1, 2), Y, "channels last"),
        (X[0], Y[:1], r"x\[None\]"),
        (X.astype(np.uint8), Y, "must be float32, but is uint8"),
        (X, Y[:5], "has 8.*has 5"),
        (X, Y + 1, "from 0 to 2, but holds 3"),
        (X, Y - 1, "from 0 to 2, but holds -1"),
        (X, Y / 2, "whole numbers, but holds 0.5"),
        (X, np.full(8, np.nan), "holds nan"),
        (X, np.eye(3)[Y], "use categorical_crossentropy"),
        (X, Y.astype(str), "convert it to numbers"),
        (X[:0], Y[:0], "no samples"),
        ([X, X], Y, "shape"),
        (None, Y, "shape"),
    ],
)
def test_wrong_data_is_refused_before_anything_changes(x, y, message):
    trainer = classifier_trainer()
    before = trainer.weights
    for train in (trainer.step, trainer.fit):
        with pytest.raises(ot.Error, match=message):
            train(x, y)
    assert_identical(trainer.weights, before)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_nan_never_reaches_the_weights(backend):
    trainer, unharmed = classifier_trainer(backends=[backend]), classifier_trainer(backends=[backend])
    bad = X.copy()
    bad[5, 0, 0, 0] = np.nan
    with pytest.raises(ot.NonFiniteError, match="'image' holds nan in sample 5"):
        trainer.step(bad, Y)
    trainer.step(X, Y), unharmed.step(X, Y)
    assert_identical(trainer.weights, unharmed.weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"threads": 1.5}, "threads must be a whole number"),
        ({"backends": ["cuda"]}, "no backend 'cuda'"),
        ({"optimizer": "adam"}, "not an optimizer"),
        ({"loss": ["mse", "mse"]}, "1 output"),
        ({"model": "model.tflite"}, r"ot\.load"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ot.Error, match=message):
        classifier_trainer(**options)


def test_training_imports_no_framework():
    script = (
        "import sys; from tests.support import *; classifier_trainer().fit(*classifier_data(9));"
        "sys.exit(' '.join({'jax', 'optax', 'torch', 'onnx', 'PIL', 'tempfile'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


class RisingOnly:
    """Indexed as an HDF5 data set is."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, indices):
        assert isinstance(indices, slice) or (np.diff(indices) > 0).all()
        return self.array[indices]


class ByLabel(RisingOnly):
    """Indexed as a shuffled pandas Series is."""

    iloc = None

    def __getitem__(self, indices):
        return self.array[::-1][indices]

    def __array__(self, dtype=None, copy=None):
        return self.array


def test_other_libraries_arrays_keep_samples_and_labels_together():
    (x, y), plain, foreign = classifier_data(30), classifier_trainer(), classifier_trainer()
    plain.fit(x, y, progress=False)
    foreign.fit(RisingOnly(x), ByLabel(y), progress=False)
    assert_identical(foreign.weights, plain.weights)


def test_axis_0_is_not_taken_for_samples_without_proof():
    b = ot.Builder()
    trainer = classifier_trainer(
        b.finish(b.dense(b.input([8]), 4)), loss="mse", optimizer=ot.optimizers.SGD(0)
    )
    x, y = np.random.default_rng(0).random((5, 8)), np.zeros((5, 4))
    assert trainer.fit(x, y, progress=False)["loss"] == [pytest.approx(trainer.evaluate(x, y)["loss"])]
    with pytest.raises(ot.Error, match=r"\[samples, 8\]"):
        trainer.predict(x[0, :2])


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_a_summed_loss_does_not_depend_on_the_batch_size(batch_size):
    trainer = classifier_trainer(
        loss=ot.losses.SparseCategoricalCrossentropy(reduction="sum"), batch_size=batch_size
    )
    assert trainer.evaluate(X, Y)["loss"] == pytest.approx(8 * classifier_trainer().evaluate(X, Y)["loss"])


def test_nan_outputs_are_not_right_answers():
    assert np.isnan(classifier_trainer().evaluate(X * np.nan, Y * 0)["accuracy"])


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_gradient_that_would_overflow_the_optimizers_state_is_refused(backend):
    trainer = classifier_trainer(small_classifier(activation=None), loss="mae", backends=[backend])
    with pytest.raises(ot.NonFiniteError):
        trainer.step(X * 1e22, np.zeros((8, 3)))
