"""Random changes to pictures, each decided by the seed, the epoch and the sample alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from onert_train.ir import FLOAT32, Array
from onert_train.ir.errors import OptionError

MOVES = ("flip", "shift", "crop", "rotate")
KINDS = (*MOVES, "brightness", "colour")

_SHIFT = 0.1  # Of each side.
_CROP = 0.25  # The most of each side that is cut away.
_ANGLE = math.radians(15)
_BRIGHTNESS = 0.2
_COLOUR = 0.2  # Of contrast and of saturation.


def parse_kinds(given: str | Iterable[str]) -> tuple[str, ...]:
    words = given.split(",") if isinstance(given, str) else list(given)
    words = [str(word).strip().lower().replace("color", "colour") for word in words if word]
    for word in words:
        if word not in KINDS:
            raise OptionError(f"there is no augmentation {word!r}. Choose any of {', '.join(KINDS)}.")
    return tuple(kind for kind in KINDS if kind in words)


def augment(pictures: Array, kinds: Sequence[str], key: tuple[int, int], rows: Iterable[int]) -> None:
    """Changes [samples, height, width, channels] in place. `rows` are the samples' numbers."""
    for picture, row in zip(pictures, rows, strict=True):
        draws = np.random.default_rng([*key, row]).uniform(-1, 1, (len(KINDS), 3)).tolist()
        chosen = {kind: draw for kind, draw in zip(KINDS, draws, strict=True) if kind in kinds}
        changed = _recoloured(_moved(picture, chosen), chosen)
        if changed.dtype != picture.dtype and picture.dtype.kind != "f":
            limits = np.iinfo(picture.dtype) if picture.dtype.kind != "b" else None
            changed = np.rint(changed).clip(*((limits.min, limits.max) if limits else (0, 1)))
        picture[...] = changed


def _moved(picture: Array, chosen: dict[str, list[float]]) -> Array:
    height, width = picture.shape[:2]
    if "flip" in chosen and chosen["flip"][0] < 0:
        picture = picture[:, ::-1]
    down, across, _ = chosen.get("shift", (0, 0, 0))
    down, across = round(down * _SHIFT * height), round(across * _SHIFT * width)
    if "crop" not in chosen and "rotate" not in chosen:
        if not (down or across):
            return picture
        picture = picture.take(np.arange(height) + down, axis=0, mode="clip")
        return np.asarray(picture.take(np.arange(width) + across, axis=1, mode="clip"))

    cut, top, left = chosen.get("crop", (0, 0, 0))
    cut = abs(cut) * _CROP
    angle = chosen.get("rotate", (0,))[0] * _ANGLE
    cos, sin = (1 - cut) * math.cos(angle), (1 - cut) * math.sin(angle)
    middle_y, middle_x = (height - 1) / 2, (width - 1) / 2
    y, x = np.arange(height, dtype=FLOAT32)[:, None] - middle_y, np.arange(width, dtype=FLOAT32) - middle_x
    return _bilinear(
        picture,
        cos * y + sin * x + (middle_y * (1 + top * cut) + down),
        cos * x - sin * y + (middle_x * (1 + left * cut) + across),
    )


def _bilinear(picture: Array, y: Array, x: Array) -> Array:
    """The picture at these positions. Beyond its edges, the edges go on."""
    height, width, channels = picture.shape
    y, x = y.clip(0, height - 1), x.clip(0, width - 1)
    top, left = np.floor(y), np.floor(x)
    y, x = y - top, x - left
    # Planes of one channel give NumPy long inner loops. The spare row and column have no weight.
    planes = np.zeros((channels, height + 1, width + 1), FLOAT32)
    planes[:, :height, :width] = picture.transpose(2, 0, 1)
    planes = planes.reshape(channels, -1)
    corner = top.astype(np.intp) * (width + 1) + left.astype(np.intp)
    a, b, c, d = (planes.take(corner + step, axis=1) for step in (0, 1, width + 1, width + 2))
    upper, lower = a + (b - a) * x, c + (d - c) * x
    blended: Array = upper + (lower - upper) * y
    return blended.transpose(1, 2, 0)


def _recoloured(picture: Array, chosen: dict[str, list[float]]) -> Array:
    if "colour" in chosen:
        contrast, saturation, _ = (1 + draw * _COLOUR for draw in chosen["colour"])
        planes = picture.transpose(2, 0, 1).astype(FLOAT32, order="C")
        grey = planes.mean(axis=0)
        level = grey.mean()
        picture = (level + contrast * (grey - level + saturation * (planes - grey))).transpose(1, 2, 0)
    if "brightness" in chosen:
        picture = picture.astype(FLOAT32) * (1 + chosen["brightness"][0] * _BRIGHTNESS)
    return picture
