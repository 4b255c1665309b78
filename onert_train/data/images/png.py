"""Checks, reads and writes PNG files a few rows at a time. Pillow holds all of an image's pixels at once."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator
from copy import copy
from io import BytesIO
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from onert_train.ir import Array
from onert_train.ir.types import ceil_div

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">IIBBBBB")  # Width, height, depth, colour type, compression, filtering, interlacing.
_GREY, _RGB, _PALETTE = 0, 2, 3
_CHANNELS = {_GREY: 1, _RGB: 3, _PALETTE: 1, 4: 2, 6: 4}
# Each pass of an interlaced image: its first row and column, and the steps between its rows and its columns.
_ADAM7 = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))
_METADATA, _MOST_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt"), 1 << 20
_PIECE = 1 << 16
_TRUNCATED = "the file is truncated"


def _read(stream: BinaryIO, nbytes: int) -> bytes:
    if len(data := stream.read(nbytes)) < nbytes:
        raise ValueError(_TRUNCATED)
    return data


def _chunk(kind: bytes, data: bytes = b"") -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def verified_metadata(stream: BinaryIO, file: ImageFile) -> dict[Any, Any]:
    """Checks the checksums that decoding skips, and returns the metadata, some of which may follow the pixels."""
    from PIL.PngImagePlugin import PngImageFile

    if not file.tile:
        raise ValueError("it has no pixels")
    stream.seek(file.tile[0].offset - 8)
    late = bytearray()
    while (head := _read(stream, 8))[4:] != b"IEND":
        length, kind = struct.unpack(">I4s", head)
        checksum, is_kept = zlib.crc32(kind), kind in _METADATA and len(late) + length < _MOST_METADATA
        pieces = [_read(stream, length)] if is_kept else None
        for piece in pieces or (_read(stream, min(_PIECE, length - at)) for at in range(0, length, _PIECE)):
            checksum = zlib.crc32(piece, checksum)
        if int.from_bytes(_read(stream, 4)) != checksum:
            raise ValueError("it is damaged: a checksum does not match")
        late += _chunk(kind, pieces[0]) if pieces else b""
    if not late:
        return file.info
    header = _chunk(b"IHDR", _HEADER.pack(1, 1, 8, _GREY, 0, 0, 0))
    return file.info | PngImageFile(BytesIO(_SIGNATURE + header + late + _chunk(b"IDAT"))).info


class _Inflater:
    """A position in the pixels' one zlib stream, which runs through many chunks."""

    def __init__(self, stream: BinaryIO, first_chunk: int) -> None:
        self._stream, self._position, self._left = stream, first_chunk - 4, 0
        self.zlib = zlib.decompressobj()

    def fork(self) -> _Inflater:
        other = copy(self)
        other.zlib = self.zlib.copy()
        return other

    def read(self, nbytes: int) -> bytes:
        parts, compressed = [], self.zlib.unconsumed_tail
        while True:
            parts.append(self.zlib.decompress(compressed, nbytes))
            if not (nbytes := nbytes - len(parts[-1])):
                return b"".join(parts)
            compressed = self._compressed()

    def _compressed(self) -> bytes:
        self._stream.seek(self._position)
        while not self._left:
            _, self._left, kind = struct.unpack(">II4s", _read(self._stream, 12))
            if kind != b"IDAT":
                raise ValueError(_TRUNCATED)
        if self.zlib.eof:
            raise ValueError(_TRUNCATED)
        data = _read(self._stream, min(self._left, _PIECE))
        self._position, self._left = self._stream.tell(), self._left - len(data)
        return data


class _Pass:
    """Reads the rows of an image, or of one of the seven smaller images that an interlaced one consists of."""

    def __init__(self, inflater: _Inflater, width: int, bits: int) -> None:
        self._inflater, self._width, self._bits = inflater, width, bits
        self.row_bytes = 1 + ceil_div(width * bits, 8)  # The first names the row's filter.
        self._previous = b""

    def read(self, rows: int) -> Array:
        """Returns [rows, width, bytes], or bits where a pixel has less than a byte."""
        from PIL.Image import frombytes

        data, step = (
            np.frombuffer(self._inflater.read(rows * self.row_bytes), np.uint8),
            ceil_div(self._bits, 8),
        )
        data = data.reshape(rows, -1)
        if step > 4:  # Of 16-bit colour Pillow keeps the upper bytes, which no filter mixes with the lower.
            data, step = np.hstack([data[:, :1], data[:, 1::2]]), step // 2
        # Pillow undoes the filters, given the row above, in any mode that has as many bytes to a pixel.
        mode, length = ("L", "LA", "RGB", "RGBA")[step - 1], data.shape[1] - 1
        stored = zlib.compress(b"\0" + self._previous.ljust(length, b"\0") + data.tobytes(), 0)
        raw = frombytes(mode, (length // step, rows + 1), stored, "zip", mode).tobytes()
        self._previous, data = raw[-length:], np.frombuffer(raw, np.uint8)[length:].reshape(rows, length)
        if self._bits < 8:
            data = np.unpackbits(data, axis=1, count=self._width * self._bits)
        return data.reshape(rows, self._width, -1)


def _header(stream: BinaryIO, end: int) -> tuple[int, ...]:
    """Reads the header wherever it lies before `end`, as Pillow does, which has checked its sizes."""
    found, position = [], len(_SIGNATURE)
    while position < end:
        stream.seek(position)
        length, kind = struct.unpack(">I4s", _read(stream, 8))
        if kind == b"IHDR":
            found.append(_HEADER.unpack(_read(stream, _HEADER.size)))
        position += length + 12
    if len(set(found)) != 1:
        raise ValueError("it is damaged: its headers disagree")
    return found[0]


def strips(stream: BinaryIO, file: ImageFile, rows: int) -> Iterator[Image]:
    """Yields what Pillow would load, so many rows at a time. That must be a multiple of 8."""
    from PIL.Image import frombytes

    width, height, depth, colour, _, _, is_interlaced = _header(stream, file.tile[0].offset - 8)
    bits, inflater = depth * _CHANNELS[colour], _Inflater(stream, file.tile[0].offset - 8)
    passes: list[tuple[_Pass, slice, slice]] = []
    for top, left, down, across in _ADAM7 if is_interlaced else [(0, 0, 1, 1)]:
        if top < height and left < width:
            for _ in range(height)[passes[-1][1]] if passes else ():  # The passes follow each other.
                inflater.read(passes[-1][0].row_bytes)
            own = _Pass(inflater.fork(), ceil_div(width - left, across), bits)
            passes.append((own, slice(top, None, down), slice(left, None, across)))
    stored_mode = file.mode if bits > 32 else file.tile[0].args
    for top in range(0, height, rows):
        units = bits if bits < 8 else bits // (16 if bits > 32 else 8)
        pixels = np.empty((min(rows, height - top), width, units), np.uint8)
        for own, its_rows, its_columns in passes:
            if len(part := pixels[its_rows, its_columns]):
                part[...] = own.read(len(part))
        data = np.packbits(pixels.reshape(len(pixels), -1), axis=1) if bits < 8 else pixels
        strip = frombytes(file.mode, (width, len(pixels)), data.tobytes(), "raw", stored_mode)
        if file.mode == "P" and file.palette:
            strip.putpalette(file.palette.palette)
        strip.info = file.info
        yield strip


def encoded(rows: Iterable[Array], palette: Array | None = None) -> bytes:
    """Writes rows of RGB bytes, of grey in 8 or 16 bits, or of indices into a palette."""
    deflater, data, height = zlib.compressobj(), bytearray(), 0
    for row in rows:
        data += deflater.compress(b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes())
        height += 1
    colour = _RGB if row.ndim > 1 else _GREY if palette is None else _PALETTE
    header = _chunk(b"IHDR", _HEADER.pack(len(row), height, 8 * row.itemsize, colour, 0, 0, 0))
    colours = b"" if palette is None else _chunk(b"PLTE", palette.astype(np.uint8).tobytes())
    return _SIGNATURE + header + colours + _chunk(b"IDAT", bytes(data) + deflater.flush()) + _chunk(b"IEND")
