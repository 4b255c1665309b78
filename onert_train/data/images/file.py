"""An image file, read upright in strips, so that converting and resizing it take no copies of the whole."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeAlias

from onert_train.data.images import png
from onert_train.files.failures import reading
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.types import ceil_div

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

# Pillow goes by content, and would otherwise hand PostScript under any name to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_HEIF_BRANDS = (b"ftyphe", b"ftypmif", b"ftypmsf")
_MAX_PIXELS = 1 << 27
_MAX_JPEG_PIXELS = 1 << 28  # Phones reach 200 million, and these are decoded at a fraction of their size.
_MAX_SIDE = (1 << 16) - 1
_TOO_LARGE = (
    f"it is larger than the limit of {_MAX_PIXELS:,} pixels ({_MAX_JPEG_PIXELS:,} for JPEG) "
    f"and {_MAX_SIDE:,} a side"
)
_STRIP_PIXELS = 1 << 16
_BYTES_PER_STRIP_PIXEL = 48  # For all the copies that decoding, converting and counting make of a strip.
_STREAMED_PIXELS = 1 << 18  # A smaller PNG loads faster whole.
_BYTES_PER_PIXEL = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2}  # Pillow has 4 for any other.
_RESULT_COPIES = 4
_CODEC_COPIES = 4  # Where another library decodes into buffers of its own.
_ORIENTATION = 0x112  # The EXIF tag.
# EXIF orientations as members of PIL.Image.Transpose.
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_TOP_IS_LAST = (3, 4, 7, 8)  # The orientations whose top is the last stored row or column.


Strips: TypeAlias = Iterator[tuple[int, "Image"]]  # Whole upright rows, with the number of the first.


class Frame(NamedTuple):
    """An image's size when it is upright, and the EXIF orientation that makes it so."""

    height: int
    width: int
    orientation: int


@contextmanager
def without_pillow_warnings() -> Iterator[None]:
    """Silences Pillow on odd metadata, and on sizes that today's cameras reach. It reads both well."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@contextmanager
def open_image(path: str) -> Iterator[ImageFileInStrips]:
    # Given a name, Pillow would map the file, and then scramble a turned TIFF.
    with Path(path).open("rb") as stream:
        yield ImageFileInStrips(stream, _opened(stream, path))


def read_frame(path: str) -> Frame:
    with without_pillow_warnings(), reading(path), open_image(path) as image:
        return image.frame


class ImageFileInStrips:
    def __init__(self, stream: BinaryIO, file: ImageFile) -> None:
        self._stream, self.file, self._stored_size = stream, file, file.size
        self.is_jpeg = file.format in ("JPEG", "MPO")
        if (
            prod(file.size) > (_MAX_JPEG_PIXELS if self.is_jpeg else _MAX_PIXELS)
            or max(file.size) > _MAX_SIDE
        ):
            raise ValueError(_TOO_LARGE)
        self._first_scan = stream.tell()

    def draft(self, side: int) -> None:
        """Has a JPEG decode at a fraction of its size. Twice the needed side leaves the result much the same."""
        self.file.draft(None, (2 * side, 2 * side))

    @cached_property
    def _orientation(self) -> int:
        from PIL.Image import new

        holder: Image = self.file
        if self.file.format == "PNG":  # Asking the file itself would decode it.
            holder = new("1", (1, 1))
            holder.info = png.verified_metadata(self._stream, self.file)
        with suppress(Exception):  # Viewers show an image whose EXIF block is beyond reading as it is stored.
            # Pillow turns a TIFF itself.
            if self.file.format != "TIFF" and (found := holder.getexif().get(_ORIENTATION)) in _TRANSPOSES:
                return int(found)
        return 1

    @property
    def frame(self) -> Frame:
        (width, height), orientation = self.file.size, self._orientation
        return Frame(width, height, orientation) if orientation > 4 else Frame(height, width, orientation)

    @property
    def _is_streamed(self) -> bool:
        file = self.file
        is_whole = bool(file.tile) and file.tile[0].extents == (0, 0, *file.size)
        return (
            file.format == "PNG"
            and is_whole
            and prod(file.size) > _STREAMED_PIXELS
            and self._orientation <= 4
        )

    def strips(self) -> Strips:
        from PIL.Image import Transpose

        file, (height, width, orientation) = self.file, self.frame
        rows = _strip_rows(width)

        def cut(start: int) -> Image:
            end = min(start + rows, height)
            return file.crop((start, 0, end, width) if orientation > 4 else (0, start, width, end))

        starts = range(0, height, rows)
        if self._is_streamed:
            stored = png.strips(self._stream, file, rows)
        else:
            file.load()
            stored = map(cut, starts) if len(starts) > 1 else iter([file])
        for start, strip in zip(starts, stored, strict=True):
            strip = strip.transpose(Transpose[_TRANSPOSES[orientation]]) if orientation > 1 else strip
            yield height - start - strip.height if orientation in _TOP_IS_LAST else start, strip

    def peak_bytes(self, new_height: int = 0, new_width: int = 0) -> int:
        """Bounds the memory of reading the strips, and of resizing them."""
        file, (height, width, _) = self.file, self.frame
        working = _BYTES_PER_STRIP_PIXEL * width * min(_strip_rows(width), height)
        working += 4 * new_width * (height + _RESULT_COPIES * new_height)
        if self._is_streamed:
            return working
        whole = _BYTES_PER_PIXEL.get(file.mode, 4) * width * height
        is_direct = {tile.codec_name for tile in file.tile} <= {"raw", "zip", "jpeg"}
        if not (is_direct and file.format in ("JPEG", "MPO", "PNG", "BMP", "PPM")):
            return _CODEC_COPIES * whole + working + os.fstat(self._stream.fileno()).st_size
        return whole + max(working, self._coefficient_bytes())

    def _coefficient_bytes(self) -> int:
        """Counts what a JPEG of several scans holds until the last: 2 bytes for each sample, at any draft."""
        if not (samples := [(across, down) for _, across, down, _ in getattr(self.file, "layer", ())]):
            return 0
        self._stream.seek(self._first_scan - 8 - 2 * len(samples))
        if self._stream.read(2) == b"\xff\xda" and not self.file.info.get("progressive"):
            return 0  # The first scan has all the components.
        units = prod(ceil_div(side, 8 * max(x)) for side, *x in zip(self._stored_size, *samples, strict=True))
        return 2 * 64 * units * sum(map(prod, samples))


def _strip_rows(width: int) -> int:
    return 8 * max(_STRIP_PIXELS // (8 * width), 1)


def _opened(stream: BinaryIO, path: str) -> ImageFile:
    import logging

    from PIL import Image, JpegImagePlugin, UnidentifiedImageError

    # Without a handler, Pillow's logger would print the faults that are reported here with the file's name.
    if not (logger := logging.getLogger("PIL")).handlers:
        logger.addHandler(logging.NullHandler())
    try:
        return Image.open(stream, formats=_FORMATS)
    except Image.DecompressionBombError:
        # Pillow's own limit lies between our two, and is a global that is not ours to change.
        stream.seek(0)
        try:
            return JpegImagePlugin.JpegImageFile(stream)
        except SyntaxError:
            raise ValueError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        stream.seek(4)
        if not stream.read(8).startswith(_HEIF_BRANDS):
            raise ValueError("it is empty, or in no known image format") from None
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnsupportedError(
            f"{path} is a HEIC image, which needs pillow-heif: pip install 'onert-train[heic]'"
        ) from None
    stream.seek(0)
    heif_file: Callable[[BinaryIO], ImageFile] = HeifImageFile
    return heif_file(stream)
