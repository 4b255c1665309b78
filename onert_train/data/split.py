"""Chooses the samples to hold out."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onert_train.data.view import SampleView
from onert_train.ir import Array
from onert_train.ir.errors import OptionError


def choose_held_out(
    x: Sequence[SampleView],
    numbers: Array | None,
    fraction: float,
    seed: int,
    groups: Array | None = None,
    in_order: bool = False,
) -> Array:
    size = len(x[0])
    held = max(1, round(size * fraction)) if 0 < fraction < 1 else size
    if held >= size:
        raise OptionError(
            f"cannot hold out {fraction:g} of {size} sample(s) and train on the rest. "
            "Choose a smaller fraction, above 0, or give more samples."
        )
    order = np.random.default_rng(seed).permutation(size)
    is_held = np.zeros(size, bool)
    is_held[order[:held] if numbers is None else _first_of_each_class(order, numbers, held)] = True
    return is_held


def _first_of_each_class(order: Array, numbers: Array, total: int) -> Array:
    """`total` samples, with the classes in proportion. A class gives up its last only if it has to."""
    counts = np.bincount(numbers)
    shares = counts * (total / len(order))
    limits = np.maximum(counts - 1, 0)
    limits = limits if limits.sum() >= total else counts
    quotas = np.minimum(shares.astype(np.int64), limits)
    while rest := total - quotas.sum():
        neediest = np.argsort(quotas - shares, kind="stable")
        quotas[neediest[(quotas < limits)[neediest]][:rest]] += 1
    by_class = np.argsort(numbers[order], kind="stable")
    starts = counts.cumsum() - counts
    return np.concatenate(
        [order[by_class[at : at + quota]] for at, quota in zip(starts, quotas, strict=True)]
    )
