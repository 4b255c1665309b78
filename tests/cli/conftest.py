from typing import NamedTuple

import numpy as np
import pytest

import onert_train as ot
from onert_train.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def field(self, label):
        return next(line for line in self.out.splitlines() if line.startswith(label))


@pytest.fixture
def cli(capsys):
    def cli(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return cli


@pytest.fixture
def save_model(tmp_path):
    def save_model(units=3, activation="softmax", name="head"):
        net = ot.Builder()
        hidden = net.dense(net.input([1, 12]), 16, activation="relu", name="body")
        path = tmp_path / "model.tflite"
        net.finish(net.dense(hidden, units, activation=activation, name=name)).source.export({}, path)
        return path

    return save_model


@pytest.fixture
def model(save_model):
    return save_model()


@pytest.fixture
def samples():
    """8-bit pictures of three rows, labelled by the bright one."""
    random = np.random.default_rng(0)
    y = random.integers(0, 3, 200)
    x = random.integers(0, 100, (200, 3, 4), np.uint8)
    x[np.arange(200), y] += 150
    return x, y


@pytest.fixture
def data(tmp_path, samples):
    x, y = samples
    np.savez(tmp_path / "data.npz", x_train=x[:160], y_train=y[:160], x_test=x[160:], y_test=y[160:])
    return tmp_path / "data.npz"
