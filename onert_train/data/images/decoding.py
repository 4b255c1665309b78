"""Decodes and resizes image files, once, into a temporary file of pixels."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf, prod
from threading import Condition
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onert_train.data.folders.listing import Medium
from onert_train.data.images.file import ImageFileInStrips, Strips, open_image, without_pillow_warnings
from onert_train.data.images.resizing import resized
from onert_train.data.rows import FileRows
from onert_train.data.view import ImageLayout
from onert_train.files.resident import (
    anonymous_bytes,
    evict_libraries,
    give_back,
    large_blocks_apart,
    postpone_refusal,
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

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".hif"),
)
_MOST_THREADS = 4  # Each may hold a whole photograph.
_FILES_PER_TASK, _BYTES_PER_TASK, _TASKS_PER_THREAD = 8, 1 << 18, 2
_SMALL_BYTES = 8 << 20  # To decode. The step that follows needs more, so this much is never refused.
_CODEC_BYTES = 12 << 20  # The code that decoding brings in, the threads' stacks, and holes in the heap.
_RUNNING_BYTES = 11 << 20  # All the code that one decoder runs, with the interpreter's.
_FULL_16_BITS = 0xFFFF
_BITS_PER_SAMPLE, _PHOTOMETRIC = 0x102, 0x106  # TIFF tags.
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


class Room:
    """The memory that the process's limit leaves to decoders. Images wait their turn for it."""

    def __init__(self, reserved: int = 0) -> None:
        self._limit, self._held, self._least_held = (
            present_limit(),
            reserved + _CODEC_BYTES,
            reserved + _RUNNING_BYTES,
        )
        if self._limit < inf:
            import PIL.Image  # noqa: F401 (it counts as held)

            give_back()
            self._held += resident_bytes()
            self._least_held += anonymous_bytes()
        self._taken, self._changed = 0, Condition()
        self.largest = 0, ""  # The bytes and the path of the largest image that does not fit.

    def admits(self, nbytes: int, path: str) -> bool:
        if nbytes <= max(self._limit - self._least_held, _SMALL_BYTES):
            return True
        with self._changed:
            self.largest = max(self.largest, (nbytes, path))
        return False

    @contextmanager
    def taking(self, nbytes: int) -> Iterator[None]:
        shared = self._limit - self._held
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + nbytes <= shared)
            self._taken += nbytes
        if nbytes > max(shared, _SMALL_BYTES):  # It runs alone, in the place of code that it does not use.
            give_back(collects=False)
            evict_libraries()
        try:
            yield
        finally:
            with self._changed:
                self._taken -= nbytes
                self._changed.notify_all()

    def postpone_any_refusal(self) -> None:
        nbytes, path = self.largest
        if nbytes:
            cause = f"{path} takes {size(nbytes)} to decode. Save it smaller, or as a PNG or a baseline JPEG"
            postpone_refusal(self._least_held + nbytes, cause)


def read_images(paths: Sequence[str], decoding: Decoding, origin: str) -> tuple[FileRows, Findings]:
    """Returns [images, *layout.shape] as uint8, or as float32 if any is 16-bit grey."""
    with without_pillow_warnings():
        try:
            return _Decoder(decoding, np.dtype(np.uint8)).read(paths, origin)
        except _NeedsFloatsError:
            return _Decoder(decoding, FLOAT32).read(paths, origin)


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

        values = prod(self.decoding.layout.shape)
        # Small images take less time to decode than threads lose in taking turns at the interpreter.
        threads = min(os.cpu_count() or 1, _MOST_THREADS) if values > 1 << 13 else 1
        files = min(max(_BYTES_PER_TASK // values, 1), _FILES_PER_TASK)
        ahead, numbers = _TASKS_PER_THREAD * threads, range(len(paths))
        room = Room((ahead + 1) * files * values * self.dtype.itemsize)

        def decode(start: int) -> tuple[bytes, Findings]:
            own = replace(self, found=Findings())
            return b"".join(own.attempt(paths[x], x, room) for x in numbers[start : start + files]), own.found

        with large_blocks_apart(), ThreadPoolExecutor(threads, "onert_train decoder") as pool:
            starts = numbers[::files]
            tasks = deque(pool.submit(decode, start) for start in starts[:ahead])
            for start in tracked(
                starts, "decoding images", len(paths), lambda at: len(numbers[at : at + files])
            ):
                pixels, found = tasks.popleft().result()
                if (following := start + ahead * files) < len(paths):
                    tasks.append(pool.submit(decode, following))
                self.found.faults |= found.faults
                self.found.on_black += found.on_black
                self._note_peak(found.peak)
                yield pixels
        room.postpone_any_refusal()

    def _note_peak(self, peak: int | None) -> None:
        if peak is not None:
            self.found.peak = max(peak, self.found.peak or 0)

    def attempt(self, path: str, number: int, room: Room) -> bytes:
        layout = self.decoding.layout
        try:
            with open_image(path) as image:
                image.draft(max(layout.height, layout.width))
                nbytes = image.peak_bytes(layout.height, layout.width)
                if not room.admits(nbytes, path):
                    # The job is bound to be refused. It goes on only to learn what its step needs too.
                    noise = np.random.default_rng(number).integers(256, size=layout.shape, dtype=np.uint8)
                    return noise.astype(self.dtype).tobytes()
                with room.taking(nbytes), closing(image.file):
                    return self._decode(image).tobytes()
        except (_NeedsFloatsError, UnsupportedError):
            raise
        except MemoryError:
            self.found.faults[number] = "it is too large for the memory that is free"
        except Exception as error:  # Each decoder fails in its own ways.
            self.found.faults[number] = str(getattr(error, "strerror", None) or error)
        return b""

    def _decode(self, source: ImageFileInStrips) -> Array:
        layout, is_deep = self.decoding.layout, source.file.mode.startswith(("I", "F"))
        fit = partial(
            resized, frame=source.frame, height=layout.height, width=layout.width, resize=self.decoding.resize
        )
        if is_deep:
            image = fit(self._deep_grey(source))
        elif source.file.has_transparency_data:
            image = self._on_a_ground(source, fit)
        else:
            image = fit((top, self._converted(strip)) for top, strip in self._in_8_bits(source))
        pixels = np.atleast_3d(np.asarray(image))
        if is_deep:
            pixels = (pixels if self.dtype == FLOAT32 else np.rint(pixels)).repeat(layout.channels, axis=2)
        pixels = (pixels[..., ::-1] if self.decoding.is_bgr else pixels).astype(self.dtype, copy=False)
        return pixels.transpose(2, 0, 1) if layout.is_channels_first else pixels

    def _converted(self, strip: Image) -> Image:
        mode = "RGB" if self.decoding.layout.channels == 3 else "L"
        return strip if strip.mode == mode else strip.convert(mode)

    def _in_8_bits(self, source: ImageFileInStrips) -> Strips:
        file = source.file
        is_cut = file.format in ("PNG", "TIFF") and any(";16" in str(tile.args) for tile in file.tile)
        if is_cut and (self.decoding.keeps_values or self.decoding.bit_depth not in (None, 16)):
            raise ValueError("of 16-bit colour only the upper 8 bits can be read. Save it in 8 bits")
        for top, strip in source.strips():
            if is_cut:
                self._note_peak(257 * int(np.asarray(strip.convert("RGB")).max()))
            yield top, strip

    def _on_a_ground(self, source: ImageFileInStrips, fit: Callable[[Strips], Image]) -> Image:
        """Lays an image with transparency on white, unless that leaves nothing to see."""
        from PIL.Image import alpha_composite, new

        is_faint, is_see_through = True, False

        def on(ground: str) -> Strips:
            nonlocal is_faint, is_see_through
            for top, strip in self._in_8_bits(source):
                strip = strip.convert("RGBA")
                opaque = self._converted(alpha_composite(new("RGBA", strip.size, ground), strip))
                is_faint = is_faint and np.asarray(opaque).min() >= _FAINT
                is_see_through = is_faint and (is_see_through or np.asarray(strip)[..., 3].min() < 128)
                yield top, opaque

        image = fit(on("white"))
        if not is_see_through:
            return image
        self.found.on_black += 1
        return fit(on("black"))

    def _deep_grey(self, source: ImageFileInStrips) -> Strips:
        """Converts to floats from 0 to 255. Pillow's own conversion would clip the values at 255."""
        from PIL.Image import fromarray

        decoding, file, tags = self.decoding, source.file, getattr(source.file, "tag_v2", {})
        # Pillow stretches a PGM's own range, which is the decoder's last argument, to 16 bits.
        args = file.tile[0].args if file.format == "PPM" else None
        own_range = args[-1] if file.mode == "I" and isinstance(args, tuple) else None
        stated = own_range or (4095 if tags.get(_BITS_PER_SAMPLE) == (12,) else None)
        white, peak = stated or (1 << (decoding.bit_depth or 16)) - 1, 0
        for top, strip in source.strips():
            values = np.asarray(strip)
            if file.mode == "F" or values.min() < 0 or values.max() > _FULL_16_BITS:
                raise ValueError("its pixels are floats or 32-bit integers, whose range is unknown")
            if decoding.takes_floats and self.dtype != FLOAT32:
                raise _NeedsFloatsError
            if own_range:
                values = np.rint(values * (own_range / _FULL_16_BITS))
            if tags.get(_PHOTOMETRIC) == 0:  # White is zero, which Pillow obeys only up to 8 bits.
                values = _FULL_16_BITS - values
            peak = max(peak, int(values.max()))
            yield top, fromarray(values.astype(FLOAT32) / (1 if decoding.keeps_values else white / 255))
        if not stated:
            if peak > white:
                raise ValueError(
                    f"its values reach {peak:,}, more than `bit_depth={decoding.bit_depth}` holds"
                )
            self._note_peak(peak)
