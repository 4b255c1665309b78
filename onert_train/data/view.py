"""A lazy view of stored samples, in the type, scale and shape that a model takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from onert_train.data.rows import Rows, stretches, take
from onert_train.ir import Array, DType, Shape

# Changes one stored sample in place. All fields of a sample get the same random numbers, so masks move with images.
Augmentation: TypeAlias = "Callable[[Array, np.random.Generator], None]"


class ImageLayout(NamedTuple):
    """How an image lies in an array."""

    height: int
    width: int
    channels: int
    is_channels_first: bool = False

    @staticmethod
    def of(sample: Shape) -> ImageLayout | None:
        """Recognises [height, width], with or without an axis of 1 or 3 channels at either end."""
        while len(sample) > 3 and sample[0] == 1:
            sample = sample[1:]
        if len(sample) == 2:
            return ImageLayout(sample[0], sample[1], 1)
        if len(sample) == 3 and sample[2] in (1, 3) and (sample[0], sample[2]) != (3, 1):
            return ImageLayout(sample[0], sample[1], sample[2])
        if len(sample) == 3 and sample[0] in (1, 3):
            return ImageLayout(sample[1], sample[2], sample[0], is_channels_first=True)
        return None

    @property
    def shape(self) -> Shape:
        height, width, channels, is_channels_first = self
        return (channels, height, width) if is_channels_first else (height, width, channels)

    def images(self, batch: Array) -> Array:
        """Returns a view of a contiguous batch as [samples, height, width, channels]."""
        batch = batch.reshape(len(batch), *self.shape)
        return batch.transpose(0, 2, 3, 1) if self.is_channels_first else batch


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
    augment: tuple[Augmentation, ...] = ()  # Takes effect only in the views that `for_epoch` returns.
    # Of a target that lies on an image: moves it as `images.augmentation.augment`, with those arguments, moves that.
    follows: Callable[[ImageLayout, Sequence[str], Array, np.random.Generator], None] | None = None
    key: tuple[int, int] | None = None  # The seed and the epoch.
    # Makes the samples of a stored batch, as features are made of waveforms. It follows augmentation.
    transform: Callable[[Array], Array] | None = None
    # Of each stored sequence without the padding at its end, if the model allows that to be cut off. See `buckets`.
    lengths: Array | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.stored if self.rows is None else self.rows)

    @property
    def shape(self) -> Shape:
        return (len(self), *self.sample_shape)

    @property
    def layout(self) -> ImageLayout | None:
        """Returns None unless the samples could be images."""
        if self.transform:
            return None
        return ImageLayout.of(self.sample_shape) or ImageLayout.of(self.stored.shape[1:])

    @property
    def is_repeatable(self) -> bool:
        """Tells whether a sample has the same values in every epoch."""
        return not self.augment

    def for_epoch(self, seed: int, epoch: int) -> SampleView:
        return replace(self, key=(seed, epoch))

    @np.errstate(over="ignore", invalid="ignore")  # The trainer names the sample that is not finite.
    def __getitem__(self, index: Array | slice) -> Array:
        if self.transform:  # Waveforms are many times their features, so only a few are read at a time.
            asked = np.arange(len(self))[index]
            if len(parts := list(stretches((len(asked), *self.stored.shape[1:]), chunks=4))) > 1:
                return np.concatenate([self[asked[part]] for part in parts])
        rows = index if self.rows is None else self.rows[index]
        is_stored = self.transform or (self.augment and self.key)
        batch = take(self.stored, rows, self.stored.dtype if is_stored else self.dtype)
        if self.augment and self.key:
            everyone = range(len(self.stored))
            numbers = everyone[rows] if isinstance(rows, slice) else [everyone[row] for row in rows]
            for at, number in enumerate(numbers):
                random = np.random.default_rng([*self.key, number])
                for change in self.augment:
                    change(batch[at, ...], random)
        batch = (self.transform(batch) if self.transform else batch).astype(self.dtype, copy=False)
        if self.lengths is not None:
            batch = batch[:, : self.sample_shape[0]]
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
        """Yields all the samples in order, a few at a time."""
        larger = max(self.sample_shape, self.stored.shape[1:], key=prod)
        return (self[each] for each in stretches((len(self), *larger)))
