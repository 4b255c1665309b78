"""Lowers resizing and its gradient."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from onert_train.backends.native.commands import Command, Site, integers, lowers
from onert_train.ops.composites.resize import Resample, Taps, nearest


def _table(taps: Taps, transposed: bool) -> tuple[int, bytes]:
    """Returns the number of outputs, and their taps as resample.h reads them."""
    weights, count = taps.weights, taps.indices.shape[1]
    tap, outputs = weights.nonzero()
    inputs = taps.indices[tap, outputs]
    if transposed:
        inputs, outputs, count = outputs, inputs, taps.size
    entries = np.rec.fromarrays([inputs, weights[weights != 0]], formats=["i4", "f4"])
    order = np.argsort(outputs, kind="stable")
    starts = np.searchsorted(outputs[order], np.arange(count + 1))
    return count, starts.astype(np.int64).tobytes() + entries[order].tobytes()


@lowers(Resample)
def resample(op: Resample, site: Site) -> Iterator[Command]:
    shape, end = site.shapes[0], op.axis + len(op.taps)
    taps = (*op.taps, nearest(1, np.zeros(1)))[:2]
    (height, rows), (width, columns) = (_table(each, op.transposed) for each in taps)
    sizes = prod(shape[: op.axis]), height, width, prod(shape[end:])
    steps = prod(shape[op.axis :]), prod(shape[op.axis + 1 :]), prod(shape[end:])
    parameters = site.post_ops + integers(*sizes, *steps) + rows + columns
    yield Command("resample", site.with_post_ops((site.inputs[0], 0)), parameters, prod(shape) + prod(sizes))
