"""Changes images at random, each decided by the seed, the epoch and the sample alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onert_train.data.view import ImageLayout
from onert_train.ir import FLOAT32, Array

MOVES = ("flip", "shift", "crop", "rotate", "turn")
KINDS = (*MOVES[:4], "brightness", "colour", "turn")  # A kind's position picks its random numbers.

_SHIFT = 0.1  # Of each side.
_CROP = 0.25  # The most of each side that is cut away.
_ANGLE = math.radians(15)
_BRIGHTNESS = 0.2
_COLOUR = 0.2  # Of contrast and of saturation.


def drawn(kinds: Sequence[str], random: np.random.Generator) -> dict[str, list[float]]:
    """Draws three numbers from -1 to 1 for each kind."""
    draws = random.uniform(-1, 1, (len(KINDS), 3)).tolist()
    return {kind: draw for kind, draw in zip(KINDS, draws, strict=True) if kind in kinds}


class Move(NamedTuple):
    """The window that a moved image shows of the original, once that is turned and flipped."""

    turns: int  # Quarter turns to the left. Only a square can take an odd number.
    is_flipped: bool
    scale: float
    centre_y: float  # In pixels, from the middle of the first.
    centre_x: float
    angle: float

    @staticmethod
    def of(height: int, width: int, chosen: dict[str, list[float]]) -> Move:
        flip, (down, across, _), (cut, top, left), rotate, turn = (chosen.get(x, (0, 0, 0)) for x in MOVES)
        turns = math.floor(2 * turn[0]) % 4 & (3 if height == width else 2)
        cut = abs(cut) * _CROP
        centre_y = (height - 1) / 2 * (1 + top * cut) + round(down * _SHIFT * height)
        centre_x = (width - 1) / 2 * (1 + left * cut) + round(across * _SHIFT * width)
        return Move(turns, flip[0] < 0, 1 - cut, centre_y, centre_x, rotate[0] * _ANGLE)


def augment(layout: ImageLayout, kinds: Sequence[str], sample: Array, random: np.random.Generator) -> None:
    """Changes a stored image in place."""
    [image] = layout.images(sample[None])
    chosen = drawn(kinds, random)
    changed = _recoloured(_moved(image, Move.of(layout.height, layout.width, chosen)), chosen)
    if changed.dtype != image.dtype and image.dtype.kind != "f":
        limits = np.iinfo(image.dtype) if image.dtype.kind != "b" else None
        changed = np.rint(changed).clip(*((limits.min, limits.max) if limits else (0, 1)))
    image[...] = changed


def move_mask(layout: ImageLayout, kinds: Sequence[str], mask: Array, random: np.random.Generator) -> None:
    """Moves class numbers in place, as `augment` moves their image. They may be at another scale."""
    move, (height, width) = Move.of(layout.height, layout.width, drawn(kinds, random)), mask.shape
    y, x = (
        (np.arange(new, dtype=FLOAT32) + 0.5) * (old / new) - old / 2
        for new, old in zip(mask.shape, layout[:2], strict=True)
    )
    cos, sin, y = move.scale * math.cos(move.angle), move.scale * math.sin(move.angle), y[:, None]
    rows = (cos * y + sin * x + move.centre_y + 0.5) * (height / layout.height)
    columns = (cos * x - sin * y + move.centre_x + 0.5) * (width / layout.width)
    turned = np.rot90(mask, move.turns)[:, :: -1 if move.is_flipped else 1]
    mask[...] = turned[rows.astype(np.intp).clip(0, height - 1), columns.astype(np.intp).clip(0, width - 1)]


def _moved(image: Array, move: Move) -> Array:
    height, width = image.shape[:2]
    image = np.rot90(image, move.turns)
    if move.is_flipped:
        image = image[:, ::-1]
    y, x = (move.scale * (np.arange(side, dtype=FLOAT32) - (side - 1) / 2) for side in (height, width))
    centre_y, centre_x = move.centre_y, move.centre_x
    if move.angle:
        cos, sin, y = math.cos(move.angle), math.sin(move.angle), y[:, None]
        return _bilinear(image, cos * y + sin * x + centre_y, cos * x - sin * y + centre_x)
    if move[2:] == Move.of(height, width, {})[2:]:
        return image
    # Without a rotation, rows and columns are resampled apart, which takes a fraction of the time.
    channels = image.shape[2]
    rows = _resampled(image.reshape(height, -1), y + centre_y, 0, 1)
    return _resampled(rows, x + centre_x, 1, channels).reshape(image.shape)


def _resampled(plane: Array, positions: Array, axis: int, channels: int) -> Array:
    """Interpolates along one axis of a matrix, in which each pixel takes `channels` places."""
    positions = positions.clip(0, len(positions) - 1)
    before = np.floor(positions)
    places = (before.astype(np.intp)[:, None] * channels + np.arange(channels)).ravel()
    near: Array = plane.take(places, axis)
    if not (weights := (positions - before).repeat(channels)).any():
        return near
    blended: Array = plane.take(places + channels, axis, mode="clip").astype(FLOAT32, copy=False)
    blended -= near
    blended *= weights if axis else weights[:, None]
    blended += near
    return blended


def _bilinear(image: Array, y: Array, x: Array) -> Array:
    """Samples the image at these positions. Beyond its edges, the edges go on."""
    height, width, channels = image.shape
    y, x = y.clip(0, height - 1), x.clip(0, width - 1)
    top, left = np.floor(y), np.floor(x)
    y, x = y - top, x - left
    # Planes of one channel give NumPy long inner loops. The spare row and column have no weight.
    planes = np.zeros((channels, height + 1, width + 1), FLOAT32)
    planes[:, :height, :width] = image.transpose(2, 0, 1)
    planes = planes.reshape(channels, -1)
    corner = top.astype(np.intp) * (width + 1) + left.astype(np.intp)
    a, b, c, d = (planes.take(corner + step, axis=1) for step in (0, 1, width + 1, width + 2))
    upper, lower = a + (b - a) * x, c + (d - c) * x
    blended: Array = upper + (lower - upper) * y
    return blended.transpose(1, 2, 0)


def _recoloured(image: Array, chosen: dict[str, list[float]]) -> Array:
    if "colour" in chosen:
        contrast, saturation, _ = (1 + draw * _COLOUR for draw in chosen["colour"])
        planes = image.transpose(2, 0, 1).astype(FLOAT32, order="C")
        grey = planes.mean(axis=0)
        level = grey.mean()
        image = (level + contrast * (grey - level + saturation * (planes - grey))).transpose(1, 2, 0)
    if "brightness" in chosen:
        image = image.astype(FLOAT32) * (1 + chosen["brightness"][0] * _BRIGHTNESS)
    return image
