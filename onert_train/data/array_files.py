"""Reads arrays from .npy, .npz and IDX files, told apart by their content.

Arrays stay in their files, and large compressed ones go to a temporary file. Nothing is unpickled, and no
header is trusted: only the bytes that a file really holds take room.
"""

from __future__ import annotations

import io
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, NamedTuple, cast

import numpy as np

from onert_train.data.rows import SMALL_BYTES, FileRows, Rows, spooled
from onert_train.ir import DType, Shape
from onert_train.ir.errors import FileError

if TYPE_CHECKING:
    from zipfile import ZipInfo

_NPY_MAGIC = b"\x93NUMPY"
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# A member's local header: 26 bytes that the directory repeats, then the lengths of its name and extra field.
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
_ZIP_ENTRY_MAGIC = b"PK\x01\x02"
_ZIP_UTF8_FLAG = 1 << 11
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


def list_arrays(path: Path) -> dict[str, StoredArray]:
    """The members of an .npz by key, or any other file's one array under the file's name."""
    with _reading(str(path)):
        if path.exists() and not path.is_file():
            raise FileError(
                f"{path} is not a regular file. Name a table, an image, or an .npy, .npz or IDX file."
            )
        with path.open("rb") as file:
            if not file.read(4).startswith(_ZIP_MAGICS):
                return {path.name: stored_array(path)}

        import zipfile

        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                _check_entry(file, member)
            members = [member for member in archive.infolist() if not member.is_dir()]
    arrays: dict[str, StoredArray] = {}
    for member in members:
        key = member.filename.removesuffix(".npy")
        if key in arrays:
            raise FileError(f"{path} holds two arrays named {key!r}. Save it again with one of them.")
        origin = f"{key} in {path.name}"
        arrays[key] = StoredArray(origin, path, partial(_read_member, path, member, origin))
    return arrays


def stored_array(path: Path) -> StoredArray:
    """The array of an .npy or IDX file, gzipped or not."""
    return StoredArray(path.name, path, partial(_read_file, path))


def is_array_file(path: Path) -> bool:
    """Whether the file starts as an .npy or IDX file does, or is gzipped."""
    with _reading(str(path)), path.open("rb") as file:
        head = file.read(len(_NPY_MAGIC))
    return head.startswith((_NPY_MAGIC, _GZIP_MAGIC)) or _is_idx(head)


def _check_entry(file: IO[bytes], member: ZipInfo) -> None:
    """No checksum covers a zip's directory, where damage could rename or hide the arrays to train on."""
    file.seek(member.header_offset)
    length, _ = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
    name = file.read(length).decode("utf-8" if member.flag_bits & _ZIP_UTF8_FLAG else "cp437")
    if name != member.orig_filename or _ZIP_ENTRY_MAGIC in member.extra + member.comment:
        raise ValueError("its directory does not match its contents")


def _is_idx(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES


def _read_file(path: Path) -> Rows:
    origin = str(path)
    with _reading(origin), path.open("rb") as file:
        compressed = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        if not compressed:
            return _in_file(file, 0, path.stat().st_size, _read_header(file, origin), origin)

        import gzip

        with gzip.GzipFile(fileobj=file) as stream:
            return _inflate(cast(IO[bytes], stream), origin)


def _read_member(path: Path, member: ZipInfo, origin: str) -> Rows:
    import zipfile

    # zipfile would unpack a block of bzip2 or LZMA whole, into any amount of memory.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileError(
            f"{origin} is damaged, or compressed in a way that NumPy does not use. "
            "Unpack the archive, or save it again with numpy.savez_compressed."
        )
    with _reading(origin):
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            if member.compress_type != zipfile.ZIP_STORED:
                return _inflate(stream, origin)
            header = _read_header(stream, origin)
            # Reading to the end checks the CRC, which reading rows later would skip.
            while stream.read(_CHUNK):
                pass
            size = stream.tell()
        with path.open("rb") as file:
            file.seek(member.header_offset)
            lengths = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
            return _in_file(file, file.tell() + sum(lengths), size, header, origin)


def _in_file(file: IO[bytes], start: int, size: int, header: _Header, origin: str) -> Rows:
    _check_size(header, size - header.length, origin)
    start += header.length
    if header.data_bytes > SMALL_BYTES and header.order == "C":
        return FileRows(file, start, header.dtype, header.shape, origin)
    return np.asarray(np.memmap(file, header.dtype, "r", start, header.shape, header.order))


def _inflate(stream: IO[bytes], origin: str) -> Rows:
    header = _read_header(stream, origin)
    stream.seek(header.length)
    if header.data_bytes > SMALL_BYTES:
        with spooled(_chunks(stream, header.data_bytes), header.data_bytes, origin) as file:
            return _in_file(file, 0, file.tell(), header._replace(length=0), origin)
    data = b"".join(_chunks(stream, header.data_bytes))
    _check_size(header, len(data), origin)
    return np.frombuffer(data, header.dtype).reshape(header.shape, order=header.order)


def _chunks(stream: IO[bytes], expected: int) -> Iterator[bytes]:
    """Up to the end, which checks the CRC, or until there is more than was expected."""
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
            f"{origin} {_describe_unknown(head)}. Arrays must be in .npy, .npz or IDX files; "
            "numpy.savez('data.npz', x=inputs, y=labels) writes one."
        )
    if header.dtype.kind not in "biuf":
        held = {"O": "pickled Python objects, which are never loaded", "U": "text", "S": "text"}
        raise FileError(
            f"{origin} holds {held.get(header.dtype.kind, f'{header.dtype} values')}. Save it as a plain "
            "array of real numbers, with samples of one shape and classes as numbers from 0."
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


def _describe_unknown(head: bytes) -> str:
    if not head:
        return "is empty"
    if head.startswith(_ZIP_MAGICS):
        return "is an archive that must be unpacked, or named itself"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, which `git lfs pull` replaces with the data"
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "is a Python pickle, which is never loaded because it can run code"
    return f"is in no known format: it starts with {head[:16]!r}"


@contextmanager
def _reading(origin: str) -> Iterator[None]:
    """Turns the ways in which the system and the decompressors fail into errors that name the file."""
    try:
        yield
    except (FileError, MemoryError):
        raise
    except Exception as error:  # zipfile, gzip, zlib, bz2 and lzma share no narrower base.
        if isinstance(error, OSError) and error.strerror:
            raise FileError(f"cannot read {origin}: {error.strerror}") from None
        raise FileError(f"{origin} is damaged or cut short ({error}). Copy or save it again.") from None
