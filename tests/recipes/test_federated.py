"""The recipe, with Flower's real processes."""

import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from recipes.federated.shares import skewed_shares


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    @contextmanager
    def start(words):
        command = [
            sys.executable,
            "-m",
            "recipes.federated",
            "--export",
            tmp_path / "out.tflite",
            *words.split(),
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
            try:
                yield process
            finally:
                process.terminate()

    yield start
    deadline = time.monotonic() + 5
    while children(tmp_path):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def children(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [path] if f"FLWR_HOME={folder}".encode() in path.read_bytes() else []
    return found


def output(start, words):
    with start(words) as process:
        out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return out, {name: float(x) for name, x in re.findall(r"^(.*): ([\d.]+)%$", out, re.M)}


@pytest.mark.thorough
def test_two_nodes_improve_the_demos_model(start, tmp_path):
    out, scores = output(start, "--nodes 2 --rounds 1 --epochs 3 --alpha 1 --alone")
    assert "round 1: 2 of 2 nodes replied" in out
    assert scores.keys() == {"before", "global", "node 0 alone", "node 1 alone"}
    assert scores["global"] > scores["before"] + 10
    assert not list(tmp_path.glob("federated-*"))


def test_an_interrupted_run_leaves_its_logs_and_no_child(start, tmp_path):
    with start("--nodes 1") as process:
        while not list(tmp_path.glob("federated-*/superlink.log")) and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.2)
        process.send_signal(signal.SIGTERM)
        assert "The logs are in" in process.communicate(timeout=30)[1]


@pytest.mark.thorough
def test_the_run_outlives_a_node(start):
    out, scores = output(start, "--nodes 3 --rounds 2 --epochs 3 --kill 2")
    assert "round 1: 3 of 3" in out and "killed node 2" in out and "round 2: 2 of 3" in out
    assert scores["global"] > scores["before"]


def test_the_shares_are_skewed_and_hold_each_sample_once():
    labels = np.arange(1000) % 10
    shares = skewed_shares(labels, nodes=4, alpha=0.3, seed=0)
    assert sorted(np.concatenate(shares)) == list(range(1000))
    assert np.mean(np.max([np.bincount(labels[rows], minlength=10) for rows in shares], axis=0)) > 50
