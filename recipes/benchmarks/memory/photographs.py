"""A folder of 12-megapixel images, one of each kind that cameras and editors save."""

from __future__ import annotations

import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

SIZE = 4032, 3024
_ADAM7 = (0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)


def write_folder(folder: Path, classes: int) -> None:
    """Deals twelve images out to a folder for each class."""
    random, turned = np.random.default_rng(0), Image.Exif()
    turned[0x112] = 6
    paths = (folder / str(number % classes) / str(number) for number in range(12))

    def path(suffix: str) -> Path:
        (found := next(paths)).parent.mkdir(parents=True, exist_ok=True)
        return found.with_suffix(suffix)

    def blocks(mode: str) -> Image.Image:
        small = Image.fromarray(random.integers(0, 256, (30, 40, 4), np.uint8)).convert(mode)
        return small.resize(SIZE, Image.Resampling.NEAREST)

    blocks("RGB").save(path(".jpg"))
    blocks("RGB").save(path(".jpg"), subsampling="4:4:4", exif=turned)
    blocks("RGB").save(path(".jpg"), progressive=True, exif=turned)
    blocks("RGB").save(path(".jpg"), progressive=True, subsampling="4:4:4", exif=turned)
    for mode in "RGB", "RGBA", "P":
        blocks(mode).save(path(".png"), compress_level=1)
    blocks("RGBA").save(path(".png"), compress_level=1, exif=turned)
    Image.fromarray(np.asarray(blocks("L")) * np.uint16(257)).save(path(".png"), compress_level=1)
    for depth, is_interlaced in (16, False), (8, True), (16, True):
        path(".png").write_bytes(_rgb_png(np.asarray(blocks("RGB")), depth, is_interlaced))


def _rgb_png(pixels: np.ndarray, depth: int, is_interlaced: bool) -> bytes:
    """Pillow writes neither interlacing nor 16-bit colour."""
    deflater = zlib.compressobj(1)
    rows = (
        deflater.compress(b"\0" + (row.astype(np.uint16) * 257 if depth == 16 else row).tobytes())
        for top, left, down, across in (_ADAM7 if is_interlaced else [(0, 0, 1, 1)])
        for row in pixels[top::down, left::across]
    )
    header = b"IHDR" + struct.pack(">IIBBBBB", *SIZE, depth, 2, 0, 0, is_interlaced)
    chunks = header, b"IDAT" + b"".join(rows) + deflater.flush(), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
