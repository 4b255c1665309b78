import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onert_train as ot
from tests.support import assert_identical, classifier_data, classifier_trainer, small_classifier

X, Y = classifier_data(30)
NOISY = classifier_data(24, seed=1)[0], np.arange(24) % 3
RUN = {"epochs": 9, "validation": NOISY, "patience": 2, "progress": False}


class At(ot.Callback):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_step(self, trainer, record):
        if record["step"] == self._step:
            self._action(trainer)


def fail(trainer):
    raise ZeroDivisionError


def without_times(history):
    return {name: values for name, values in history.items() if name != "seconds"}, history.best_epoch


@pytest.mark.parametrize(
    "data", [(X, Y), [(X[at : at + 8], Y[at : at + 8]) for at in range(0, 30, 8)]], ids=type
)
def test_a_run_that_fails_at_any_step_resumes_to_the_same_weights_and_history(data, tmp_path):
    unbroken = classifier_trainer()
    wanted = unbroken.fit(data, **RUN)
    assert wanted.best_epoch < len(wanted.epochs) < 9
    for step in range(1, 4 * len(wanted.epochs) + 1):
        saving = {"checkpoint": tmp_path / f"{step}", "resume": True}
        with pytest.raises(ZeroDivisionError):
            classifier_trainer().fit(data, callbacks=[At(step, fail)], **saving, **RUN)
        for _ in range(2):  # The second time, the run has ended already.
            resumed = classifier_trainer()
            assert without_times(resumed.fit(data, **saving, **RUN)) == without_times(wanted)
            assert_identical(resumed.weights, unbroken.weights)


class Signaller(ot.observers.Observer):
    def __init__(self, number):
        self._number, self._runs = number, 0

    def before_run(self, kind, inputs):
        self._runs += 1
        if self._runs == 3:
            os.kill(os.getpid(), self._number)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_within_a_step_lets_it_finish(number, raised, tmp_path, capsys):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(raised):
            classifier_trainer(observers=[Signaller(number)]).fit(X, Y, checkpoint=tmp_path / "run")
    finally:
        assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert "after step 3; resume" in capsys.readouterr().out
    resumed, unbroken = classifier_trainer(), classifier_trainer()
    resumed.fit(X, Y, resume=tmp_path / "run")
    unbroken.fit(X, Y)
    assert_identical(resumed.weights, unbroken.weights)


@pytest.mark.parametrize(
    ("every", "saved"), [(3, [3, 6, 8]), ("epoch", [4, 8]), ("2h", [8]), ("0.000001s", None)]
)
def test_checkpoints_are_taken_by_steps_epochs_or_time(every, saved, tmp_path, monkeypatch):
    from onert_train.training.checkpoints import manager as checkpoints

    steps = []
    monkeypatch.setattr(
        checkpoints, "write_checkpoint", lambda checkpoint, *paths: steps.append(checkpoint.steps)
    )
    classifier_trainer().fit(
        X, Y, epochs=2, checkpoint=tmp_path / "run", checkpoint_every=every, progress=False
    )
    assert sorted(set(steps)) == (saved or list(range(1, 9)))


def test_a_damaged_checkpoint_falls_back_on_the_one_before(tmp_path):
    path, unbroken = tmp_path / "run", classifier_trainer()
    unbroken.fit(X, Y, epochs=2, checkpoint=path, checkpoint_every=3, progress=False)
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)
    resumed = classifier_trainer()
    with pytest.warns(UserWarning, match=r"checksum does not match.*Going on from .*run\.previous"):
        resumed.fit(X, Y, epochs=2, resume=path, progress=False)
    assert_identical(resumed.weights, unbroken.weights)
    (tmp_path / "run.previous").write_bytes(b"")
    with pytest.raises(ot.Error, match="run is damaged"):
        classifier_trainer().fit(X, Y, checkpoint=path, resume=True)
    assert path.read_bytes() == content


def test_another_models_checkpoint_or_seed_is_refused(tmp_path):
    first = classifier_trainer(trainable="head")
    first.fit(X, Y, checkpoint=tmp_path / "run", progress=False)
    for weights_only in (False, True):
        with pytest.raises(ot.Error, match=r"another model.*'conv/kernel'"):
            other = classifier_trainer(small_classifier(seed=1), trainable="head")
            other.load_checkpoint(tmp_path / "run", weights_only=weights_only)
    with pytest.raises(ot.Error, match="with the seed 0"):
        classifier_trainer(trainable="head", seed=1).fit(X, Y, resume=tmp_path / "run")


def test_nothing_replaces_the_source_model_unasked(tmp_path):
    source, link = tmp_path / "model.tflite", tmp_path / "link.tflite"
    classifier_trainer().export(source)
    link.symlink_to(source)
    trainer, content = (
        classifier_trainer(ot.add_lora(ot.replace_head(ot.load(source), 3))),
        source.read_bytes(),
    )
    writers = [trainer.export, trainer.save_checkpoint, trainer.save_adapter]
    writers += [lambda path, name=name: trainer.fit(X, Y, **{name: path}) for name in ("checkpoint", "log")]
    for write in writers:
        with pytest.raises(ot.Error, match="a file that the model was loaded from"):
            write(link)
    assert source.read_bytes() == content
    trainer.export(source, overwrite_source=True)
    assert source.read_bytes() != content


def test_a_bad_batch_is_named_and_stops_the_run_or_is_skipped():
    x = X.copy()
    x[17, 2, 2, 1] = np.inf
    with pytest.raises(ot.NonFiniteError, match="'image' holds inf in sample 17 of the data"):
        classifier_trainer().fit(x, Y, progress=False)
    skipping, clean = classifier_trainer(non_finite="skip"), classifier_trainer()
    with pytest.warns(UserWarning, match="sample 17") as warned:
        history = skipping.fit(x, Y, epochs=2, shuffle=False, progress=False)
    wanted = clean.fit(
        *(np.delete(a, range(16, 24), 0) for a in (X, Y)), epochs=2, shuffle=False, progress=False
    )
    assert (len(warned), history["skipped"], history["loss"]) == (1, [1, 1], wanted["loss"])
    assert_identical(skipping.weights, clean.weights)
    assert np.isnan(skipping.step(x, Y))
    with pytest.raises(ot.NonFiniteError, match="every batch of epoch 3"):
        skipping.fit(x * np.inf, Y, progress=False)


@pytest.mark.parametrize("backend", ["native", "reference", "xla"])
@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda z: (z - 9).log(), "first nan comes from the forward pass of LOG"),
        (lambda z: (z * 0).sqrt(), "comes from the backward pass of SQRT"),
        (lambda z: z * 1e15, "too large to square"),
    ],
)
def test_the_first_bad_operation_is_named(last, message, backend):
    b = ot.Builder()
    model = b.finish(last(b.dense(b.flatten(b.input([1, 6, 6, 2])), 3)))
    trainer = classifier_trainer(model, loss="mse", backends=backend)
    before = trainer.weights
    with pytest.raises(ot.NonFiniteError, match=message):
        trainer.step(X[:8], np.ones((8, 3)))
    assert_identical(trainer.weights, before)


def test_skipping_rules_out_early_updates():
    b = ot.Builder()
    model = b.finish(b.dense(b.dense(b.dense(b.input([1, 256]), 256), 256), 256))
    settings = {"loss": "mse", "optimizer": ot.optimizers.SGD(), "batch_size": 1}
    with pytest.raises(ot.BudgetError) as refusal:
        ot.Trainer(model, memory_budget=1, **settings)
    settings["memory_budget"] = refusal.value.smallest_bytes
    assert "as soon as" in ot.Trainer(model, **settings).plan.choices[0]
    with pytest.raises(ot.BudgetError):
        ot.Trainer(model, non_finite="skip", **settings)


def test_threads_take_turns_on_one_trainer_and_run_side_by_side_on_several(tmp_path):
    shared, alone = classifier_trainer(), classifier_trainer()

    def use(number):
        shared.step(X[:8], Y[:8])
        shared.evaluate(X, Y), shared.predict(X[:3]), shared.gradients(X, Y)
        shared.save_checkpoint(tmp_path / "run")
        own = classifier_trainer()
        own.fit(X, Y, progress=False)
        return own.weights

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(use, range(12)))
    for _ in range(12):
        alone.step(X[:8], Y[:8])
    assert_identical(shared.weights, alone.weights)
    for weights in results:
        assert_identical(weights, results[0])


def test_a_second_fit_on_a_fitting_trainer_is_refused():
    def fit_from_another_thread(trainer):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(trainer.fit, X, Y).result()

    with pytest.raises(ot.Error, match="in `fit` already"):
        classifier_trainer().fit(X, Y, callbacks=[At(1, fit_from_another_thread)], progress=False)


def test_the_applications_handler_runs_once_the_step_is_whole(tmp_path):
    trainer, seen = classifier_trainer(observers=[Signaller(signal.SIGTERM)]), []
    usual = signal.signal(signal.SIGTERM, lambda *details: seen.append(trainer.steps))
    try:
        trainer.fit(X, Y, progress=False)
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert (seen, trainer.steps) == ([3], 4)


def test_ctrl_c_in_ones_own_loop_counts_the_step_that_was_made():
    trainer = classifier_trainer(observers=[Signaller(signal.SIGINT)])
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            for _ in range(9):
                trainer.step(X, Y)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert trainer.steps == 3


def test_resuming_says_what_has_changed(tmp_path):
    with pytest.raises(ZeroDivisionError):
        classifier_trainer().fit(X, Y, checkpoint=tmp_path / "run", callbacks=[At(2, fail)])
    changed = classifier_trainer(optimizer=ot.optimizers.Adam(0.5), batch_size=5)
    with pytest.warns(
        UserWarning, match="changed: shuffling, batch size, optimizer's settings. Epoch 1 starts again"
    ):
        changed.fit(X, Y, shuffle=False, resume=tmp_path / "run")
    assert changed.steps == 2 + 6


def test_an_iterables_position_holds_only_for_its_own_resumed_run(tmp_path):
    batches = [(X[at : at + 5], Y[at : at + 5]) for at in range(0, 30, 5)]
    trainer = classifier_trainer()
    with pytest.raises(ZeroDivisionError):
        trainer.fit(iter(batches), checkpoint=tmp_path / "run", callbacks=[At(4, fail)])
    trainer.fit(batches[:1] * 3)
    assert trainer.steps == 4 + 3
    with pytest.warns(UserWarning, match="starts with another batch"):
        classifier_trainer().fit(reversed(batches), resume=tmp_path / "run")


def test_epochs_are_the_runs_own_and_a_stopped_run_stays_stopped(tmp_path):
    class Stop(ot.Callback):
        def on_step(self, trainer, record):
            return record["step"] == 14

    for _ in range(2):
        trainer = classifier_trainer()
        trainer.fit(X, Y, epochs=2)
        history = trainer.fit(X, Y, epochs=3, checkpoint=tmp_path / "run", resume=True, callbacks=[Stop()])
        assert (history.epochs, trainer.steps) == (range(3, 5), 14)


def test_another_runs_checkpoint_is_not_replaced(tmp_path):
    first, path = classifier_trainer(), tmp_path / "run"
    for _ in range(2):
        first.fit(X, Y, checkpoint=path)
    first.save_checkpoint(tmp_path / "other")
    for resume in (False, tmp_path / "other"):
        with pytest.raises(ot.Error, match=r"remove .*run and .*run\.previous"):
            classifier_trainer().fit(X, Y, checkpoint=path, resume=resume)
    path.write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="Going on from"):
        classifier_trainer().fit(X, Y, checkpoint=path, resume=True)
    assert (tmp_path / "run.refused").read_bytes() == b"damaged"


def test_the_maker_of_the_batches_may_use_the_trainer_from_another_thread():
    trainer = classifier_trainer()

    def batches():
        with ThreadPoolExecutor(1) as pool:
            yield X, pool.submit(trainer.predict, X).result(timeout=20).argmax(1)

    assert trainer.fit(batches, validation=batches)["accuracy"] == [1]


def test_an_update_that_overflows_in_the_last_step_is_reported():
    with pytest.raises(ot.NonFiniteError, match="the run has failed"):
        classifier_trainer(
            optimizer=ot.optimizers.SGD(9e29), loss="mse", model=small_classifier(activation=None)
        ).fit(X[:8], np.full((8, 3), 1e9))


def test_the_starting_weights_compete_for_the_best_across_a_break(tmp_path, capsys):
    run = {"validation": (X, (Y + 1) % 3), "patience": 2, "baseline": True, "checkpoint": tmp_path / "run"}
    trainer, resumed = classifier_trainer(), classifier_trainer()
    trainer.fit(X, (Y + 1) % 3, epochs=9, progress=False)
    start = trainer.weights
    with pytest.raises(ZeroDivisionError):
        trainer.fit(X, Y, epochs=9, callbacks=[At(42, fail)], **run)
    assert resumed.fit(X, Y, epochs=9, resume=True, **run).best_epoch == 9
    assert (len(resumed.history), resumed.history[0]) == (2, trainer.history[0])
    assert "back to the starting weights" in capsys.readouterr().out
    assert_identical(resumed.weights, start)
