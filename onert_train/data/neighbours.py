"""Finds copies and near neighbours among samples, such as a photo saved twice or a video's frames."""

from __future__ import annotations

from collections.abc import Sequence
from zlib import crc32

import numpy as np

from onert_train.data.rows import stretches, take
from onert_train.data.view import SampleView
from onert_train.ir import FLOAT32, Array

_SKETCH = 16  # Dimensions. Distances in them are within about a fifth of the true ones.
_THUMBNAIL = 16  # Cells along an image's side.
# In fewer dimensions, unrelated samples lie close together too.
_LEAST_DIMENSIONS = 8
# As shares of the usual distance within a class: for any two samples, and for one that follows another.
_NEAR, _NEAR_IN_ORDER = 0.1, 0.5
_MOST_PAIRS, _LEAST_WINDOW, _BLOCK = 1 << 25, 16, 256
_PAIRS_FOR_USUAL = 1024


def digests(x: Sequence[SampleView]) -> Array:
    """Hash each sample's stored values, so that neither its position nor its scaling matters."""
    hashes = np.zeros(len(x[0]), np.uint32)
    for view in x:
        for part in stretches(view.shape):
            pairs = zip(_stored(view, part), hashes[part].tolist(), strict=True)
            hashes[part] = [crc32(row, start) for row, start in pairs]
    return hashes


def clusters(x: Sequence[SampleView], classes: Sequence[Array], originals: Array) -> Array:
    """Return the first sample of each sample's cluster.

    `classes` are the rows of each class, and `originals` holds each sample's first exact copy.
    """
    first = originals.copy()
    # Token numbers have no distances.
    measured = [view for view in x if view.dtype.kind == "f" or view.stored.dtype.itemsize == 1]
    if sum(np.prod(view.sample_shape) for view in measured) >= _LEAST_DIMENSIONS:
        for rows in classes:
            if len(distinct := rows[originals[rows] == rows]) > 2:
                sketches = np.concatenate([_sketches(view.subset(distinct)) for view in measured], axis=1)
                first[distinct] = distinct[_components(len(distinct), _links(sketches))]
    return first[originals]


def _stored(view: SampleView, part: slice) -> Array:
    rows = take(view.stored, part if view.rows is None else view.rows[part], view.stored.dtype)
    return rows.reshape(len(rows), -1)


def _sketches(view: SampleView) -> Array:
    """Project each sample, or an image's thumbnail, on a few fixed random directions."""
    sketches, layout, signs = np.empty((len(view), _SKETCH), FLOAT32), view.layout, None
    for part in stretches(view.shape):
        values = _stored(view, part)
        if layout and min(layout[:2]) >= 2 * _THUMBNAIL:
            values = layout.pictures(values)
            for axis in (1, 2):
                edges = np.arange(_THUMBNAIL) * values.shape[axis] // _THUMBNAIL
                values = np.add.reduceat(values, edges, axis, FLOAT32)
        values = values.reshape(len(values), -1).astype(FLOAT32, copy=False)
        values = np.pad(values, [(0, 0), (0, -values.shape[1] % _SKETCH)])
        if signs is None:
            signs = np.random.default_rng(0).choice(np.array([-1, 1], FLOAT32), values.shape[1])
        with np.errstate(all="ignore"):
            sketches[part] = (values * signs).reshape(len(values), -1, _SKETCH).sum(1)
    return np.nan_to_num(sketches, posinf=0, neginf=0, copy=False)


@np.errstate(all="ignore")
def _links(points: Array) -> Array:
    """Return pairs of near points, as [2, pairs]: enough of them to connect what is near."""
    count = len(points)
    points -= points.mean(0)
    a, b = np.random.default_rng(0).integers(count, size=(2, _PAIRS_FOR_USUAL))
    usual = np.median(_squares(points[a] - points[b])[a != b])
    usual = np.exp2(np.round(np.log2(usual)))  # So that a few more samples change no link.
    is_next = _squares(np.diff(points, axis=0)) < _NEAR_IN_ORDER**2 * usual
    # Unless most samples follow closely, the data is no recording, and those that do are chance.
    follows = np.flatnonzero(is_next & (is_next.mean() > 0.5))
    links = [np.stack([follows, follows + 1])]
    # Near points are near along one axis too, so a large set is compared within a sliding window.
    order, window = np.argsort(points[:, points.var(0).argmax()]), max(_MOST_PAIRS // count, _LEAST_WINDOW)
    for start in range(0, count, _BLOCK):
        these, others = order[start : start + _BLOCK], order[start : start + _BLOCK + window]
        ours, theirs = points[these], points[others]
        is_near = _squares(ours)[:, None] + _squares(theirs) - 2 * ours @ theirs.T < _NEAR**2 * usual
        is_near = np.triu(is_near, 1)
        # Each point's next neighbour in either direction keeps the links as few as the points.
        rows, columns = np.flatnonzero(is_near.any(1)), np.flatnonzero(is_near.any(0))
        links.append(np.stack([these[rows], others[is_near[rows].argmax(1)]]))
        links.append(np.stack([these[is_near[:, columns].argmax(0)], others[columns]]))
    return np.concatenate(links, axis=1)


def _squares(vectors: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", vectors, vectors))


def _components(count: int, links: Array) -> Array:
    """Return the lowest point that each point is connected to."""
    roots = np.arange(count)
    while (apart := (ends := roots[links])[0] != ends[1]).any():
        links, ends = links[:, apart], ends[:, apart]
        np.minimum.at(roots, ends.max(0), ends.min(0))
        while (roots != (higher := roots[roots])).any():
            roots = higher
    return roots
