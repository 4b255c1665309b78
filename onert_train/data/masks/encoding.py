"""Saves a segmenter's answer as a mask that lies over its image, and that can be trained on."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np

from onert_train.data.annotations.boxes import placement
from onert_train.data.images.decoding import Frame
from onert_train.data.masks.decoding import IGNORED
from onert_train.ir import Array

_VOID = "#e0e0c0"  # As in Pascal VOC.


def as_png(
    classes: Array, values: Sequence[int | str | None], frame: Frame, resize: str, palette: Array
) -> bytes:
    """Undoes the image's resizing, and writes each class as its value. What a crop hid is marked as ignored.

    `palette` has 256 colours, which show small values that would all look black.
    """
    from PIL import Image

    scale, offset = placement(frame, classes.shape, resize)
    top, left, bottom, right = (offset + scale * (0, 0, 1, 1)) * np.tile(classes.shape, 2)
    placed = Image.fromarray(classes.astype(np.uint8)).transform(
        (frame.width, frame.height), Image.Transform.EXTENT, (left, top, right, bottom), fillcolor=len(values)
    )
    known = [x for x in values if x is not None]
    if any(isinstance(x, str) for x in known):
        spelled = (f"#{x:02x}{x:02x}{x:02x}" if isinstance(x, int) else x or _VOID for x in (*values, None))
        table = np.array([list(bytes.fromhex(x[1:])) for x in spelled], np.uint8)
    else:
        numbers = [x if x is not None else 0 if IGNORED in known else IGNORED for x in (*values, None)]
        table = np.array(numbers, np.uint16 if np.max(numbers) > IGNORED else np.uint8)
    image = Image.fromarray(table[np.asarray(placed)])
    if image.mode == "L" and IGNORED not in known:
        image.putpalette(palette.astype(np.uint8).tobytes())
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
