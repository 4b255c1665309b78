"""The example package, found through the entry points that its own pyproject.toml declares."""

import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest

import onert_train as ot
from onert_train import extend
from tests.formats.tflite_files import Sketch, filled, normal, options, schema
from tests.support import assert_close

PACKAGE = Path(__file__).parents[2] / "recipes" / "extension"
X, Y, W = normal(4, 5) * 3, normal(4, 3), normal(3, 5)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    groups = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]["entry-points"]
    info = tmp_path / "example-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: example\nVersion: 1.0\n")
    sections = [
        "\n".join([f"[{group}]", *map(" = ".join, entries.items())]) for group, entries in groups.items()
    ]
    (info / "entry_points.txt").write_text("\n".join(sections))
    monkeypatch.syspath_prepend(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)


def model_with(code, path, custom_options=None):
    s = Sketch()
    x = s.operator("FULLY_CONNECTED", [s.input(1, 5), s.constant(W, name="w"), -1], options("FullyConnected"))
    s.operator("CUSTOM", [x], shape=(1, 3))
    filled(s.model.operatorCodes[-1], customCode=code, builtinCode=schema.BuiltinOperator.CUSTOM)
    s.graph.operators[-1].customOptions = custom_options
    return ot.load(s.save(path / "custom.tflite"))


@pytest.mark.parametrize("backends", [["blas", "native", "reference"], ["xla"]])
def test_the_operator_trains_on_the_backend(installed, tmp_path, backends):
    model = model_with("Mish", tmp_path)
    trainer = ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(), backends=backends)
    wanted = jax.grad(lambda w: ((jax.nn.mish(X @ w.T) - Y) ** 2).mean())(W)
    assert_close(trainer.gradients(X, Y), {"w": wanted})
    assert trainer.plan.backends_by_layer[0][0] == backends[0]
    assert ot.gradcheck(model, backends=backends).ok


def test_an_operator_without_a_gradient_runs_and_says_why_it_cannot_train(tmp_path):
    class Shifted(extend.Op):
        def infer(self, x):
            return x

    extend.add_kernel(Shifted, lambda xp, op, x: np.roll(x, 1, -1), numpy_only=True)
    extend.add_custom_operator("Shifted", lambda options, x: x.apply(Shifted()) + options[0])
    model = model_with("Shifted", tmp_path, [7])
    (got,) = ot.Session(model, backends=["xla", "reference"]).run([X])
    np.testing.assert_allclose(got, np.roll(X @ W.T, 1, -1) + 7, rtol=1e-5)
    with pytest.raises(ot.Error, match="Shifted has no gradient"):
        ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD())


def test_our_own_kernels_cannot_be_replaced():
    with pytest.raises(ot.Error, match="add a backend"):
        extend.add_kernel(extend.Elementwise, print)
