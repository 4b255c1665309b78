"""Keeps boxes on their objects while images are turned, resized and augmented.

An image's boxes are float32 [most, 5]: class, top, left, bottom and right, in fractions of the model's input.
The rows after the last box have the class -1 and no area.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onert_train.data.annotations.formats import Annotation
from onert_train.data.images.augmentation import Move, drawn
from onert_train.data.images.file import Frame
from onert_train.data.rows import FileRows
from onert_train.data.view import ImageLayout, SampleView
from onert_train.files.scratch import ScratchFile
from onert_train.ir import Array
from onert_train.ir.errors import DataError

NO_BOX = (-1, 0, 0, 0, 0)
_ROUNDING_PIXELS, _ROUNDING_SHARE = 1.5, 0.01  # How far a box may pass the edge: the larger of the two.
_LEAST_VISIBLE = 0.25  # Of a box that a crop cuts.


def in_fractions(annotation: Annotation, frame: Frame, is_normalised: bool) -> Array:
    """Returns the boxes in fractions of the upright image, having checked that they lie in it."""
    upright = np.array(frame[:2], float)
    size = np.array(annotation.size or upright)

    def is_like(sides: Array) -> bool:  # Images are often scaled down after they were annotated.
        return bool(
            abs(size[0] * sides[1] / size[1] - sides[0]) <= max(_ROUNDING_PIXELS, _ROUNDING_SHARE * sides[0])
        )

    # A tool that ignores the EXIF orientation states the stored size, and draws on the stored image.
    is_stored = not is_like(upright) and frame.orientation > 4 and is_like(upright[::-1])
    if not (is_stored or is_like(upright)):
        raise DataError(
            f"{annotation.place} is for an image {size[1]:g} wide and {size[0]:g} high, but its image is "
            f"{frame.width} by {frame.height}. Correct the size, or restore the image."
        )
    boxes: Array = annotation.boxes / (1 if is_normalised else np.tile(size, 2))
    slack = np.tile(np.maximum(_ROUNDING_PIXELS / size, _ROUNDING_SHARE), 2)
    is_inverted: Any = (boxes[:, 2:] < boxes[:, :2]).any(axis=1)
    for at in np.flatnonzero(is_inverted | ((boxes < -slack) | (boxes > 1 + slack)).any(axis=1)).tolist():
        top, left, bottom, right = annotation.boxes[at]
        extent = "from 0 to 1" if is_normalised else f"{size[1]:g} wide and {size[0]:g} high"
        raise DataError(
            f"{annotation.place} has a box of {annotation.classes[at]!r} from x {left:g}, y {top:g} to x {right:g}, "
            f"y {bottom:g}, which {'ends before it starts' if is_inverted[at] else f'is outside the image, {extent}'}. "
            "Correct it."
        )
    boxes = boxes.clip(0, 1)
    if is_stored:
        boxes = boxes[:, [1, 0, 3, 2]]
        for axis, orientations in enumerate([(7, 8), (6, 7)]):
            if frame.orientation in orientations:
                boxes[:, axis::2] = 1 - boxes[:, axis::2][:, ::-1]
    return boxes


def placement(frame: Frame, size: Sequence[int], resize: str) -> tuple[Array, Array]:
    """Returns the scale and offset that take a box from fractions of an image to fractions of the model's input."""
    sides, room = np.array(frame[:2], float), np.array(size, float)
    if resize in ("pad", "letterbox"):  # Pillow pastes whole pixels.
        covered = np.rint(sides * (room / sides).min())
        start = np.rint((room - covered) / 2)
    else:
        covered = room if resize == "stretch" else sides * (room / sides).max()
        start = (room - covered) / 2
    return np.tile(covered / room, 2), np.tile(start / room, 2)


def visible(rows: Array, most: int) -> Array:
    """Cuts boxes at the input's edges, drops those of which little is left, and pads the rest."""
    cut = rows[:, 1:].clip(0, 1)
    whole, left = ((each[:, 2:] - each[:, :2]).prod(axis=1) for each in (rows[:, 1:], cut))
    kept = np.column_stack([rows[:, 0], cut])[(rows[:, 0] >= 0) & (left > _LEAST_VISIBLE * whole)]
    return np.vstack([kept, np.tile(NO_BOX, (most - len(kept), 1))]).astype(np.float32)


def padded(boxes: SampleView, most: int) -> SampleView:
    """Returns the view with room for so many boxes in each image."""
    if boxes.sample_shape[0] == most:
        return boxes
    shape = (len(boxes.stored), most, len(NO_BOX))
    rows = (visible(boxes.stored[at : at + 1][0], most).tobytes() for at in range(shape[0]))
    file = ScratchFile(boxes.origin, int(np.prod(shape)) * boxes.dtype.itemsize).extend(rows)
    return replace(boxes, stored=FileRows(file, 0, boxes.dtype, shape, boxes.origin), sample_shape=shape[1:])


def move_boxes(layout: ImageLayout, kinds: Sequence[str], rows: Array, random: np.random.Generator) -> None:
    """Moves boxes in place, as `augment` moves their image with the same random numbers."""
    move, sides = Move.of(layout.height, layout.width, drawn(kinds, random)), np.array(layout[:2])
    for _ in range(move.turns):
        rows[:, 1:] = rows[:, [4, 1, 2, 3]] * (-1, 1, -1, 1) + (1, 0, 1, 0)
    centres = (rows[:, 1:3] + rows[:, 3:]) / 2
    if move.is_flipped:
        centres[:, 1] = 1 - centres[:, 1]
    cos, sin = np.cos(move.angle), np.sin(move.angle)
    turn = np.array([[cos, sin], [-sin, cos]]) / move.scale
    centres = (centres * sides - 0.5 - (move.centre_y, move.centre_x)) @ turn + sides / 2
    # The box around the turned ellipse: that around the turned corners would be too large for most objects.
    halves = np.sqrt(((rows[:, 3:] - rows[:, 1:3]) * sides / 2) ** 2 @ turn**2)
    rows[:, 1:] = np.hstack([centres - halves, centres + halves]) / np.tile(sides, 2)
    rows[...] = visible(rows, len(rows))
