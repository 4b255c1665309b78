"""Saves a segmenter's answer as a mask that lies over its image, and that can be trained on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onert_train.data.annotations.boxes import placement
from onert_train.data.images import png
from onert_train.data.images.file import Frame
from onert_train.data.masks.decoding import IGNORED
from onert_train.ir import Array

_VOID = "#e0e0c0"  # As in Pascal VOC.


def as_png(
    classes: Array, values: Sequence[int | str | None], frame: Frame, resize: str, palette: Array
) -> bytes:
    """Undoes the image's resizing, and writes each class as its value. What a crop hid is marked as ignored.

    `palette` has 256 colours, which show small values that would all look black.
    """
    scale, offset = placement(frame, classes.shape, resize)
    rows, columns = (
        np.floor((offset[axis] + scale[axis] * (np.arange(side) + 0.5) / side) * own)
        .astype(int)
        .clip(-1, own)
        for axis, (side, own) in enumerate(zip(frame[:2], classes.shape, strict=True))
    )
    framed = np.pad(
        classes, (0, 1), constant_values=len(values)
    )  # Positions -1 and `own` both find the frame.
    known = [x for x in values if x is not None]
    if any(isinstance(x, str) for x in known):
        spelled = (f"#{x:02x}{x:02x}{x:02x}" if isinstance(x, int) else x or _VOID for x in (*values, None))
        table = np.array([list(bytes.fromhex(x[1:])) for x in spelled], np.uint8)
    else:
        numbers = [x if x is not None else 0 if IGNORED in known else IGNORED for x in (*values, None)]
        table = np.array(numbers, np.uint16 if np.max(numbers) > IGNORED else np.uint8)
    has_palette = table.ndim == table.itemsize == 1 and IGNORED not in known
    return png.encoded((table[framed[row]][columns] for row in rows), palette if has_palette else None)
