"""Chooses the samples to hold out.

A sample's side follows from a hash of its content, so added data moves none that was trained on to the held-out side.
The price is that the held-out share is only near the one that was asked for.
"""

from __future__ import annotations

from collections.abc import Sequence
from zlib import crc32

import numpy as np

from onert_train.data.rows import stretches, take
from onert_train.data.view import SampleView
from onert_train.ir import FLOAT32, Array
from onert_train.ir.errors import OptionError

# Chance may hold out this much more of a class than was asked for. A cluster too large for that, such as the class's
# only recording, gives up the end of each stretch instead, so that training covers all of it.
_EXCESS = 0.15
_STRETCH = 1000  # Samples, on average.
_TRIES = 16
_SKETCH = 16  # Dimensions. Distances in them are within about a fifth of the true ones.
_THUMBNAIL = 16  # Cells along an image's side.
# In fewer dimensions, unrelated samples lie close together too.
_LEAST_DIMENSIONS = 8
# As shares of the usual distance within a class: for any two samples, and for one that follows another.
_NEAR, _NEAR_IN_ORDER = 0.1, 0.5
_MOST_PAIRS, _LEAST_WINDOW, _BLOCK = 1 << 25, 16, 256
_PAIRS_FOR_USUAL = 1024
_LINK_PARTS = 8  # Joining the points of some links takes several copies of them.


def choose_held_out(
    x: Sequence[SampleView],
    numbers: Array | None,
    fraction: float,
    seed: int,
    groups: Array | None = None,
    in_order: bool = False,
) -> Array:
    """Marks about `fraction` of each class. Groups, or else copies and near neighbours, stay on one side."""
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
        """Holds out one unit of a class that chance has passed over."""
        if not self.is_held[rows].any():
            units = np.unique(self._units[rows])
            any(self._take(self._members(unit)) for unit in units[np.argsort(keys[units])[:_TRIES]])

    def cut_large_clusters(self, rows: Array, originals: Array, keys: Array) -> Array:
        """Holds out the ends of a class's large clusters, and return its other rows."""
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
        """Holds out these rows, unless that takes more of a class than both `most` and chance may."""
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
    """Maps each hash to a number from 0 to 1, by the finalizer of SplitMix64."""
    z = hashes.astype(np.uint64) + np.random.default_rng(seed).integers(1 << 63, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray((z >> np.uint64(11)) / 2.0**53)


def digests(x: Sequence[SampleView]) -> Array:
    """Hashes each sample's stored values, so that neither its position nor its scaling matters."""
    hashes = np.zeros(len(x[0]), np.uint32)
    for view in x:
        for part in stretches((len(view), *view.stored.shape[1:])):
            pairs = zip(_stored(view, part), hashes[part].tolist(), strict=True)
            hashes[part] = [crc32(row, start) for row, start in pairs]
    return hashes


def clusters(x: Sequence[SampleView], classes: Sequence[Array], originals: Array) -> Array:
    """Returns the first sample of each sample's cluster.

    `classes` are the rows of each class, and `originals` holds each sample's first exact copy.
    """
    first = originals.copy()
    # Token numbers have no distances.
    measured = [view for view in x if view.dtype.kind == "f" or view.stored.dtype.itemsize == 1]
    if sum(np.prod(view.sample_shape) for view in measured) >= _LEAST_DIMENSIONS:
        for rows in classes:
            if len(distinct := rows[originals[rows] == rows]) > 2:
                links = _links(_sketches([view.subset(distinct) for view in measured]))
                first[distinct] = distinct[components(len(distinct), links)]
    return first[originals]


def _stored(view: SampleView, part: slice) -> Array:
    rows = take(view.stored, part if view.rows is None else view.rows[part], view.stored.dtype)
    return rows.reshape(len(rows), -1)


def _sketches(views: Sequence[SampleView]) -> Array:
    sketches = np.empty((len(views[0]), len(views), _SKETCH), FLOAT32)
    for at, view in enumerate(views):
        _sketch(view, sketches[:, at])
    return sketches.reshape(len(sketches), -1)


def _sketch(view: SampleView, sketches: Array) -> None:
    """Projects each sample, or an image's thumbnail, on a few fixed random directions."""
    layout, signs = view.layout, None
    for part in stretches(view.shape):
        values = _stored(view, part)
        if layout and min(layout[:2]) >= 2 * _THUMBNAIL:
            values = layout.images(values)
            for axis in (1, 2):
                edges = np.arange(_THUMBNAIL) * values.shape[axis] // _THUMBNAIL
                values = np.add.reduceat(values, edges, axis, FLOAT32)
        values = values.reshape(len(values), -1).astype(FLOAT32, copy=False)
        values = np.pad(values, [(0, 0), (0, -values.shape[1] % _SKETCH)])
        if signs is None:
            signs = np.random.default_rng(0).choice(np.array([-1, 1], FLOAT32), values.shape[1])
        with np.errstate(all="ignore"):
            sketches[part] = (values * signs).reshape(len(values), -1, _SKETCH).sum(1)
        np.nan_to_num(sketches[part], posinf=0, neginf=0, copy=False)


@np.errstate(all="ignore")
def _links(points: Array) -> Array:
    """Returns pairs of near points, as [2, pairs]: enough of them to connect what is near."""
    count = len(points)
    points -= points.mean(0)
    a, b = np.random.default_rng(0).integers(count, size=(2, _PAIRS_FOR_USUAL))
    usual = np.median(_squares(points[a] - points[b])[a != b])
    usual = np.exp2(np.round(np.log2(usual)))  # So that a few more samples change no link.
    steps = (points[1:][part] - points[:-1][part] for part in stretches(points.shape))
    is_next = np.concatenate([_squares(each) < _NEAR_IN_ORDER**2 * usual for each in steps])
    # Unless most samples follow closely, the data is no recording, and those that do are chance.
    follows = np.flatnonzero(is_next & (is_next.mean() > 0.5)).astype(np.int32)
    links = [np.stack([follows, follows + 1])]
    # Near points are near along one axis too, so a large set is compared within a sliding window.
    widest = np.einsum("ij,ij->j", points, points).argmax()
    order, window = np.argsort(points[:, widest]).astype(np.int32), max(_MOST_PAIRS // count, _LEAST_WINDOW)
    for start in range(0, count, _BLOCK):
        these, others = order[start : start + _BLOCK], order[start : start + _BLOCK + window]
        theirs, is_near = points[others], np.empty((len(these), len(others)), bool)
        squares = _squares(theirs)
        for part in stretches(is_near.shape):
            ours = points[these[part]]
            distances = _squares(ours)[:, None] + squares - 2 * ours @ theirs.T
            is_near[part] = np.triu(distances < _NEAR**2 * usual, 1 + part.start)
        # Each point's next neighbour in either direction keeps the links as few as the points.
        rows, columns = np.flatnonzero(is_near.any(1)), np.flatnonzero(is_near.any(0))
        links.append(np.stack([these[rows], others[is_near.argmax(1)[rows]]]))
        links.append(np.stack([these[is_near[:, columns].argmax(0)], others[columns]]))
    return np.concatenate(links, axis=1)


def _squares(vectors: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", vectors, vectors))


def components(count: int, links: Array) -> Array:
    """Returns the lowest point that each point is connected to."""
    roots = np.arange(count)
    for some in np.array_split(links, _LINK_PARTS, axis=1):
        while (apart := (ends := roots[some])[0] != ends[1]).any():
            ends = ends[:, apart]
            np.minimum.at(roots, ends.max(0), ends.min(0))
            while (roots != (higher := roots[roots])).any():
                roots = higher
    return roots
