"""`precision="bf16"` rounds a GEMM's factors where the CPU can multiply them, and says so where it cannot."""

import jax.numpy as jnp
import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.native import NativeBackend, library
from onert_train.ops.convolution import Conv2D
from onert_train.ops.matmul import MatMul
from onert_train.ops.window import Window
from tests.backends.native import fenced

pytestmark = pytest.mark.usefixtures("isa")


@pytest.fixture
def case(isa, monkeypatch):
    """One whose kernels get the arrays as drawn, and whose reference gets the factors rounded."""
    if (backend := NativeBackend().in_bfloat16()) is None:
        pytest.skip("the CPU has no bfloat16 instructions")
    case, drawn, run = fenced.Case(0), {}, fenced.run

    def factor(*shape):
        x = case.normal(*shape)
        drawn[x.index] = case.arrays[x.index]
        case.arrays[x.index] = drawn[x.index].astype(jnp.bfloat16).astype(np.float32)
        return x

    monkeypatch.setattr(fenced, "NativeBackend", lambda: backend)
    monkeypatch.setattr(fenced, "run", lambda graph, arrays, threads: run(graph, arrays | drawn, threads))
    case.factor = factor
    return case


@pytest.mark.parametrize(("rows", "depth", "columns"), [(101, 131, 67), (49, 48, 48), (50, 257, 80)])
def test_matmuls(case, rows, depth, columns):
    a, b = case.factor(rows, depth), case.factor(depth, columns)
    finished = (a.apply(MatMul(), b) + case.normal(columns)).clip(0, 6)
    case.check(finished, a.apply(MatMul(transpose_b=True), case.factor(columns, depth)))


def test_a_convolution_and_its_gradients(case):
    op, x, w = Conv2D(Window((2, 2))), case.factor(1, 8, 9, 48), case.factor(64, 2, 2, 48)
    y = x.apply(op, w)
    case.check(y, *op.gradient(case.factor(*y.shape), y, x, w))


def test_a_session_rounds_or_says_that_it_does_not():
    b = ot.Builder(0)
    model, x = b.finish(b.dense(b.input([64, 64]), 64)), np.random.default_rng(0).random((64, 64), np.float32)
    (exact,) = ot.Session(model).run([x])
    if library.chosen_isa().has_bfloats:
        assert 1e-4 < abs(ot.Session(model, precision="bf16").run([x])[0] - exact).max() < 0.03
    else:
        with pytest.warns(UserWarning, match="computes in float32"):
            np.testing.assert_array_equal(ot.Session(model, precision="bf16").run([x])[0], exact)
