"""Reads the values in mask files: indices, grey levels or colours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.data.images.decoding import opened, read_frame, upright
from onert_train.data.view import ImageLayout
from onert_train.ir import INT32, Array
from onert_train.ir.errors import DataError

IGNORED = 255
COLOUR = 1 << 24  # Added to 0xRRGGBB, so that no colour is taken for a grey level.
_VOC_VOID = COLOUR + 0xE0E0C0
_PADDING = -1
_EDGE = 32  # JPEG and smoothing leave most of a binary mask this close to black or white.
_ASPECT_SLACK = 0.02


class Mask(NamedTuple):
    values: Array  # [height, width]
    palette: Array | None = None  # The colour of each value, if those are indices.
    is_lossy: bool = False

    @staticmethod
    def read(path: str) -> Mask:
        with Path(path).open("rb") as stream:
            file = opened(stream, path)
            file.load()
            image = upright(file, file)
        if image.mode == "P":
            indices = np.asarray(image)
            palette = colour_values(np.resize(image.getpalette() or [0], (256, 3)))
            used = palette[_counted(indices)[0]]
            # Optimizers store grey levels as a palette, in any order.
            is_grey = palette.max() < COLOUR and len(set(used)) == len(used)
            return Mask(palette[indices]) if is_grey else Mask(indices, palette)
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image)
            if not ((values == np.rint(values)) & (values >= 0) & (values < 1 << 16)).all():
                raise ValueError("its values are not whole numbers from 0 to 65,535")
            return Mask(values)
        is_lossy = file.format in ("JPEG", "MPO")
        if image.mode in ("1", "L"):
            return Mask(np.asarray(image.convert("L")), None, is_lossy)
        pixels = np.asarray(image.convert("RGBA"))
        values, alpha = colour_values(pixels), pixels[..., 3]
        is_cut_out = alpha.min() == 0 < alpha.max() and not values.any()
        return Mask(alpha if is_cut_out else values * (alpha >= 128), None, is_lossy)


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
    rows, columns = mask.values.shape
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
        values, counts = _counted(mask.values)
        if len(values) > 256:
            raise ValueError(f"it has {len(values):,} colours. Save it as PNG, without smoothing")
        if mask.palette is None:
            self._direct.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        else:
            pairs = zip(values.tolist(), mask.palette[values].tolist(), strict=True)
            self._indexed.update(dict(zip(pairs, counts.tolist(), strict=True)))
        self._lossy, self._most = self._lossy or path * mask.is_lossy, max(self._most, (len(values), path))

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
        from PIL import Image, ImageOps

        values, palette, _ = Mask.read(path)
        values = palette[values] if self.by_colour and palette is not None else values
        values = (values >= 128) * 255 if self.is_soft else values
        positions = {value: at for at, value in enumerate(table)}
        for value in _counted(values)[0].tolist():
            if value not in positions and value not in (IGNORED, _VOC_VOID):
                known = ", ".join(str(spelled(x)) for x in table if x is not None)
                raise DataError(
                    f"{path} has the value {spelled(value)}, which is none of the classes ({known:.200}). "
                    "Correct the mask, or train on masks that have that class, with `new_head=True`."
                )
        image, size, nearest = Image.fromarray(values.astype(INT32)), layout[1::-1], Image.Resampling.NEAREST
        if resize == "pad":
            image = ImageOps.pad(image, size, nearest, _PADDING)
        else:
            image = ImageOps.fit(image, size, nearest) if resize == "crop" else image.resize(size, nearest)
        distinct = _counted(fitted := np.asarray(image))[0]
        numbers = np.array([positions.get(value, IGNORED) for value in distinct.tolist()], np.uint8)
        return numbers[np.searchsorted(distinct, fitted)]
