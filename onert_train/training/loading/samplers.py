"""Decides which samples share a batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onert_train.ir import Array

_SORTED_BATCHES = 50  # Are drawn at a time and sorted by length, so that batches differ between epochs.


class Epoch(NamedTuple):
    """All that the order and the augmentation depend on, so that a resumed run sees what an unbroken one would."""

    seed: int
    number: int
    shuffles: bool
    start: int = 0  # The samples that it has been through already.


class Sampler(NamedTuple):
    """Takes each sample once. Samples of like length share a batch, and so do a few of one class."""

    size: int
    batch_size: int
    lengths: Array | None = None
    classes: Array | None = None
    per_class: int = 1

    def batches(self, epoch: Epoch | None) -> Iterator[Array | range]:
        """Yields the indices of each batch that is left of an epoch, or without one of a pass for evaluation."""
        size, start = self.batch_size, epoch.start if epoch else 0
        is_plain = self.lengths is None and self.classes is None
        order: Array | range = range(self.size)
        if epoch.shuffles if epoch else not is_plain:
            random = np.random.default_rng([epoch.seed, epoch.number] if epoch else 0)
            order = random.permutation(self.size)
            order = order if is_plain else self._arranged(order, random)
        return (order[at : at + size] for at in range(start, self.size, size))

    def _arranged(self, order: Array, random: np.random.Generator) -> Array:
        units = self._units(order)
        places = random.permutation(units.max() + 1)
        keys = [places[units]]
        if self.lengths is not None:
            longest = np.zeros(len(places), np.int64)
            np.maximum.at(longest, units, self.lengths)
            keys += [longest[units], keys[0] * self.per_class // (_SORTED_BATCHES * self.batch_size)]
        order = np.lexsort(keys)
        whole = self.size - self.size % self.batch_size
        shuffled = random.permutation(order[:whole].reshape(-1, self.batch_size))
        return np.concatenate([shuffled.ravel(), order[whole:]])

    def _units(self, order: Array) -> Array:
        """Numbers the sets of samples that stay together. What is left over of a class joins its last set."""
        if self.classes is None:
            return np.arange(self.size)
        order = order[np.argsort(self.classes[order], kind="stable")]
        _, starts, sizes = np.unique(self.classes[order], return_index=True, return_counts=True)
        starts, last = np.repeat(starts, sizes), np.repeat(np.maximum(sizes // self.per_class, 1) - 1, sizes)
        firsts = starts + np.minimum((np.arange(self.size) - starts) // self.per_class, last)
        units = np.empty(self.size, np.int64)
        units[order] = np.unique(firsts, return_inverse=True)[1]
        return units
