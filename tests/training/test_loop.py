import json

import numpy as np
import pytest

import onert_train as ot
from tests.support import (
    assert_close,
    assert_identical,
    classifier_data,
    classifier_trainer,
    small_classifier,
)

X, Y = classifier_data(40)
HELD_OUT = classifier_data(24, seed=1)


def batches():
    return ((X[at : at + 8], Y[at : at + 8]) for at in range(0, len(X), 8))


class Loader:
    """Like a PyTorch DataLoader: it gives lists of tensors that are not NumPy's, in arrays that it uses again."""

    class Tensor:
        def __init__(self, array):
            self._array, self.shape, self.dtype = array, array.shape, "tensor's own"

        def __array__(self, dtype=None, copy=None):
            return self._array

    def __iter__(self):
        x, y = np.empty_like(X[:8]), np.empty_like(Y[:8])
        for x[:], y[:] in batches():
            yield [self.Tensor(x), self.Tensor(y)]


@pytest.mark.parametrize("source", [batches, list(batches()), Loader(), (X, Y)], ids=type)
def test_any_source_of_batches_trains_as_its_arrays_do(source):
    by_arrays, by_source = classifier_trainer(), classifier_trainer()
    wanted = by_arrays.fit(X, Y, epochs=2, validation=(X, Y), shuffle=False, progress=False)
    got = by_source.fit(source, epochs=2, validation=source, shuffle=False, progress=False)
    assert_identical(by_source.weights, by_arrays.weights)
    assert got["val_loss"] == wanted["val_loss"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (batches(), "can be read once, and 2 passes"),
        ([], "gave no batches"),
        (X, "labels are missing"),
        (lambda: [(X, Y), (X, Y + 7)], "batch 1 of the data: target 'head' must be from 0 to 2"),
        (lambda: [{"x": X}], "batch 0 of the data: expected .x, y."),
    ],
)
def test_a_source_that_cannot_serve_is_refused(source, message):
    with pytest.raises(ot.Error, match=message):
        classifier_trainer().fit(source, epochs=2, progress=False)


@pytest.mark.parametrize("budget", [None, "60kB"])
def test_a_sample_with_weight_n_counts_as_n_copies(budget):
    counts = np.random.default_rng(0).integers(0, 4, 11)
    loss = ot.losses.SparseCategoricalCrossentropy(reduction="sum")
    trainer = classifier_trainer(loss=loss, memory_budget=budget)
    copies = X[:11].repeat(counts, 0), Y[:11].repeat(counts)
    assert_close(trainer.gradients(X[:11], Y[:11], counts), trainer.gradients(*copies))
    weighted = trainer.evaluate(X[:11], Y[:11], sample_weights=counts)
    assert weighted["loss"] == pytest.approx(trainer.evaluate(*copies)["loss"], rel=1e-5)
    assert weighted["accuracy"] == trainer.evaluate(X[:11], Y[:11])["accuracy"]


def test_sample_weights_are_shuffled_with_their_samples():
    by_class = np.array([0.5, 2, 0])
    by_samples = classifier_trainer()
    by_classes = classifier_trainer(loss=ot.losses.SparseCategoricalCrossentropy(class_weights=by_class))
    by_samples.fit(X, Y, sample_weights=by_class[Y], progress=False)
    by_classes.fit(X, Y, progress=False)
    assert_close(by_samples.weights, by_classes.weights)


@pytest.mark.parametrize("bad", [-np.ones(40), np.full(40, np.nan), np.ones(39), np.ones((40, 3))])
def test_bad_sample_weights_are_refused(bad):
    with pytest.raises(ot.Error, match="sample weight"):
        classifier_trainer().fit(X, Y, sample_weights=bad, progress=False)


@pytest.mark.parametrize("activation", ["softmax", None])
@pytest.mark.parametrize("options", [{}, {"memory_budget": "60kB"}, {"backends": "reference"}], ids=str)
def test_metrics_are_those_of_the_predictions(activation, options):
    trainer = classifier_trainer(small_classifier(activation=activation), **options)
    trainer.fit(X, Y, progress=False)
    x, y = X[:37], Y[:37]
    scores = trainer.evaluate(x, y, metrics=["accuracy", "recall", "top_2_accuracy", "confusion"])
    ranked = trainer.predict(x).argsort(-1)
    assert scores["recall"] == pytest.approx(np.mean([(ranked[y == c, -1] == c).mean() for c in range(3)]))
    assert scores["top_2_accuracy"] == pytest.approx((ranked[:, 0] != y).mean())
    assert scores.confusion.trace() == round(scores["accuracy"] * 37)


class Recorder(ot.Callback):
    def __init__(self, last_step=None):
        self.steps, self.epochs, self.weights, self._last_step = [], [], [], last_step

    def on_step(self, trainer, record):
        self.steps.append(record)
        return record["step"] == self._last_step

    def on_epoch(self, trainer, record):
        self.epochs.append(record)
        self.weights.append(trainer.weights)


def test_a_callback_sees_each_step_and_can_stop_the_run():
    recorder = Recorder(last_step=7)
    history = classifier_trainer().fit(X, Y, epochs=5, callbacks=[recorder], progress=False)
    assert [(each["epoch"], each["step"]) for each in recorder.steps][4:] == [(1, 5), (2, 6), (2, 7)]
    assert history["loss"][1] == pytest.approx(np.mean([each["loss"] for each in recorder.steps[5:]]))
    assert [each["loss"] for each in recorder.epochs] == history["loss"]


@pytest.mark.parametrize("budget", [None, "1MB"])
def test_early_stopping_ends_with_the_best_weights(budget):
    trainer, recorder = classifier_trainer(memory_budget=budget), Recorder()
    # Half of these labels are wrong, so the loss on them turns upward as the model grows sure.
    noisy = HELD_OUT[0], np.where(np.arange(24) % 2, HELD_OUT[1], 0)
    history = trainer.fit(X, Y, epochs=99, validation=noisy, patience=3, callbacks=[recorder], progress=False)
    best = int(np.argmin(history["val_loss"]))
    assert (history.best_epoch, len(history["loss"])) == (best + 1, best + 4)
    assert_identical(trainer.weights, recorder.weights[best])
    assert trainer.evaluate(noisy)["loss"] == history["val_loss"][best]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "needs validation data"),
        ({"monitor": "loss"}, "needs `patience`"),
        (
            {"patience": 2, "monitor": "val_f1", "validation": HELD_OUT},
            "choose from loss, accuracy, val_loss",
        ),
        ({"metrics": ["f2"], "validation": HELD_OUT}, "f2"),
        ({"callbacks": [print]}, "list of ot.Callback"),
        ({"log": "/no/such/folder/log"}, "cannot write"),
    ],
)
def test_bad_settings_cost_no_step(options, message):
    trainer = classifier_trainer()
    before = trainer.weights
    with pytest.raises(ot.Error, match=message):
        trainer.fit(X, Y, progress=False, **options)
    assert_identical(trainer.weights, before)


def test_the_log_has_a_line_for_each_epoch_of_every_run(tmp_path):
    trainer, log = classifier_trainer(), tmp_path / "run.jsonl"
    log.write_text('{"cut off')
    history = trainer.fit(X, Y, epochs=2, validation=HELD_OUT, metrics=["f1"], log=log, progress=False)
    trainer.fit(X, Y, log=log, progress=False)
    lines = [json.loads(line) for line in log.read_text().splitlines()[1:]]
    assert [(line["epoch"], line["step"]) for line in lines] == [(1, 5), (2, 10), (3, 15)]
    assert [line["val_f1"] for line in lines[:2]] == history["val_f1"]


def test_the_guard_scores_the_file_and_refuses_a_worse_model(tmp_path):
    trainer, good, bad = classifier_trainer(), tmp_path / "good.tflite", tmp_path / "bad.tflite"
    trainer.fit(X, Y, epochs=12, progress=False)
    comparison = trainer.export(good, validation=HELD_OUT)
    assert comparison.before == pytest.approx(classifier_trainer().evaluate(HELD_OUT))
    assert comparison.after == pytest.approx(trainer.evaluate(HELD_OUT))

    spoiler = classifier_trainer(ot.load(good))
    spoiler.fit(X, (Y + 1) % 3, epochs=8, progress=False)
    bad.write_bytes(b"kept")
    with pytest.raises(ot.WorseModelError, match=r"bad\.tflite was not written.*force=True") as refusal:
        spoiler.export(bad, validation=HELD_OUT)
    assert refusal.value.comparison.before == comparison.after
    assert bad.read_bytes() == b"kept"
    assert spoiler.export(bad, validation=HELD_OUT, force=True).is_worse
    assert ot.load(bad).layers
    assert sorted(tmp_path.iterdir()) == [bad, good]


def test_the_guard_scores_where_the_loss_attaches(tmp_path):
    small = classifier_trainer()
    small.export(tmp_path / "source.tflite")
    model = ot.load(tmp_path / "source.tflite").with_outputs(["op:3"])
    trainer, targets = classifier_trainer(model, loss="mse"), np.ones((40, 8), np.float32)
    trainer.fit(X, targets, epochs=2, progress=False)
    scores = trainer.export(tmp_path / "tuned.circle", validation=(X, targets))
    assert scores.before["loss"] > scores.after["loss"] == pytest.approx(trainer.evaluate(X, targets)["loss"])


def test_a_ruined_regression_output_is_not_hidden_by_an_accuracy(tmp_path):
    b = ot.Builder()
    x = b.flatten(b.input([1, 6, 6, 2]))
    model = b.finish([b.dense(x, 1, name="size"), b.dense(x, 3, name="kind")])
    trainer = classifier_trainer(model, loss=["mse", "sparse_categorical_crossentropy"], trainable="size")
    trainer.fit(X, [np.full(40, 50.0), Y], epochs=3, progress=False)
    with pytest.raises(ot.WorseModelError, match=r"loss_0 .*; accuracy_1"):
        trainer.export(tmp_path / "out.tflite", validation=(X, [np.zeros(40), Y]))


def test_the_guard_reads_an_iterable_once_and_judges_by_the_score_named(tmp_path):
    comparison = classifier_trainer().export(
        tmp_path / "a.tflite", validation=batches(), metrics=["f1"], monitor="f1", force=True
    )
    assert comparison.before == comparison.after
    assert str(comparison).startswith("f1 ")


def test_the_best_epoch_of_an_interrupted_run_does_not_haunt_later_ones():
    class Interrupt(ot.Callback):
        def on_epoch(self, trainer, record):
            raise KeyboardInterrupt

    trainer = classifier_trainer()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(X, Y, validation=HELD_OUT, patience=1, callbacks=[Interrupt()], progress=False)
    trainer.fit(X, Y, epochs=2, progress=False)
    history = trainer.fit(X, Y, validation=HELD_OUT, patience=1, progress=False)
    assert (history.epochs, history.best_epoch) == (range(4, 5), 4)
