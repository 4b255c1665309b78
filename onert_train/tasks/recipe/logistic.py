"""Multinomial logistic regression, with its penalty chosen by cross-validation."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from onert_train.ir import FLOAT32, Array
from onert_train.ir.types import ceil_div
from onert_train.tasks.recipe.pieces import Pieces, Stored, stored

# On features of unit length, from strong to weak, so that each fit starts from the one before.
_PENALTIES = np.logspace(-1, -6, 11).tolist()
_FOLDS, _ENOUGH_TO_TEST = 5, 500
_ITERATIONS, _MEMORY, _TOLERANCE = 100, 8, 1e-6


class Fit(NamedTuple):
    kernel: Array  # [classes, features]
    bias: Array
    correct: Array  # For each sample that cross-validation tested: whether it was classed rightly.


def fit_logistic(
    features: Pieces, labels: Array, class_weights: Array, kernel: Array, bias: Array | None
) -> Fit:
    """Fits a layer, with an L2 penalty on its distance from `kernel` and `bias`. None means that it has no bias."""
    centre, length = features.moments(is_centred=bias is not None)
    length, width, start = length or 1, kernel.shape[1] + 1, 0 if bias is None else bias
    # The bias is one more feature, large enough to be nearly free of the penalty. The starting logits follow.
    table = Pieces(
        np.hstack([(x - centre) / length, np.full((len(x), 1), bias is not None), x @ kernel.T + start])
        for _, x in features
    )
    weights = class_weights[labels].astype(FLOAT32)

    def fitted(is_used: Array, penalty: float, first: Array) -> Array:
        shares = weights * is_used / weights[is_used].sum()

        def objective(w: Array) -> tuple[float, Array]:
            value, slope = penalty / 2 * float(np.vdot(w, w)), penalty * w
            for rows, piece in table:
                losses, errors = _cross_entropy(piece[:, :width] @ w + piece[:, width:], labels[rows])
                value += float(losses @ shares[rows])
                slope += piece[:, :width].T @ (errors * shares[rows, None])
            return value, slope

        return _minimize(objective, first)

    def tested(fold: Array, w: Array) -> Iterator[tuple[float, Array]]:
        """Yields the weighted loss of some of a fold's samples at a time, and which are classed rightly."""
        for rows, piece in table:
            own, truth = piece[fold[rows]], labels[rows][fold[rows]]
            logits = own[:, :width] @ w + own[:, width:]
            losses = _cross_entropy(logits, truth)[0]
            yield float(losses @ weights[rows][fold[rows]]), logits.argmax(1) == truth

    folds = _folds(labels)
    zeros = stored(np.zeros((width, len(kernel)), FLOAT32))
    solutions = [zeros] * len(folds)
    best = np.inf, _PENALTIES[len(_PENALTIES) // 2], zeros, np.zeros(0, bool)
    for penalty in _PENALTIES if folds else ():
        solutions = [stored(fitted(~fold, penalty, w())) for fold, w in zip(folds, solutions, strict=True)]
        results = [each for fold, w in zip(folds, solutions, strict=True) for each in tested(fold, w())]
        if (loss := sum(part for part, _ in results)) < best[0]:
            best = loss, penalty, solutions[0], np.concatenate([is_right for _, is_right in results])
        elif not loss < 1.02 * best[0]:
            break
    w = fitted(np.ones(len(labels), bool), best[1], best[2]())
    change = w[:-1].T / length
    return Fit(kernel + change, start + w[-1] - change @ centre, best[3])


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
    pairs: deque[tuple[Stored, Stored, float]] = deque(maxlen=_MEMORY)
    value, slope = objective(w)
    for _ in range(_ITERATIONS):
        direction, shares = -slope, []
        for s, y, curvature in reversed(pairs):
            shares.append(float(np.vdot(s(), direction)) / curvature)
            direction = direction - shares[-1] * y()
        if pairs:
            direction = direction * (pairs[-1][2] / float(np.vdot(pairs[-1][1](), pairs[-1][1]())))
        for (s, y, curvature), share in zip(pairs, reversed(shares), strict=True):
            direction = direction + (share - float(np.vdot(y(), direction)) / curvature) * s()
        for halvings in range(20):
            step = direction * 0.5**halvings
            new_value, new_slope = objective(w + step)
            if new_value <= value + 1e-4 * float(np.vdot(slope, step)):
                break
        else:
            return w
        if (curvature := float(np.vdot(step, new_slope - slope))) > 1e-20:
            pairs.append((stored(step), stored(new_slope - slope), curvature))
        w, slope, value, gain = w + step, new_slope, new_value, value - new_value
        if gain < _TOLERANCE * value and len(pairs) > 2:
            break
    return w
