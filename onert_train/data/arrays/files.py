"""Reads arrays from .npy, .npz and IDX files, told apart by their content.

Large arrays stay in their files, or go to a temporary one if they are compressed. No user's file is mapped, since
writing it again would kill the process. Nothing is unpickled, and no
header is trusted: only the bytes that a file really holds take room.
"""

from __future__ import annotations

import io
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from onert_train.data.files import gunzipped
from onert_train.data.rows import SMALL_BYTES, FileRows, Rows
from onert_train.files.failures import reading
from onert_train.files.scratch import ScratchFile
from onert_train.files.zips import ZipReader, unsupported_reason
from onert_train.ir import DType, Shape
from onert_train.ir.errors import FileError

if TYPE_CHECKING:
    from zipfile import ZipInfo

_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ZIP_ENTRY_MAGIC = b"PK\x01\x02"
_LONGEST_HEADER = 1 << 14
_MAX_AXES = 16
_CHUNK = 1 << 20


class StoredArray(NamedTuple):
    """An array that is read only if it is wanted, so that a file's unrelated contents do no harm."""

    origin: str  # For messages: "x_train in mnist.npz".
    path: Path
    read: Callable[[], Rows]

    @property
    def identity(self) -> tuple[Path, str]:
        return self.path.resolve(), self.origin


class _Header(NamedTuple):
    dtype: DType
    shape: Shape
    order: Literal["C", "F"]
    length: int

    @property
    def data_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def stays_in_file(self) -> bool:
        return self.data_bytes > SMALL_BYTES and self.order == "C"


def list_arrays(path: Path) -> dict[str, StoredArray]:
    """Lists the members of an .npz by key, or any other file's one array under the file's name."""
    with reading(str(path)):
        if path.exists() and not path.is_file():
            raise FileError(
                f"{path} is not a regular file. Name a table, an image, or an .npy, .npz or IDX file."
            )
        with path.open("rb") as file:
            if not file.read(4).startswith(_ZIP_MAGICS):
                file.seek(0)
                _read_header(gunzipped(file), str(path))  # Or any other file would pass for one array.
                return {path.name: stored_array(path)}
            archive = ZipReader(file, path)
            for member in archive.members:
                # No checksum covers the directory, where damage could rename or hide an array.
                with nullcontext() if unsupported_reason(member) else archive.open(member):
                    if _ZIP_ENTRY_MAGIC in member.extra + member.comment:
                        raise ValueError("its directory does not match its contents")
    arrays: dict[str, StoredArray] = {}
    for member in (each for each in archive.members if not each.is_dir()):
        key = member.filename.removesuffix(".npy")
        if key in arrays:
            raise FileError(f"{path} holds two arrays named {key!r}. Save it again with one of them.")
        origin = f"{key} in {path.name}"
        arrays[key] = StoredArray(origin, path, partial(_read_member, path, member, origin))
    return arrays


def stored_array(path: Path) -> StoredArray:
    """Returns the array of an .npy or IDX file, gzipped or not."""
    return StoredArray(path.name, path, partial(_read_file, path))


def is_array_file(path: Path) -> bool:
    """Tells whether the file, gzipped or not, starts as an .npy or IDX file does."""
    with reading(str(path)), path.open("rb") as file:
        head = gunzipped(file).read(len(_NPY_MAGIC))
    return head.startswith(_NPY_MAGIC) or _is_idx(head)


def _is_idx(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES


def _read_file(path: Path) -> Rows:
    origin = str(path)
    with reading(origin), path.open("rb") as file:
        stream = gunzipped(file)
        header = _read_header(stream, origin)
        if stream is file:
            _check_size(header, path.stat().st_size - header.length, origin)
            if header.stays_in_file:
                return FileRows(file, header.length, header.dtype, header.shape, origin)
        return _copied(stream, header, origin)


def _read_member(path: Path, member: ZipInfo, origin: str) -> Rows:
    with reading(origin), path.open("rb") as file, (archive := ZipReader(file, path)).open(member) as stream:
        header = _read_header(stream, origin)
        if not header.stays_in_file or (start := archive.offset(member)) is None:
            return _copied(stream, header, origin)
        _check_size(header, member.file_size - header.length, origin)
        return FileRows(file, start + header.length, header.dtype, header.shape, origin)


def _copied(stream: IO[bytes], header: _Header, origin: str) -> Rows:
    stream.seek(header.length)
    file = ScratchFile(origin, header.data_bytes, SMALL_BYTES).extend(_chunks(stream, header.data_bytes))
    _check_size(header, file.nbytes, origin)
    if header.stays_in_file:
        return FileRows(file, 0, header.dtype, header.shape, origin)
    return file.mapped().view(header.dtype).reshape(header.shape, order=header.order)


def _chunks(stream: IO[bytes], expected: int) -> Iterator[bytes]:
    """Reads to the end, which checks the CRC, or until there is more than was expected."""
    while expected >= 0 and (chunk := stream.read(_CHUNK)):
        expected -= len(chunk)
        yield chunk


def _check_size(header: _Header, found: int, origin: str) -> None:
    promise = f"its header describes {header.dtype.name}{list(header.shape)}, or {header.data_bytes:,} bytes"
    if found < header.data_bytes:
        raise FileError(f"{origin} is cut short: {promise}, but {found:,} follow. Copy or save it again.")
    if found > header.data_bytes:
        raise FileError(
            f"{origin} is too long: {promise}, but more follow. "
            "If it holds several arrays, save them together with numpy.savez."
        )


def _read_header(stream: IO[bytes], origin: str) -> _Header:
    head = stream.read(_LONGEST_HEADER)
    if head.startswith(_NPY_MAGIC):
        header = _parse_npy_header(head, origin)
    elif _is_idx(head):
        rank = head[3]
        shape = struct.unpack_from(f">{rank}I", head, 4)
        header = _Header(np.dtype(_IDX_TYPES[head[2]]), shape, "C", 4 + 4 * rank)
    else:
        raise FileError(
            f"{origin} is in no known format: it {f'starts with {head[:24]!r}' if head else 'is empty'}. Give images, "
            "a table, a zip of them, or arrays as numpy.savez('data.npz', x=inputs, y=labels) writes them."
        )
    if header.dtype.kind not in "biufUS" or not header.dtype.itemsize:
        held = "pickled Python objects, which are never loaded" if header.dtype.hasobject else header.dtype
        raise FileError(
            f"{origin} holds {held}. Save it as a plain array of real numbers, with samples of one shape, "
            "or names of classes as numpy.array(names, dtype=str)."
        )
    if len(header.shape) > _MAX_AXES:
        raise FileError(
            f"{origin} has {len(header.shape)} axes, and the limit is {_MAX_AXES}. Copy or save it again."
        )
    if not header.shape or min(header.shape) < 1:
        raise FileError(f"{origin} has shape {list(header.shape)}, so it holds no samples.")
    return header


def _parse_npy_header(head: bytes, origin: str) -> _Header:
    stream = io.BytesIO(head)
    npy = np.lib.format
    try:
        major, _ = npy.read_magic(stream)
        # Version 3 differs from 2 only in the encoding of field names, and fields are refused anyway.
        parse = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0, 3: npy.read_array_header_2_0}
        with warnings.catch_warnings(action="ignore"):  # Of Python 2's spellings, which are read well.
            shape, is_fortran, dtype = parse[major](stream)
    except Exception:  # The header is a Python literal, and parsing one fails in many ways.
        raise FileError(f"{origin} has a damaged .npy header. Copy or save it again.") from None
    return _Header(dtype, tuple(map(int, shape)), "F" if is_fortran else "C", stream.tell())
