"""A lazy view of stored samples, in the type, scale and shape that a model takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import prod

from onert_train.ir import Array, DType, Shape

_CHUNK_ELEMENTS = 1 << 18


@dataclass(frozen=True, eq=False)
class SampleView:
    """Converts only the samples asked for, so that bytes on disk never become floats all at once."""

    stored: Array = field(repr=False)
    origin: str
    dtype: DType
    sample_shape: Shape
    scale: float = 1.0
    offset: float = 0.0
    rows: Array | None = field(default=None, repr=False)  # The stored samples in view; None for all.

    def __len__(self) -> int:
        return len(self.stored if self.rows is None else self.rows)

    @property
    def shape(self) -> Shape:
        return (len(self), *self.sample_shape)

    def __getitem__(self, index: Array | slice) -> Array:
        batch = self.stored[index if self.rows is None else self.rows[index]].astype(self.dtype, order="C")
        if self.scale != 1:
            batch *= self.scale
        if self.offset:
            batch += self.offset
        return batch.reshape(len(batch), *self.sample_shape)

    def subset(self, rows: Array) -> SampleView:
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def chunks(self) -> Iterator[Array]:
        """All the samples in order, a few at a time."""
        step = max(1, _CHUNK_ELEMENTS // prod(self.sample_shape))
        return (self[start : start + step] for start in range(0, len(self), step))
