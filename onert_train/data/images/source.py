"""Fits image files to a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt, prod
from typing import Any, TypedDict

import numpy as np

from onert_train.data.folders.source import Files, open_files
from onert_train.data.images.decoding import IMAGE, Decoding, read_images
from onert_train.data.kinds import Inputs, Request, Splits, require_one_input
from onert_train.data.matching import sized_for, tensor_specs
from onert_train.data.preprocessing import Preprocessing, setting, several, text, whole
from onert_train.data.view import ImageLayout, SampleView
from onert_train.ir import Shape
from onert_train.ir.errors import DataError, OptionError
from onert_train.ir.types import UNKNOWN, fits, shown
from onert_train.model.model import Model

RESIZES = ("stretch", "crop", "pad", "letterbox")
CHANNEL_ORDERS = ("rgb", "bgr")
_LARGEST_SIDE = 1 << 14
_MOST_SENSOR_BITS = 14


class ImageOptions(TypedDict, total=False):
    resize: str | None
    size: int | Sequence[int] | None
    channel_order: str | None
    bit_depth: int | None


def _size(value: Any) -> tuple[int, int]:
    sides = several(partial(whole, 1, _LARGEST_SIDE), value)
    height, width = sides * 2 if len(sides) == 1 else sides
    return height, width


@dataclass(frozen=True)
class ImagePreprocessing(Preprocessing):
    resize: str | None = setting(partial(text, choices=RESIZES), f"one of {', '.join(RESIZES)}")
    size: tuple[int, int] | None = setting(
        _size, f"a side, or a height and a width, from 1 to {_LARGEST_SIDE}"
    )
    channels: int | None = setting(partial(whole, 1, _LARGEST_SIDE), "a whole number")
    channel_order: str | None = setting(partial(text, choices=CHANNEL_ORDERS), " or ".join(CHANNEL_ORDERS))
    bit_depth: int | None = setting(partial(whole, 8, 16), "a whole number from 8 to 16")  # Of 16-bit images.


def open_images(request: Request) -> Splits | None:
    return open_files(request, Images)


class Images(Files):
    medium = IMAGE

    def inputs(self, model: Model, preprocessing: Preprocessing) -> Inputs:
        asked = ImagePreprocessing.of(preprocessing)
        require_one_input(model, "images")
        pattern = model.input_types[0].shape[1:]
        layout = _layout(
            pattern if UNKNOWN in pattern else tensor_specs(model, "x")[0].sample_shape, asked.size
        )
        shape = (
            layout.shape if fits(layout.shape, pattern) else tuple(size for size in layout.shape if size != 1)
        )
        [tensor] = tensor_specs(sized_for(model, [(len(self.paths), *shape)]), "x")
        resize, order = asked.resize or "stretch", asked.channel_order if layout.channels == 3 else None
        used = replace(
            asked, resize=resize, size=layout[:2], channels=layout.channels, channel_order=order, others={}
        )
        quantization = tensor.quantization
        if (
            quantization
            and quantization.dtype.itemsize == quantization.scale.size == 1
            and not asked.has_scaling
        ):
            # The converter spread the input's 256 levels over the range that it saw, as the pixels are.
            scale, lowest = quantization.scale.item(), np.iinfo(quantization.dtype).min
            used = replace(used, scale=scale, offset=(lowest - quantization.zero_point.item()) * scale)
        keeps_values = not asked.bit_depth and _is_for_16_bits(asked)
        decoding = Decoding(
            layout, resize, order == "bgr", asked.bit_depth, keeps_values, tensor.dtype.kind == "f"
        )
        stored, found = read_images(self.paths, decoding, self.origin)
        skipped = [*self.skipped, *self.leave_out(found.faults)]
        if found.peak is not None and not (used.bit_depth or keeps_values):
            used = replace(used, bit_depth=_bit_depth(found.peak, self.origin))
        x = SampleView(stored, self.origin, tensor.dtype, tensor.sample_shape)
        if tensor.dtype == np.int8:
            x = replace(x, offset=-128)
        kept, labelled = self.kept, self.labelled
        on_black = f"{found.on_black:,} image(s) are white on a transparent ground, and so are laid on black."
        return Inputs(
            [x],
            used,
            lambda row: self.paths[kept[row]],
            f"{len(x):,} {'16-bit ' * (found.peak is not None)}image{'s' * (len(x) != 1)}",
            [on_black] if found.on_black else [],
            skipped,
            groups=None if labelled is None or labelled.groups is None else labelled.groups[kept],
            path_of=lambda row: self.paths[kept[row]],
        )


def _is_for_16_bits(asked: Preprocessing) -> bool:
    """Tells whether the scaling is written for a sensor's own values: it takes one far above 255 to give 1."""
    top = (max(asked.std or [1]) + max(asked.mean or [0]) - (asked.offset or 0)) / (asked.scale or 1)
    return top > 2 * 255


def _bit_depth(peak: int, origin: str) -> int:
    if (bits := peak.bit_length()) <= _MOST_SENSOR_BITS:
        raise DataError(
            f"the 16-bit images in {origin} reach only {peak:,} of 65,535, and do not say which value is white. "
            f"Give the camera's depth, such as `bit_depth={max(8, bits + bits % 2)}`, "
            "or `bit_depth=16` if they are just dark."
        )
    return 16


def _layout(sample: Shape, size: tuple[int, int] | None) -> ImageLayout:
    if len(sample) == 1 and sample[0] != UNKNOWN:
        height, width = size or (isqrt(sample[0]),) * 2
        if height * width != prod(sample):
            raise DataError(
                f"the model takes a flat row of {sample[0]:,} values, which is no grey image of {height}x{width}. "
                "Give a grey one's `size`. For colour, the order of the values is unknown: save an .npz."
            )
        return ImageLayout(height, width, 1)
    layout = ImageLayout.of(sample)
    if layout is None:
        raise DataError(
            f"the model takes samples of shape {shown(sample)}, which are not images with 1 or 3 channels. "
            "Save arrays of that shape in an .npz."
        )
    if size is None and UNKNOWN in layout[:2]:
        raise OptionError("the model leaves the size of its images open. Give one, as in `size=224`.")
    if size is not None and not fits(size, layout[:2]):
        raise OptionError(
            f"the model takes images of height and width {shown(layout[:2])}, not {shown(size)}. "
            "Leave out `size`, or give that size."
        )
    return layout._replace(height=size[0], width=size[1]) if size else layout
