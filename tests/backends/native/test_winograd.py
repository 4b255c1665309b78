"""Winograd's method under every kind of plan, against the reference backend in float64."""

import numpy as np
import pytest

from onert_train.backends.native import program, winograd
from onert_train.backends.native.library import Isa
from onert_train.ops.convolution import Conv2D, Conv2DFilterGradient
from onert_train.ops.window import Window
from tests.backends.native.fenced import Case, run
from tests.backends.native.test_kernels import three_passes


@pytest.fixture
def any_plan(monkeypatch, isa):
    """Has every pass take a plan at random, whatever it costs."""
    plans = winograd._plans

    def one_plan(problem, isa, threads):
        every = list(plans(problem, isa, threads))
        return [every[np.random.default_rng([*problem.first, *problem.second]).integers(len(every))]]

    monkeypatch.setattr(winograd, "_plans", one_plan)
    monkeypatch.setattr(winograd, "plan", winograd.plan.__wrapped__)
    monkeypatch.setattr(winograd, "DIRECT_EFFICIENCY", (1e-9, 1e-9))
    monkeypatch.setattr(winograd, "LONG_ROW", 50)
    monkeypatch.setattr(program, "SHARED_WORK", 64)


@pytest.mark.usefixtures("any_plan")
@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(8, 100))]
)
def test_three_passes(seed):
    case = Case(seed)
    size = case.pick(3, 3, 5)
    padding = tuple((case.integer(0, size - 1), case.integer(0, size - 1)) for _ in "yx")
    image = [max(size - sum(sides), 1) + case.integer(0, 16) for sides in padding]
    inputs, outputs = case.pick(8, 13, 16, 24, 35, 72), case.pick(1, 8, 13, 16, 24, 35, 72)
    x, w = case.normal(case.integer(1, 2), *image, inputs), case.normal(outputs, size, size, inputs)
    case.check(*three_passes(case, Conv2D(Window((size, size))._replace(padding=padding), 1), x, w))


def results(case, *outputs):
    return run(case.tracer.finish(y.index for y in outputs), case.arrays, threads=1)[0]


@pytest.mark.usefixtures("any_plan")
@pytest.mark.parametrize(("size", "scale"), [(3, 1e-6), (5, 1e6)])
def test_what_no_term_reaches_is_exactly_zero(size, scale):
    case, op = Case(size), Conv2D(Window((size, size)).same((14, 14)), 1)

    def passes(x, w, dy):
        y = x.apply(op, w)
        return y, *op.gradient(dy, y, x, w)

    def sparse():
        pixels = case.random.random((2, 14, 14, 1)) < 0.1
        return (
            scale
            * case.random.normal(size=(2, 14, 14, 24))
            * pixels
            * (case.random.random((2, 14, 14, 24)) < 0.4)
        )

    arrays = sparse(), case.random.normal(size=(24, size, size, 24)), sparse()
    found = results(case, *passes(*map(case.given, arrays)))
    # The same sums over ones count the terms, exactly enough.
    counts = results(case, *passes(*(case.given(each != 0) for each in arrays)))
    for result, terms in zip(found, counts, strict=True):
        assert (terms < 0.5).any()
        assert not result[terms < 0.5].any()
        assert (result[terms > 0.5] != 0).mean() > 0.999


@pytest.mark.usefixtures("any_plan")
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e25])
def test_a_gradient_that_blew_up_is_not_taken_for_noise(bad):
    case = Case(0)
    dy = case.random.normal(size=(1, 8, 8, 16))
    dy[0, 3, 3, 5] = bad
    op = Conv2DFilterGradient(Window((3, 3)).same((8, 8)))
    (dw,) = results(case, case.normal(1, 8, 8, 16).apply(op, case.given(dy)))
    assert not (np.abs(dw[5]) < 1e20).any()
    assert np.isfinite(np.delete(dw, 5, 0)).all()


@pytest.mark.usefixtures("any_plan")
def test_results_whose_squares_underflow_are_not_taken_for_noise():
    case, op = Case(0), Conv2D(Window((3, 3)).same((8, 8)), 1)
    x, w = case.random.normal(size=(1, 8, 8, 16)), case.normal(16, 3, 3, 16)
    usual, tiny = results(case, *(case.given(x * scale).apply(op, w) for scale in (1, 2.0**-70)))
    np.testing.assert_allclose(tiny * 2.0**70, usual, atol=1e-4)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_plans_follow_the_shapes(lanes):
    def plan(side, channels, small=False):
        image, op = (1, side, side, channels), Conv2D(Window((3, 3)).same((side, side)), 1)
        isa = Isa(0, lanes, 4, has_small_stack=small)
        return winograd.plan(op, (image, (channels, 3, 3, channels)), image, isa, 1, 10000)

    assert plan(32, 16)
    assert plan(14, 256)
    assert plan(2, 256) is None
    assert plan(64, 3) is None
    assert plan(56, 64, small=True) is None
