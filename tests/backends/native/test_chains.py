"""Runs of elementwise arithmetic, with broadcasts and sums, against the reference backend in float64."""

import numpy as np
import pytest

from onert_train.backends.native import program
from onert_train.ops import elementwise, step
from tests.backends.native.fenced import Case

pytestmark = pytest.mark.usefixtures("isa")


@pytest.fixture(autouse=True)
def share_small_commands(monkeypatch):
    monkeypatch.setattr(program, "SHARED_WORK", 64)


def operand(case, shape):
    """Some axes of the shape, away from zero."""
    own = shape if case.pick(True, False) else [case.pick(1, size) for size in shape]
    x = case.given(case.random.uniform(0.5, 2, own))
    return x.broadcast_to(shape) if case.pick(True, False, False) else x


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(x, marks=pytest.mark.thorough) for x in range(30, 400))]
)
def test_random_chains(seed):
    case = Case(seed)
    rows, columns = case.pick((1, 7), (5, 1), (300, 3), (2100, 8), (37, 24), (70, 67), (17, 256), (35, 1100))
    shape = (case.pick(1, 2, 3), rows, columns)
    y = operand(case, shape).broadcast_to(shape)
    for _ in range(case.integer(1, 7)):
        x = operand(case, shape)
        y = case.pick(
            lambda y, x: y + x,
            lambda y, x: y - x,
            lambda y, x: x - y,
            lambda y, x: x * y,
            lambda y, x: y / x,
            lambda y, x: x / y.clip(0.5, 3),
            lambda y, x: -y,
            lambda y, x: y.apply(elementwise.ClipGradient(1, 1.5), x),
        )(y, x)
    total = y.sum(case.pick([1], [0, 1], [0], [2]))
    if case.pick(True, False):
        total = case.normal(*total.shape).apply(step.Accumulate(), total, case.given(1))
    case.check(*case.pick([y], [total], [y, total]))


def test_the_gradient_of_squeeze_excite_takes_two_passes():
    case, shape = Case(0), (2, 9, 9, 24)
    dy, x, slope = (case.normal(*shape) for _ in range(3))
    gate, pooled = case.normal(2, 1, 1, 24), case.normal(2, 1, 1, 24)
    dx = (dy * gate + pooled.broadcast_to(shape)) * slope
    ran = case.check((dy * x).sum([1, 2]), dx, dx.sum([0, 1, 2]))
    assert sorted(each.op.name for each in ran if each.op.name != "BroadcastTo") == [
        "Mul",
        "Mul",
        "Sum",
        "Sum",
    ]
    assert all(len(each.op.inputs[0].shape) == 3 for each in ran if each.op.name == "Sum")


def test_a_chain_does_not_move_a_read_past_an_overwrite():
    case = Case(0)
    w = case.normal(40, 9)
    y = w * case.given(2)
    updated = w.apply(step.Assign(), case.normal(40, 9))
    case.check(-y, updated)


def test_what_lies_beyond_a_ragged_end_stays_out_of_the_sums():
    case = Case(0)
    case.check((case.normal(21, 3) / case.given(np.full((21, 3), 2.0))).sum([0]))
