"""A lazy view of stored samples, in the type, scale and shape that a model takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from onert_train.data.augmentation import augment
from onert_train.data.layout import Layout
from onert_train.data.rows import Rows, stretches, take
from onert_train.ir import Array, DType, Shape


@dataclass(frozen=True, eq=False)
class SampleView:
    """Converts only the samples asked for, so that bytes on disk never become floats all at once."""

    stored: Rows = field(repr=False)
    origin: str
    dtype: DType
    sample_shape: Shape
    scale: float = 1.0
    offset: float = 0.0
    # Applied after the scale and offset. Both broadcast against a sample.
    mean: Array | None = field(default=None, repr=False)
    std: Array | None = field(default=None, repr=False)
    rows: Array | None = field(default=None, repr=False)  # The stored samples in view; None for all.
    augment: tuple[str, ...] = ()  # Takes effect only in the views that `for_epoch` returns.
    key: tuple[int, int] | None = None  # The seed and the epoch.

    def __len__(self) -> int:
        return len(self.stored if self.rows is None else self.rows)

    @property
    def shape(self) -> Shape:
        return (len(self), *self.sample_shape)

    @property
    def layout(self) -> Layout | None:
        """None unless the samples could be images."""
        return Layout.of(self.sample_shape) or Layout.of(self.stored.shape[1:])

    @property
    def is_repeatable(self) -> bool:
        """Whether a sample has the same values in every epoch."""
        return not self.augment

    def for_epoch(self, seed: int, epoch: int) -> SampleView:
        return replace(self, key=(seed, epoch))

    @np.errstate(over="ignore", invalid="ignore")  # The trainer names the sample that is not finite.
    def __getitem__(self, index: Array | slice) -> Array:
        rows = index if self.rows is None else self.rows[index]
        if self.augment and self.key and (layout := self.layout):
            batch, everyone = take(self.stored, rows, self.stored.dtype), range(len(self.stored))
            numbers = everyone[rows] if isinstance(rows, slice) else [everyone[row] for row in rows]
            augment(layout.pictures(batch), self.augment, self.key, numbers)
            batch = batch.astype(self.dtype, copy=False)
        else:
            batch = take(self.stored, rows, self.dtype)
        batch = batch.reshape(len(batch), *self.sample_shape)
        if self.scale != 1:
            batch *= self.scale
        if self.offset:
            batch += np.array(self.offset, self.dtype)
        if self.mean is not None:
            batch -= self.mean
        if self.std is not None:
            batch /= self.std
        return batch

    def subset(self, rows: Array) -> SampleView:
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def chunks(self) -> Iterator[Array]:
        """All the samples in order, a few at a time."""
        return (self[each] for each in stretches(self.shape))
