"""Time limits, on a clock that moves one second with each training step."""

import os
import signal

import numpy as np
import pytest

import onert_train as ot
from onert_train.tasks.job import clock
from onert_train.tasks.recipe import rates
from onert_train.training import trainer
from onert_train.training.engine import Engine
from onert_train.training.fit import loop
from tests.tasks.test_finetune import X, Y, network

JOB = {"threads": 1, "progress": False, "epochs": 6}


@pytest.fixture
def steps(monkeypatch):
    done, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda self, batch: done.append(None) or step(self, batch))
    for module in (clock, rates, trainer, loop):
        monkeypatch.setattr(module, "monotonic", lambda: len(done))
    return done


def make_trainer():
    return ot.Trainer(
        network(3, "softmax"), loss="sparse_categorical_crossentropy", optimizer=ot.optimizers.Adam(0.02)
    )


@pytest.mark.parametrize("limit", [3, 8, 11])
def test_a_run_in_slices_ends_as_an_unbroken_one(steps, tmp_path, limit):
    run = {"epochs": 3, "validation": (X[:40], Y[:40]), "patience": 5, "progress": False}
    expected = (whole := make_trainer()).fit(X, Y, **run)
    for _ in range(-(-24 // limit)):
        before, sliced = len(steps), make_trainer()
        files = {"checkpoint": tmp_path / "run.ckpt", "log": tmp_path / "log"}
        history = sliced.fit(X, Y, **run, **files, resume=True, time_limit=limit)
        assert len(steps) - before == limit or not history.is_out_of_time
    assert not history.is_out_of_time and history["val_loss"] == expected["val_loss"]
    assert len((tmp_path / "log").read_text().splitlines()) == 3
    np.testing.assert_array_equal(sliced.predict(X), whole.predict(X))


def test_a_cut_epoch_is_judged_like_any_other(steps):
    run = {"epochs": 9, "patience": 5, "time_limit": "11s", "progress": False}
    assert make_trainer().fit(X, Y, validation=(X, Y), **run).best_epoch == 2
    history = (misled := make_trainer()).fit(X, Y, validation=(X, (Y + 1) % 3), **run)
    assert history.best_epoch == 1
    assert misled.evaluate(X, (Y + 1) % 3)["loss"] == pytest.approx(history["val_loss"][0])


@pytest.mark.parametrize("limit", [20, 200])
def test_a_job_ends_in_time_with_its_files(steps, tmp_path, limit):
    files = {"export": tmp_path / "tuned.tflite", "report": tmp_path / "run.html", "force": True}
    result = ot.finetune(network(3, "softmax"), (X, Y), **JOB | {"epochs": 99}, **files, time_limit=limit)
    assert 0.9 * limit <= len(steps) <= limit
    assert result.trainer.engine.state.steps >= 0.7 * limit
    assert result.written == [files["export"]] and "Stopped" in files["report"].read_text()
    assert ("1e-05" in (said := files["report"].read_text()) and "no time for trials" in said) == (
        limit == 20
    )
    assert result.comparison.after["loss"] < result.comparison.before["loss"]


def test_a_resumed_job_keeps_its_rate_and_runs_no_trials(steps, tmp_path):
    job = JOB | {"checkpoint": tmp_path / "run.ckpt", "resume": True, "force": True}
    first = ot.finetune(network(3, "softmax"), (X, Y), **job, time_limit=20)
    done, before = first.trainer.engine.state.steps, len(steps)
    second = ot.finetune(network(3, "softmax"), (X, Y), **job)
    assert len(steps) - before == second.trainer.engine.state.steps - done > 0
    assert second.trainer.engine.choices == first.trainer.engine.choices


def test_sigterm_leaves_a_checkpoint_that_nobody_asked_for(monkeypatch, tmp_path):
    job, step = JOB | {"learning_rate": 0.02}, Engine.step
    ot.finetune(network(3, "softmax"), (X, Y), **job, export=tmp_path / "whole.tflite")

    def terminated(self, batch):
        if self.state.steps == 10:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, batch)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Engine, "step", terminated)
        ot.finetune(network(3, "softmax"), (X, Y), **job, export=tmp_path / "cut.tflite")
    ot.finetune(
        network(3, "softmax"), (X, Y), **job, export=tmp_path / "cut.tflite", resume=tmp_path / "cut.ckpt"
    )
    assert (tmp_path / "cut.tflite").read_bytes() == (tmp_path / "whole.tflite").read_bytes()


@pytest.mark.parametrize("limit", ["10", "soon", 0, -1, True, float("nan")])
def test_a_limit_needs_its_unit(limit):
    with pytest.raises(ot.Error, match="10min"):
        ot.finetune(network(3, "softmax"), (X, Y), time_limit=limit)
