"""Fits an image to a size as Pillow's `resize`, `ImageOps.fit` and `ImageOps.pad` do, from strips of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onert_train.data.images.file import Frame, Strips
from onert_train.ir import INT32, Array

if TYPE_CHECKING:
    from PIL.Image import Image

_LETTERBOX_GREY = 114  # As YOLO models are trained.


class Span(NamedTuple):
    """Along one axis, the part of an image from `start` to `end` becomes `size` pixels, from `offset` on."""

    start: float
    end: float
    size: int
    offset: int = 0

    def nearest(self, side: int) -> Array:
        """Returns the position, along an image's side, of the pixel that is nearest to each new one."""
        from PIL.Image import Resampling, fromarray

        ramp = fromarray(np.arange(side, dtype=INT32)[None])
        row = ramp.resize((self.size, 1), Resampling.NEAREST, (self.start, 0, self.end, 1))
        return np.asarray(row).ravel()


def spans(frame: Frame, height: int, width: int, resize: str) -> tuple[Span, Span]:
    """Returns those of the rows and the columns."""

    def along(side: int, other: int, new: int, other_new: int) -> Span:
        if resize == "crop" and side * other_new > other * new:
            kept = new / other_new * other
            return Span((side - kept) / 2, (side - kept) / 2 + kept, new)
        if resize in ("pad", "letterbox") and side * other_new < other * new:
            size = max(round(side / other * other_new), 1)
            return Span(0, side, size, round((new - size) / 2))
        return Span(0, side, new)

    return along(frame.height, frame.width, height, width), along(frame.width, frame.height, width, height)


def resized(strips: Strips, frame: Frame, height: int, width: int, resize: str) -> Image:
    """Narrows each strip, and then shortens them all: the two passes that Pillow itself makes."""
    from PIL.Image import Resampling, new

    (down, across), narrow = spans(frame, height, width, resize), None
    for top, strip in strips:
        box = across.start, 0, across.end, strip.height
        strip = strip.resize((across.size, strip.height), Resampling.BILINEAR, box)
        narrow = narrow or new(strip.mode, (across.size, frame.height))
        narrow.paste(strip, (0, top))
    assert narrow
    image = narrow.resize(
        (across.size, down.size), Resampling.BILINEAR, (0, down.start, across.size, down.end)
    )
    if image.size == (width, height):
        return image
    ground = (_LETTERBOX_GREY if resize == "letterbox" else 0,) * len(image.getbands())
    padded = new(image.mode, (width, height), ground)
    padded.paste(image, (across.offset, down.offset))
    return padded
