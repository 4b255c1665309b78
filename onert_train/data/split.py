"""Chooses the samples to hold out.

A sample's side follows from a hash of its content, so added data moves none that was trained on to the held-out side.
The price is that the held-out share is only near the one that was asked for.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onert_train.data.neighbours import clusters, digests
from onert_train.data.view import SampleView
from onert_train.ir import Array
from onert_train.ir.errors import OptionError

# Chance may hold out this much more of a class than was asked for. A cluster too large for that, such as the class's
# only recording, gives up the end of each stretch instead, so that training covers all of it.
_EXCESS = 0.15
_STRETCH = 1000  # Samples, on average.
_TRIES = 16


def choose_held_out(
    x: Sequence[SampleView],
    numbers: Array | None,
    fraction: float,
    seed: int,
    groups: Array | None = None,
    in_order: bool = False,
) -> Array:
    """Mark about `fraction` of each class. Groups, or else copies and near neighbours, stay on one side."""
    size = len(x[0])
    if not 0 < fraction < 1 or max(1, round(size * fraction)) >= size:
        raise OptionError(
            f"cannot hold out {fraction:g} of {size} sample(s) and train on the rest. "
            "Choose a smaller fraction, above 0, or give more samples."
        )
    if numbers is None or len(np.unique(numbers)) == size:
        numbers = np.zeros(size, np.int32)
    by_class = np.argsort(numbers, kind="stable")
    classes = np.split(by_class, np.flatnonzero(np.diff(numbers[by_class])) + 1)
    hashes = digests(x) if groups is None else groups
    originals = _first_occurrences(hashes)
    units = originals if groups is not None or in_order else clusters(x, classes, originals)
    split = _Split(units, numbers, fraction)
    keys = _uniform(hashes, seed)
    for rows in classes:
        if in_order:
            split.take_last(rows)
        elif groups is None:
            split.take_at_random(split.cut_large_clusters(rows, originals, keys), keys)
        else:
            split.take_at_random(rows, keys)
    for rows in classes:
        split.take_one(rows, keys)
    if not split.is_held.any():
        what = "group" if groups is not None else "sample and its copies"
        raise OptionError(
            f"nothing can be held out, since each class is just one {what}. "
            "Give more, or validation data of its own."
        )
    return split.is_held


class _Split:
    """Holds out whole units, each named by its first sample, while every class keeps enough to train on."""

    def __init__(self, units: Array, numbers: Array, fraction: float) -> None:
        self._units, self._numbers, self._fraction = units, numbers, fraction
        self._by_unit = np.argsort(units, kind="stable")
        self._starts = np.searchsorted(units[self._by_unit], np.arange(len(units) + 1))
        self._counts = np.bincount(numbers)
        self._held = np.zeros_like(self._counts)
        self.is_held = np.zeros(len(units), bool)

    def take_at_random(self, rows: Array, keys: Array) -> None:
        units = rows[(self._units[rows] == rows) & (keys[rows] < self._fraction)]
        for unit in units[np.argsort(keys[units])].tolist():
            self._take(self._members(unit), most=0)

    def take_last(self, rows: Array) -> None:
        wanted = max(1, round(len(rows) * self._fraction)) - np.count_nonzero(self.is_held[rows])
        for unit in np.unique(self._units[rows])[::-1].tolist():
            if wanted <= 0:
                break
            if self._take(members := self._members(unit)):
                wanted -= np.count_nonzero(self._numbers[members] == self._numbers[rows[0]])

    def take_one(self, rows: Array, keys: Array) -> None:
        """Hold out one unit of a class that chance has passed over."""
        if not self.is_held[rows].any():
            units = np.unique(self._units[rows])
            any(self._take(self._members(unit)) for unit in units[np.argsort(keys[units])[:_TRIES]])

    def cut_large_clusters(self, rows: Array, originals: Array, keys: Array) -> Array:
        """Hold out the ends of a class's large clusters, and return its other rows."""
        distinct = rows[originals[rows] == rows]
        units, sizes = np.unique(self._units[distinct], return_counts=True)
        large = units[sizes > max(1, (self._fraction + _EXCESS) * len(distinct))]
        for unit in large:
            own, members = distinct[self._units[distinct] == unit], self._members(unit)
            for stretch in np.split(own, 1 + np.flatnonzero(keys[own[:-1]] > 1 - 1 / _STRETCH)):
                end = stretch[-max(1, round(len(stretch) * self._fraction)) :]
                self._take(members[np.isin(originals[members], end)])
        return rows[~np.isin(self._units[rows], large)]

    def _members(self, unit: int) -> Array:
        return self._by_unit[self._starts[unit] : self._starts[unit + 1]]

    def _take(self, rows: Array, most: float = 0.5) -> bool:
        """Hold out these rows, unless that takes more of a class than both `most` and chance may."""
        classes, held = (
            self._numbers[rows],
            self._held + np.bincount(self._numbers[rows], minlength=len(self._held)),
        )
        room = np.ceil(self._counts[classes] * max(most, self._fraction + _EXCESS))
        if self.is_held[rows[0]] or (held[classes] > np.minimum(room, self._counts[classes] - 1)).any():
            return False
        self._held, self.is_held[rows] = held, True
        return True


def _first_occurrences(values: Array) -> Array:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(first[inverse])


def _uniform(hashes: Array, seed: int) -> Array:
    """Map each hash to a number from 0 to 1, by the finalizer of SplitMix64."""
    z = hashes.astype(np.uint64) + np.random.default_rng(seed).integers(1 << 63, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray((z >> np.uint64(11)) / 2.0**53)
