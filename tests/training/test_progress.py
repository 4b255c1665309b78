"""Long work shows its progress and the time left, on a terminal and in a log."""

import re
import sys

import numpy as np
import pytest

import onert_train as ot
from onert_train.ir import progress
from onert_train.training.fit.progress import time_left

X = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
Y = (X[:, 0] > 0) * 1


def run(**options):
    net = ot.Builder(seed=0)
    ot.finetune(net.finish(net.dense(net.input([1, 4]), 2)), (X, Y), epochs=3, batch_size=8, **options)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_each_stage_shows_the_time_left(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    run()
    out, err = capsys.readouterr()
    assert ("\r" in err) == is_terminal
    for title in ("trying learning rates", "scoring", "epoch 2/3", "validating"):
        assert re.search(rf"{title} +\d+%[^\r\n]* left", err), title
    lines = [line for line in out.splitlines() if line.startswith("epoch ")]
    assert [line.endswith(" left)") for line in lines] == [True, True, False]


def test_without_progress_nothing_is_shown(capsys):
    run(progress=False)
    assert capsys.readouterr() == ("", "")


def test_the_estimates_follow_the_pace(monkeypatch, capsys):
    assert time_left([50, 70], 10, may_stop=False) == "(about 10 min left)"
    assert time_left([], 10, may_stop=False) == ""
    monkeypatch.setattr(progress, "monotonic", iter([0, 40]).__next__)
    with progress.showing(True):
        progress.Meter("epoch", 100, done=40).advance(20)
    assert capsys.readouterr().err == "epoch  60%, about 80 s left\n"
