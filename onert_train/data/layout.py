"""Describes how an image lies in an array."""

from __future__ import annotations

from typing import NamedTuple

from onert_train.ir import Array, Shape


class Layout(NamedTuple):
    height: int
    width: int
    channels: int
    is_channels_first: bool = False

    @staticmethod
    def of(sample: Shape) -> Layout | None:
        """For [height, width], with or without an axis of 1 or 3 channels at either end."""
        while len(sample) > 3 and sample[0] == 1:
            sample = sample[1:]
        if len(sample) == 2:
            return Layout(sample[0], sample[1], 1)
        if len(sample) == 3 and sample[2] in (1, 3) and (sample[0], sample[2]) != (3, 1):
            return Layout(sample[0], sample[1], sample[2])
        if len(sample) == 3 and sample[0] in (1, 3):
            return Layout(sample[1], sample[2], sample[0], is_channels_first=True)
        return None

    @property
    def shape(self) -> Shape:
        height, width, channels, is_channels_first = self
        return (channels, height, width) if is_channels_first else (height, width, channels)

    def pictures(self, batch: Array) -> Array:
        """A view of a contiguous batch as [samples, height, width, channels]."""
        batch = batch.reshape(len(batch), *self.shape)
        return batch.transpose(0, 2, 3, 1) if self.is_channels_first else batch
