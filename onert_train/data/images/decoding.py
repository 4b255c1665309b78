"""Decodes and resizes image files, once, into a temporary file of pixels."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf, prod
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from onert_train.data.folders.listing import Medium
from onert_train.data.rows import FileRows
from onert_train.data.view import ImageLayout
from onert_train.files.failures import reading
from onert_train.files.pages import PIECE
from onert_train.files.resident import (
    give_back,
    large_blocks_apart,
    limit_refused,
    present_limit,
    resident_bytes,
)
from onert_train.files.scratch import ScratchFile
from onert_train.ir import FLOAT32, Array, DType
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.progress import tracked
from onert_train.ir.text import size

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".hif"),
)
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
_MOST_THREADS = 4  # Each holds a whole photograph.
_FILES_PER_TASK = 8
_LARGE_IMAGE = 8 << 20  # In bytes to decode.
_FULL_16_BITS = 0xFFFF
ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 0x112, 0x102, 0x106  # TIFF and EXIF tags.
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
_LETTERBOX_GREY = 114  # As YOLO models are trained.
_FAINT = 176  # White strokes are never darker on white, even if their edges were blended with black.


class Decoding(NamedTuple):
    """What to make of each image."""

    layout: ImageLayout
    resize: str
    is_bgr: bool = False
    bit_depth: int | None = None  # Of 16-bit images that do not state theirs.
    keeps_values: bool = False  # 16-bit values stay as stored, instead of spanning 0 to 255.
    takes_floats: bool = True  # Else 16-bit values are rounded to 8 bits.


@dataclass
class Findings:
    faults: dict[int, str] = field(default_factory=dict)  # By the file's position. These have no row.
    peak: int | None = None  # The highest value in 16-bit images that do not state their depth.
    on_black: int = 0


class Frame(NamedTuple):
    """An image's size when it is upright, and the EXIF orientation that makes it so."""

    height: int
    width: int
    orientation: int


class _NeedsFloatsError(Exception):
    """An image has more levels than a byte holds."""


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


IMAGE = Medium(
    "image",
    is_image,
    r"|\.(dng|cr2|cr3|nef|arw|raf|orf|rw2|raw|jxl|jp2|j2k|svg|psd|tga|ico|pcx|exr|hdr|dcm|fits|mov|mp4|avi|mkv)",
    "JPEG or PNG",
)


def read_images(paths: Sequence[str], decoding: Decoding, origin: str) -> tuple[FileRows, Findings]:
    """Returns [images, *layout.shape] as uint8, or as float32 if any is 16-bit grey."""
    with warnings.catch_warnings():
        # Pillow warns of odd metadata and of sizes that today's cameras reach, and reads both well.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        try:
            return _Decoder(decoding, np.dtype(np.uint8)).read(paths, origin)
        except _NeedsFloatsError:
            return _Decoder(decoding, FLOAT32).read(paths, origin)


def read_frame(path: str) -> Frame:
    with warnings.catch_warnings(), reading(path), Path(path).open("rb") as stream:
        warnings.filterwarnings("ignore", module=r"PIL\.")
        file = opened(stream, path)
        orientation, (width, height) = _orientation(file), file.size
    return Frame(width, height, orientation) if orientation > 4 else Frame(height, width, orientation)


@dataclass(frozen=True)
class _Decoder:
    decoding: Decoding
    dtype: DType
    found: Findings = field(default_factory=Findings)

    def read(self, paths: Sequence[str], origin: str) -> tuple[FileRows, Findings]:
        shape = self.decoding.layout.shape
        file = ScratchFile(origin, len(paths) * prod(shape) * self.dtype.itemsize).extend(self._chunks(paths))
        return FileRows(
            file, 0, self.dtype, (len(paths) - len(self.found.faults), *shape), origin
        ), self.found

    def _chunks(self, paths: Sequence[str]) -> Iterator[bytes]:
        from concurrent.futures import ThreadPoolExecutor

        def decode(start: int) -> tuple[bytes, Findings]:
            own = replace(self, found=Findings())
            numbers = range(len(paths))[start : start + _FILES_PER_TASK]
            return b"".join(own.attempt(paths[number], number) for number in numbers), own.found

        # Small images take less time to decode than threads lose in taking turns at the interpreter.
        is_large = prod(self.decoding.layout.shape) > 1 << 13
        threads = min(os.cpu_count() or 1, _MOST_THREADS) if is_large else 1
        threads = _decoders_within_limit(paths, threads, self.decoding.layout)
        starts = range(0, len(paths), _FILES_PER_TASK)
        rounds = (starts[at : at + 2 * threads] for at in range(0, len(starts), 2 * threads))
        with large_blocks_apart(), ThreadPoolExecutor(threads, "onert_train decoder") as pool:
            for some in tracked(
                rounds, "decoding images", len(paths), lambda x: len(paths[x.start : x.stop])
            ):
                for pixels, found in pool.map(decode, some):
                    self.found.faults |= found.faults
                    self.found.on_black += found.on_black
                    self._note_peak(found.peak)
                    yield pixels

    def _note_peak(self, peak: int | None) -> None:
        if peak is not None:
            self.found.peak = max(peak, self.found.peak or 0)

    def attempt(self, path: str, number: int) -> bytes:
        try:
            # Given a name, Pillow would map the file, and then scramble a turned TIFF.
            with Path(path).open("rb") as stream:
                return self._decode(stream, path).tobytes()
        except (_NeedsFloatsError, UnsupportedError):
            raise
        except MemoryError:
            self.found.faults[number] = "it is too large for the memory that is free"
        except Exception as error:  # Each decoder fails in its own ways.
            self.found.faults[number] = str(getattr(error, "strerror", None) or error)
        return b""

    def _decode(self, stream: BinaryIO, path: str) -> Array:
        layout, file = self.decoding.layout, opened(stream, path)
        most = _MAX_JPEG_PIXELS if file.format in ("JPEG", "MPO") else _MAX_PIXELS
        if prod(file.size) > most or max(file.size) > _MAX_SIDE:
            raise ValueError(_TOO_LARGE)
        if file.format == "PNG":
            file.verify()  # Decoding skips the checksums of the pixels.
            file = opened(stream, path)
        _draft(file, layout)
        image = self._deep_grey(file) if file.mode.startswith(("I", "F")) else self._in_8_bits(file)
        image = _resized(upright(image, file), layout.width, layout.height, self.decoding.resize)
        pixels = np.atleast_3d(np.asarray(image))
        if image.mode == "F":
            pixels = (pixels if self.dtype == FLOAT32 else np.rint(pixels)).repeat(layout.channels, axis=2)
        pixels = (pixels[..., ::-1] if self.decoding.is_bgr else pixels).astype(self.dtype, copy=False)
        return pixels.transpose(2, 0, 1) if layout.is_channels_first else pixels

    def _in_8_bits(self, file: ImageFile) -> Image:
        mode = "RGB" if self.decoding.layout.channels == 3 else "L"
        is_cut = file.format in ("PNG", "TIFF") and any(";16" in str(tile.args) for tile in file.tile)
        if is_cut and (self.decoding.keeps_values or self.decoding.bit_depth not in (None, 16)):
            raise ValueError("of 16-bit colour only the upper 8 bits can be read. Save it in 8 bits")
        file.load()
        if is_cut:
            self._note_peak(257 * int(np.asarray(file.convert("RGB")).max()))
        if not file.has_transparency_data:
            return file if file.mode == mode else file.convert(mode)
        image = _opaque(file, "white").convert(mode)
        if np.asarray(image).min() >= _FAINT and np.asarray(file.convert("RGBA"))[..., 3].min() < 128:
            self.found.on_black += 1
            return _opaque(file, "black").convert(mode)
        return image

    def _deep_grey(self, file: ImageFile) -> Image:
        """Converts to floats from 0 to 255. Pillow's own conversion would clip the values at 255."""
        from PIL.Image import fromarray

        decoding, tags = self.decoding, getattr(file, "tag_v2", {})
        white = 4095 if tags.get(_BITS_PER_SAMPLE) == (12,) else None
        # Pillow stretches a PGM's own range, which is the decoder's last argument, to 16 bits.
        args = file.tile[0].args if file.format == "PPM" else None
        own_range = args[-1] if file.mode == "I" and isinstance(args, tuple) else None
        values = np.asarray(file)
        if file.mode == "F" or values.min() < 0 or values.max() > _FULL_16_BITS:
            raise ValueError("its pixels are floats or 32-bit integers, whose range is unknown")
        if decoding.takes_floats and self.dtype != FLOAT32:
            raise _NeedsFloatsError
        if own_range:
            values, white = np.rint(values * (own_range / _FULL_16_BITS)), own_range
        if tags.get(_PHOTOMETRIC) == 0:  # White is zero, which Pillow obeys only up to 8 bits.
            values = _FULL_16_BITS - values
        if white is None:
            white = (1 << (decoding.bit_depth or 16)) - 1
            if (peak := int(values.max())) > white:
                raise ValueError(
                    f"its values reach {peak:,}, more than `bit_depth={decoding.bit_depth}` holds"
                )
            self._note_peak(peak)
        return fromarray(values.astype(FLOAT32) / (1 if decoding.keeps_values else white / 255))


def _draft(file: ImageFile, layout: ImageLayout) -> None:
    """Has a JPEG decode at a fraction of its size. Twice what is needed leaves the result much the same."""
    side = 2 * max(layout.height, layout.width)
    file.draft(None, (side, side))


def _decoders_within_limit(paths: Sequence[str], most: int, layout: ImageLayout) -> int:
    """Counts the threads that the memory limit has room for, if each meets the largest image. There must be one."""
    if (limit := present_limit()) == inf or not paths:
        return most
    largest, path = max((_decoding_bytes(each, layout), each) for each in paths)
    # Each thread also has two tasks' results waiting, once in parts.
    need = largest + 3 * _FILES_PER_TASK * prod(layout.shape) + PIECE
    give_back()
    # Under a limit that is far too low, the step's refusal has the more useful figure.
    if (held := resident_bytes()) + need > limit and largest > _LARGE_IMAGE:
        raise limit_refused(
            int(limit), held + need, f"{path} takes {size(largest)} to decode. Save it smaller"
        )
    return max(min(most, int(limit - held) // need), 1)


def _decoding_bytes(path: str, layout: ImageLayout) -> int:
    """Bounds, from its header, the memory that decoding an image takes. Pillow has 4 bytes for a colour pixel."""
    with suppress(Exception), Path(path).open("rb") as stream:  # Decoding reports what is wrong with it.
        file = opened(stream, path)
        whole = prod(file.size)
        if whole > (_MAX_JPEG_PIXELS if file.format in ("JPEG", "MPO") else _MAX_PIXELS):
            return 0
        _draft(file, layout)
        is_plain = file.mode == ("RGB" if layout.channels == 3 else "L") and not file.has_transparency_data
        copies = 1 if is_plain else 5 if file.has_transparency_data or file.mode[0] in "IF" else 2
        # Asking a PNG for its orientation would decode it.
        is_turned = "exif" in file.info and _orientation(file) != 1
        copies += is_turned + 3 * (file.format not in ("JPEG", "MPO", "PNG", "BMP", "PPM", "GIF"))
        nbytes = 4 * (copies * prod(file.size) + max(file.size) * max(layout.height, layout.width))
        if file.info.get("progressive"):  # Every coefficient is held, in 2 bytes.
            samples = [across * down for _, across, down, _ in getattr(file, "layer", ())]
            nbytes += 2 * whole * sum(samples) // max(samples)
        return nbytes
    return 0


def opened(stream: BinaryIO, path: str) -> ImageFile:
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


def upright(image: Image, file: ImageFile) -> Image:
    """Applies the EXIF orientation. `ImageOps.exif_transpose` writes the other tags again, and fails on odd ones."""
    from PIL.Image import Transpose

    name = _TRANSPOSES.get(_orientation(file))
    return image.transpose(Transpose[name]) if name else image


def _orientation(file: ImageFile) -> int:
    with suppress(Exception):  # Viewers show an image whose EXIF block is beyond reading as it is stored.
        # Pillow turns a TIFF itself.
        if file.format != "TIFF" and (orientation := file.getexif().get(ORIENTATION, 1)) in _TRANSPOSES:
            return int(orientation)
    return 1


def _opaque(image: Image, ground: str) -> Image:
    from PIL.Image import alpha_composite, new

    return alpha_composite(new("RGBA", image.size, ground), image.convert("RGBA"))


def _resized(image: Image, width: int, height: int, resize: str) -> Image:
    from PIL import Image, ImageOps

    size, bilinear = (width, height), Image.Resampling.BILINEAR
    if resize == "stretch":
        return image.resize(size, bilinear)
    if resize == "crop":
        return ImageOps.fit(image, size, bilinear)
    ground = (_LETTERBOX_GREY if resize == "letterbox" else 0,) * len(image.getbands())
    return ImageOps.pad(image, size, bilinear, ground)
