"""The error bounds of the native exponential and its relatives, and the slopes that activations save."""

import math

import numpy as np
import pytest

from onert_train.ops import elementwise, maths
from onert_train.ops.matmul import MatMul
from tests.backends.native.fenced import Case, run

pytestmark = pytest.mark.usefixtures("isa")
SIZES = np.concatenate([np.geomspace(1e-30, 3e38, 300), np.linspace(0, 8, 3000), np.linspace(8, 90, 700)])
X = np.concatenate([SIZES, -SIZES]).astype(np.float32).astype(np.float64)
erfc = np.vectorize(math.erfc)


def native(op, x):
    case = Case(0)
    y = case.given(x).apply(op)
    return run(case.tracer.finish([y.index]), case.arrays, 1)[0][0].copy()


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


GATES = {
    maths.Silu(): sigmoid,
    maths.Gelu(): lambda x: erfc(-x / 2**0.5) / 2,
    maths.Gelu(True): lambda x: sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
    maths.HardSwish(): lambda x: np.clip(x / 6 + 0.5, 0, 1),
}


def test_error_bounds():
    def worst(op, exact, x=X, allowed=1):
        return np.max((np.abs(native(op, x) - exact(x)) - 1e-35) / np.abs(exact(x) * allowed).clip(1e-300))

    assert worst(elementwise.Exp(), np.exp, X[X < 88.72]) < 2e-7
    assert worst(elementwise.Sigmoid(), sigmoid, allowed=3 + np.abs(X)) < 1e-7
    assert np.abs(native(elementwise.Sigmoid(), X) - sigmoid(X)).max() < 2e-7
    assert worst(maths.Tanh(), np.tanh) < 4e-7
    assert np.abs(native(maths.Tanh(), X)).max() == 1
    assert worst(maths.Erf(), np.vectorize(math.erf)) < 7e-7


def test_limits_are_exact():
    x = [-np.inf, -1e30, -200, 0, 200, 1e30, np.inf, np.nan]
    for op, low, middle, high in [(elementwise.Exp(), 0, 1, np.inf), (elementwise.Sigmoid(), 0, 0.5, 1)]:
        np.testing.assert_array_equal(native(op, x), [low] * 3 + [middle] + [high] * 3 + [np.nan])
    for op in GATES:
        np.testing.assert_array_equal(native(op, x[1:]), np.float32([0, 0, *x[3:]]))
        np.testing.assert_array_equal(native(maths.Slope(op), [-1e30, 1e30, np.nan]), [0, 1, np.nan])


@pytest.mark.parametrize("op", GATES, ids=str)
def test_a_gate_and_its_slope_are_accurate(op):
    gate, x, step = GATES[op], X[np.abs(np.abs(X) - 3) > 1e-4], 1e-5
    assert (np.abs(native(op, x) - x * gate(x)) <= 3e-7 * np.abs(x)).all()
    slope = gate(x) + x * (gate(x + step) - gate(x - step)) / (2 * step)
    assert np.abs(native(maths.Slope(op), x) - slope).max() < 3e-6


@pytest.mark.parametrize("op", GATES, ids=str)
def test_the_slope_comes_with_the_result_and_joins_the_next_product(op):
    case = Case(0)
    x = case.normal(13, 43)
    y = x.apply(op)
    (dx,) = op.gradient(case.normal(13, 300).apply(MatMul(), case.normal(300, 43)), y, x)
    ran = case.check(y.exp(), dx)
    assert [each.op.name for each in ran] == [op.name, "MatMul", "Exp"]
