"""Gradient rules, against JAX's gradient of the oracle and against finite differences."""

import numpy as np
import pytest

from onert_train.backends.reference import evaluate
from tests.ops.harness import assert_close, oracle_gradients, rule_gradients, upstream_gradient, widened
from tests.ops.table import each_sample, has_gradient

STEP = 1e-6
DIRECTIONS = 3


@each_sample(has_gradient)
def test_gradient_rule_matches_jax(row, sample):
    for arrays in (sample.arrays(), widened(sample.arrays())):
        gradients = rule_gradients(sample.op, arrays, upstream_gradient(sample))
        for actual, expected in zip(gradients, oracle_gradients(row, sample), strict=True):
            if actual.dtype.kind == "f":
                assert_close(actual, expected)


@each_sample(lambda sample: sample.smooth and has_gradient(sample))
def test_gradient_rule_matches_finite_differences(row, sample):
    arrays, dy = widened(sample.arrays()), upstream_gradient(sample)
    rng = np.random.default_rng(2)

    def moved(at, offset):
        return evaluate(sample.op, [*arrays[:at], np.asarray(arrays[at] + offset), *arrays[at + 1 :]])[0]

    for at, gradient in enumerate(rule_gradients(sample.op, arrays, dy)):
        # A random direction involves every element, at the price of two runs.
        for _ in range(DIRECTIONS if gradient.dtype.kind == "f" else 0):
            direction = rng.normal(size=gradient.shape)
            slopes = (moved(at, STEP * direction) - moved(at, -STEP * direction)) / (2 * STEP)
            assert np.vdot(gradient, direction) == pytest.approx(np.vdot(slopes, dy), rel=1e-6, abs=1e-6)
