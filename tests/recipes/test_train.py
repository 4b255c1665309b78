import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import onert_train as ot

RECIPE = Path(__file__).parents[2] / "recipes" / "train.py"


def run(*words):
    return subprocess.run([sys.executable, RECIPE, *words], capture_output=True, text=True)


def scores(done, name):
    assert done.returncode == 0, done.stderr
    return [float(value) for value in re.findall(rf"^(?:Before|After):.* {name} ([\d.]+)", done.stdout, re.M)]


def test_the_demo():
    before, after = scores(run("--epochs", "1"), "accuracy")
    assert after > max(before + 15, 75)


def test_a_model_and_data_of_the_users(tmp_path):
    net = ot.Builder()
    net.finish(net.dense(net.input([1, 4]), 1)).source.export({}, tmp_path / "line.tflite")
    x = np.random.default_rng(0).normal(size=(400, 4))
    np.savez(tmp_path / "line.npz", x=x, y=x.sum(axis=1))
    done = run(
        tmp_path / "line.tflite", "--data", tmp_path / "line.npz", "--export", tmp_path / "tuned.tflite"
    )
    before, after = scores(done, "loss")
    assert after < before
    ot.load(tmp_path / "tuned.tflite")


def test_an_error_is_one_line(tmp_path):
    done = run(tmp_path / "absent.tflite", "--data", tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(r"error: .*\n", done.stderr)
