"""Multinomial logistic regression, with its penalty chosen by cross-validation."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onert_train.ir import FLOAT32, Array
from onert_train.ir.types import ceil_div

# On features of unit length, from strong to weak, so that each fit starts from the one before.
_PENALTIES = np.logspace(-1, -6, 11).tolist()
_FOLDS, _ENOUGH_TO_TEST = 5, 500
_ITERATIONS, _MEMORY, _TOLERANCE = 100, 8, 1e-6


class Fit(NamedTuple):
    kernel: Array  # [classes, features]
    bias: Array
    correct: Array  # For each sample that cross-validation tested: whether it was classed rightly.


def fit_logistic(
    features: Array, labels: Array, class_weights: Array, kernel: Array, bias: Array | None
) -> Fit:
    """Fits a layer, with an L2 penalty on its distance from `kernel` and `bias`. None means that it has no bias."""
    start = features @ kernel.T + (0 if bias is None else bias)
    centre = features.mean(0) * (bias is not None)
    x = features - centre
    length = np.sqrt(np.einsum("ij,ij->", x, x) / len(x)) or 1
    # The bias is one more feature, large enough to be nearly free of the penalty.
    x = np.concatenate([x / length, np.full((len(x), 1), bias is not None, FLOAT32)], axis=1)
    weights = class_weights[labels].astype(FLOAT32)

    def fitted(rows: Array, penalty: float, first: Array) -> Array:
        own, offsets, truth, shares = x[rows], start[rows], labels[rows], weights[rows] / weights[rows].sum()

        def objective(w: Array) -> tuple[float, Array]:
            losses, errors = _cross_entropy(own @ w + offsets, truth)
            slope = own.T @ (errors * shares[:, None]) + penalty * w
            return float(losses @ shares + penalty / 2 * np.vdot(w, w)), slope

        return _minimize(objective, first)

    folds = _folds(labels)
    zeros = np.zeros((x.shape[1], len(kernel)), FLOAT32)
    solutions, best = (
        [zeros] * len(folds),
        (np.inf, _PENALTIES[len(_PENALTIES) // 2], zeros, np.zeros(0, bool)),
    )
    for penalty in _PENALTIES if folds else ():
        solutions = [fitted(~fold, penalty, w) for fold, w in zip(folds, solutions, strict=True)]
        logits = np.concatenate([x[fold] @ w + start[fold] for fold, w in zip(folds, solutions, strict=True)])
        tested = np.concatenate([np.flatnonzero(fold) for fold in folds])
        loss = float(_cross_entropy(logits, labels[tested])[0] @ weights[tested])
        if loss < best[0]:
            best = loss, penalty, solutions[0], logits.argmax(1) == labels[tested]
        elif not loss < 1.02 * best[0]:
            break
    w = fitted(np.ones(len(x), bool), best[1], best[2])
    change = w[:-1].T / length
    return Fit(kernel + change, (0 if bias is None else bias) + w[-1] - change @ centre, best[3])


def _folds(labels: Array) -> list[Array]:
    """Marks stretches of each class, since neighbours in a file are often alike. A lone sample is in none."""
    numbers = np.full(len(labels), -1)
    for label in np.flatnonzero(np.bincount(labels) > 1):
        rows = np.flatnonzero(labels == label)
        numbers[rows] = np.arange(len(rows)) * _FOLDS // len(rows)
    wanted = ceil_div(_ENOUGH_TO_TEST * _FOLDS, len(labels))
    return [numbers == each for each in np.unique(numbers[numbers >= 0])[:wanted]]


def _cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Returns each row's loss, and its gradient."""
    rows, logits = np.arange(len(labels)), logits - logits.max(1, keepdims=True)
    errors = np.exp(logits)
    sums = errors.sum(1)
    errors /= sums[:, None]
    errors[rows, labels] -= 1
    return np.log(sums) - logits[rows, labels], errors


def _minimize(objective: Callable[[Array], tuple[float, Array]], w: Array) -> Array:
    """Runs L-BFGS with a backtracking line search: Nocedal and Wright, Numerical Optimization, section 7.2."""
    pairs: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
    value, slope = objective(w)
    for _ in range(_ITERATIONS):
        direction, shares = -slope, []
        for s, y, curvature in reversed(pairs):
            shares.append(float(np.vdot(s, direction)) / curvature)
            direction = direction - shares[-1] * y
        if pairs:
            direction = direction * (pairs[-1][2] / float(np.vdot(pairs[-1][1], pairs[-1][1])))
        for (s, y, curvature), share in zip(pairs, reversed(shares), strict=True):
            direction = direction + (share - float(np.vdot(y, direction)) / curvature) * s
        for halvings in range(20):
            step = direction * 0.5**halvings
            new_value, new_slope = objective(w + step)
            if new_value <= value + 1e-4 * float(np.vdot(slope, step)):
                break
        else:
            return w
        if (curvature := float(np.vdot(step, new_slope - slope))) > 1e-20:
            pairs.append((step, new_slope - slope, curvature))
        w, slope, value, gain = w + step, new_slope, new_value, value - new_value
        if gain < _TOLERANCE * value and len(pairs) > 2:
            break
    return w
