"""Length buckets: a batch of sequences is padded only to the next of a few lengths, each compiled once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from onert_train.ir import Array
from onert_train.ir.types import round_up

if TYPE_CHECKING:
    from onert_train.data.view import SampleView

_SHORTEST = 8


def bucket(length: int) -> int:
    """Rounds up to 8, 12, 16, 24, 32, 48 and so on, so that at most a third is padding."""
    length = max(int(length), _SHORTEST)
    return round_up(length, 1 << ((length - 1).bit_length() - 2))


def lengths_of(columns: Sequence[Any]) -> Array | None:
    """Returns each sample's length without its padding. None unless batches may be cut."""
    found = [x.lengths if x.rows is None else x.lengths[x.rows] for x in columns if _may_be_cut(x)]
    return np.max(found, axis=0) if found else None


def cut(columns: Sequence[Any], longest: int) -> list[Any]:
    """Cuts the sequences among these inputs and targets to the bucket that holds this length."""
    return [
        replace(x, sample_shape=(min(bucket(longest), x.sample_shape[0]),)) if _may_be_cut(x) else x
        for x in columns
    ]


def batch_of(x: Sequence[SampleView], rows: Array | slice) -> list[SampleView]:
    """Returns some samples, with no more padding than their bucket has."""
    chosen = np.arange(*rows.indices(len(x[0]))) if isinstance(rows, slice) else rows
    views = [each.subset(chosen) for each in x]
    lengths = lengths_of(views)
    return views if lengths is None else cut(views, lengths.max())


def _may_be_cut(column: Any) -> bool:
    if isinstance(column, np.ndarray):
        return False
    from onert_train.data.view import SampleView

    return isinstance(column, SampleView) and column.lengths is not None
