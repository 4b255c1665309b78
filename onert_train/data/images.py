"""Decodes and resizes image files, once, into a temporary file of 8-bit pixels."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from onert_train.data.layout import Layout
from onert_train.data.rows import FileRows, spooled
from onert_train.ir.errors import FileError, UnsupportedError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pbm",
)
# Pillow goes by content, and would otherwise hand PostScript under any name to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MAX_PIXELS = 1 << 27
_MAX_JPEG_PIXELS = 1 << 28  # Phones reach 200 million, and these are decoded at a fraction of their size.
_MAX_SIDE = (1 << 16) - 1
_TOO_LARGE = (
    f"it is larger than the limit of {_MAX_PIXELS:,} pixels ({_MAX_JPEG_PIXELS:,} for JPEG) "
    f"and {_MAX_SIDE:,} a side"
)
_MOST_THREADS = 4  # Each holds a whole photograph.
_FILES_PER_TASK = 8
_FAULTS_SHOWN = 10


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def read_images(paths: Sequence[str], layout: Layout, resize: str, origin: str) -> FileRows:
    """uint8[images, *layout.shape]. All the damaged files are reported together."""
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise UnsupportedError("reading images needs Pillow: pip install 'onert-train[images]'") from None
    from onert_train.data.quiet_pillow import quiet_pillow

    faults: list[str] = []
    with quiet_pillow():
        shape = (len(paths), *layout.shape)
        with spooled(_decoded(paths, layout, resize, faults), prod(shape), origin) as file:
            if not faults:
                return FileRows(file, 0, np.dtype(np.uint8), shape, origin)
    lines = [*faults[:_FAULTS_SHOWN], *(["..."] if len(faults) > _FAULTS_SHOWN else [])]
    raise FileError(
        f"{len(faults):,} of {len(paths):,} image(s) cannot be read. Remove them, or save them again:"
        + "".join(f"\n  {line}" for line in lines)
    )


def _decoded(paths: Sequence[str], layout: Layout, resize: str, faults: list[str]) -> Iterator[bytes]:
    from concurrent.futures import ThreadPoolExecutor

    # Small pictures take less time to decode than threads lose in taking turns at the interpreter.
    threads = min(os.cpu_count() or 1, _MOST_THREADS) if prod(layout.shape) > 1 << 13 else 1
    window = 2 * threads * _FILES_PER_TASK
    with ThreadPoolExecutor(threads, "onert_train decoder") as pool:
        for start in range(0, len(paths), window):
            tasks = [paths[at : at + _FILES_PER_TASK] for at in range(start, start + window, _FILES_PER_TASK)]
            for pixels, failed in pool.map(partial(_decode_several, layout, resize), tasks):
                faults += failed
                yield pixels


def _decode_several(layout: Layout, resize: str, paths: Sequence[str]) -> tuple[bytes, list[str]]:
    from PIL import UnidentifiedImageError

    pixels, faults = [], []
    for path in paths:
        try:
            pixels.append(_decode(path, layout, resize))
        except UnidentifiedImageError:
            faults.append(f"{path}: it is empty, or in no known image format")
        except MemoryError:
            faults.append(f"{path}: it is too large for the memory that is free")
        except Exception as error:  # Each decoder fails in its own ways.
            faults.append(f"{path}: {getattr(error, 'strerror', None) or error}")
    return b"".join(pixels), faults


def _decode(path: str, layout: Layout, resize: str) -> bytes:
    from PIL import ImageOps

    with _opened(path) as file:
        most = _MAX_JPEG_PIXELS if file.format in ("JPEG", "MPO") else _MAX_PIXELS
        if prod(file.size) > most or max(file.size) > _MAX_SIDE:
            raise ValueError(_TOO_LARGE)
        if file.format == "PNG":
            with _opened(path) as again:
                again.verify()  # Decoding skips the checksums of the pixels.
        # JPEG can decode at a fraction of its size. Twice what is needed leaves the result much the same.
        side = 2 * max(layout.height, layout.width)
        file.draft(None, (side, side))
        file.load()
        ImageOps.exif_transpose(file, in_place=True)
        image = _opaque(_in_8_bits(file)).convert("RGB" if layout.channels == 3 else "L")
    pixels = np.asarray(_resized(image, layout.width, layout.height, resize))
    return (pixels.transpose(2, 0, 1) if layout.is_channels_first and pixels.ndim == 3 else pixels).tobytes()


def _opened(path: str) -> ImageFile:
    from PIL import Image, JpegImagePlugin

    try:
        return Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError:
        # Pillow's own limit lies between our two, and is a global that is not ours to change.
        try:
            return JpegImagePlugin.JpegImageFile(path)
        except SyntaxError:
            raise ValueError(_TOO_LARGE) from None


def _in_8_bits(image: Image) -> Image:
    """Pillow's own conversion would clip 16-bit grey at 255."""
    from PIL.Image import fromarray

    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
        raise ValueError("its pixels are floats or 32-bit integers, whose range is unknown")
    return fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))


def _opaque(image: Image) -> Image:
    from PIL.Image import alpha_composite, new

    if image.mode not in ("RGBA", "LA", "PA") and "transparency" not in image.info:
        return image
    return alpha_composite(new("RGBA", image.size, "white"), image.convert("RGBA"))


def _resized(image: Image, width: int, height: int, resize: str) -> Image:
    from PIL import Image, ImageOps

    bilinear = Image.Resampling.BILINEAR
    if resize == "stretch":
        return image.resize((width, height), bilinear)
    if resize == "crop":
        return ImageOps.fit(image, (width, height), bilinear)
    ratio = min(width / image.width, height / image.height)
    inner = image.resize((max(1, round(image.width * ratio)), max(1, round(image.height * ratio))), bilinear)
    padded = Image.new(image.mode, (width, height))
    padded.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    return padded
