"""Reads the values in mask files: indices, grey levels or colours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onert_train.data.images.file import (
    Frame,
    ImageFileInStrips,
    open_image,
    read_frame,
    without_pillow_warnings,
)
from onert_train.data.images.resizing import spans
from onert_train.data.view import ImageLayout
from onert_train.ir import INT32, Array
from onert_train.ir.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

IGNORED = 255
COLOUR = 1 << 24  # Added to 0xRRGGBB, so that no colour is taken for a grey level.
_VOC_VOID = COLOUR + 0xE0E0C0
_MOST_VALUES, _MOST_ALPHAS = 256, 256
_EDGE = 32  # JPEG and smoothing leave most of a binary mask this close to black or white.
_ASPECT_SLACK = 0.02
_TOO_MANY = f"it has more than {_MOST_VALUES} colours. Save it as PNG, without smoothing"
_NONE = np.empty(0, INT32)


class Mask(NamedTuple):
    frame: Frame
    counts: Counter[int]  # The pixels of each value.
    values: Array  # Those of the rows and columns that were asked for.
    palette: Array | None = None  # The colour of each value, if those are indices.
    is_lossy: bool = False

    @staticmethod
    def read(image: ImageFileInStrips, rows: Array = _NONE, columns: Array = _NONE) -> Mask:
        """Goes through the strips once. Only all of them show what a palette or transparency means."""
        counts, values, has_colour = Counter[int](), np.empty((len(rows), len(columns)), INT32), False
        for top, strip in image.strips():
            keys, is_coloured = _keys(strip)
            has_colour |= is_coloured
            counts.update(dict(zip(*(each.tolist() for each in _counted(keys)), strict=True)))
            if len(counts) > _MOST_VALUES + _MOST_ALPHAS:
                raise ValueError(_TOO_MANY)
            is_here = (top <= rows) & (rows < top + len(keys))
            values[is_here] = keys[np.ix_(rows[is_here] - top, columns)]
        keys = np.array(sorted(counts))
        meant, palette = keys, None
        if strip.mode == "P":
            palette = colour_values(np.resize(strip.getpalette() or [0], (256, 3)))
            # Optimizers store grey levels as a palette, in any order.
            if palette.max() < COLOUR and len(set(palette[keys])) == len(keys):
                meant, palette = palette[keys], None
        elif keys[0] < 0:
            is_cut_out = not has_colour and keys[-1] == 0
            meant = -keys if is_cut_out else keys.clip(0)
        merged = Counter[int]()
        for key, value in zip(keys.tolist(), meant.tolist(), strict=True):
            merged[value] += counts[key]
        if len(merged) > _MOST_VALUES:
            raise ValueError(_TOO_MANY)
        return Mask(image.frame, merged, meant[np.searchsorted(keys, values)], palette, image.is_jpeg)


def _keys(strip: Image) -> tuple[Array, bool]:
    """Returns the values, with black as minus its alpha, and tells whether any pixel has another colour."""
    if strip.mode.startswith(("I", "F")):
        values = np.asarray(strip)
        if not ((values == np.rint(values)) & (values >= 0) & (values < 1 << 16)).all():
            raise ValueError("its values are not whole numbers from 0 to 65,535")
        return values, True
    if strip.mode in ("1", "L", "P"):
        return np.asarray(strip.convert("L") if strip.mode == "1" else strip), True
    pixels = np.asarray(strip.convert("RGBA"))
    values, alpha = colour_values(pixels), pixels[..., 3].astype(INT32)
    return np.where(values, values * (alpha >= 128), -alpha), bool(values.any())


def colour_values(pixels: Array) -> Array:
    red, green, blue = (pixels[..., at].astype(INT32) for at in range(3))
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def spelled(value: int) -> int | str:
    return value if value < COLOUR else f"#{value - COLOUR:06x}"


def _counted(values: Array) -> tuple[Array, Array]:
    """Returns the distinct values and their counts. Sorting runs is far quicker than sorting pixels."""
    flat = values.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    distinct, numbers = np.unique(flat[starts], return_inverse=True)
    return distinct.astype(INT32), np.bincount(numbers, np.diff(starts, append=flat.size))


def require_same_shape(mask: Mask, image: str) -> None:
    """Allows a mask at another scale than its image."""
    try:
        height, width, _ = read_frame(image)
    except Exception:  # Decoding the image names the fault.
        return
    rows, columns = mask.frame[:2]
    if abs(rows * width - columns * height) > _ASPECT_SLACK * rows * width + max(width, height) * (
        rows != height
    ):
        raise ValueError(f"it is {columns}x{rows}, but the image is {width}x{height}")


class Survey:
    """The values in a split's masks, which show how each is to be read."""

    def __init__(self) -> None:
        self._direct, self._indexed = Counter[int](), Counter[tuple[int, int]]()
        self._lossy, self._most = "", (0, "")

    def add(self, mask: Mask, path: str) -> None:
        if mask.palette is None:
            self._direct.update(mask.counts)
        else:
            self._indexed.update({(x, int(mask.palette[x])): pixels for x, pixels in mask.counts.items()})
        self._lossy, self._most = (
            self._lossy or path * mask.is_lossy,
            max(self._most, (len(mask.counts), path)),
        )

    def coding(self, by_colour: bool = False) -> Coding:
        # Palettes that differ from file to file, as image editors write them, leave the indices no meaning.
        by_colour |= (
            len(dict(self._indexed.keys())) < len(self._indexed) or max(self._direct, default=0) >= COLOUR
        )
        counts = self._direct.copy()
        for pair, pixels in self._indexed.items():
            counts[pair[by_colour]] += pixels
        extremes = sum(n for value, n in counts.items() if value < _EDGE or 255 - _EDGE < value <= 255)
        is_rough = self._lossy or sum(255 - _EDGE < value < 255 for value in counts) > 2
        is_soft = bool(is_rough) and 128 <= max(counts) <= 255 and extremes > 0.8 * counts.total()
        if self._lossy and not is_soft and len(counts) > 1:
            raise DataError(
                f"{self._lossy} is a JPEG, which blurs the classes' values. Export the masks as PNG."
            )
        if len(counts) > IGNORED and not is_soft:
            raise DataError(
                f"the masks have {len(counts):,} different values, and {self._most[1]} alone has {self._most[0]}. "
                "Give each class one value, and save the masks without smoothing."
            )
        values = (
            [0, 255] if is_soft else sorted(counts, key=lambda x: x % COLOUR if x >= COLOUR else x * 0x10101)
        )
        return Coding(values, by_colour, is_soft)


class Coding(NamedTuple):
    found: list[int]  # From the lowest to the highest.
    by_colour: bool
    is_soft: bool  # Binary, with levels in between.

    @property
    def values(self) -> list[int]:
        """Returns those that stand for classes. White is one among colours, and beside black alone."""
        keeps_white = max(self.found) >= COLOUR or self.found == [0, IGNORED]
        return [x for x in self.found if x != _VOC_VOID and (keeps_white or x != IGNORED)]

    def labels(self, path: str, table: Sequence[int | None], layout: ImageLayout, resize: str) -> Array:
        """Fits a mask as its image is fitted, and gives each pixel the position of its value in `table`."""
        with without_pillow_warnings(), open_image(path) as image:
            down, across = spans(frame := image.frame, layout.height, layout.width, resize)
            mask = Mask.read(image, down.nearest(frame.height), across.nearest(frame.width))
        values = stored = np.array(sorted(mask.counts))
        values = mask.palette[values] if self.by_colour and mask.palette is not None else values
        values = (values >= 128) * 255 if self.is_soft else values
        positions = {value: at for at, value in enumerate(table)}
        for value in sorted(values.tolist()):
            if value not in positions and value not in (IGNORED, _VOC_VOID):
                known = ", ".join(str(spelled(x)) for x in table if x is not None)
                raise DataError(
                    f"{path} has the value {spelled(value)}, which is none of the classes ({known:.200}). "
                    "Correct the mask, or train on masks that have that class, with `new_head=True`."
                )
        numbers = np.array([positions.get(value, IGNORED) for value in values.tolist()], np.uint8)
        fitted = np.full(layout[:2], IGNORED, np.uint8)
        fitted[down.offset :, across.offset :][: down.size, : across.size] = numbers[
            np.searchsorted(stored, mask.values)
        ]
        return fitted
