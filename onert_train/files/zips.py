"""Reads zips in bounded memory, with errors that name the file."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from onert_train.files.failures import reading
from onert_train.files.scratch import ScratchFile
from onert_train.ir import Array
from onert_train.ir.errors import FileError

if TYPE_CHECKING:
    from zipfile import ZipInfo

_CHUNK_BYTES = 2**20
_MAX_LISTING_BYTES = 2**22
_ENCRYPTED, _UTF8 = 0x1, 0x800  # Among a member's flags.
_STORED, _DEFLATED = 0, 8
_DAMAGED = "a damaged or incomplete zip"


class ZipReader:
    """A zip in an open file or a uint8 array. The names of its `members` have slashes, whatever wrote them."""

    def __init__(self, source: IO[bytes] | Array, origin: Path | str) -> None:
        from zipfile import ZipFile

        self._source, self._origin = source, origin
        self._file = _ArrayFile(source, origin) if isinstance(source, np.ndarray) else source
        with reading(self._origin, _DAMAGED):
            self._zip = ZipFile(self._file)
        self.members = self._zip.infolist()
        for member in self.members:
            if not member.flag_bits & _UTF8:
                with suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so.
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/")
        self.nbytes = sum(member.file_size for member in self.members)  # Unpacked, as declared.

    @contextmanager
    def open(self, member: ZipInfo) -> Iterator[IO[bytes]]:
        """Opens a member. The stream stops at the declared size, and checks the CRC there."""
        self._require_supported(member)
        with reading(self._origin, _DAMAGED), self._zip.open(member) as stream:
            yield stream

    def chunks(self, member: ZipInfo) -> Iterator[bytes]:
        with self.open(member) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk
            if left := member.file_size - stream.tell():
                raise ValueError(f"{member.filename!r} is {left:,} bytes shorter than declared")

    def offset(self, member: ZipInfo) -> int | None:
        """Checks an uncompressed member and returns where its content starts. Returns None for any other."""
        if member.compress_type != _STORED or not member.compress_size == member.file_size > 0:
            return None
        return -sum(map(len, self.chunks(member))) + self._file.tell()

    def read(self, member: ZipInfo) -> Array:
        """Returns a member's bytes: a view of the zip's array if possible, and else a copy that takes little memory."""
        if isinstance(self._source, np.ndarray) and (start := self.offset(member)) is not None:
            return self._source[start : start + member.file_size]
        what = f"{member.filename!r} from {self._origin}"
        return ScratchFile(what, member.file_size, _CHUNK_BYTES).extend(self.chunks(member)).mapped()

    def extract(self, member: ZipInfo, folder: Path) -> str:
        """Unpacks a member and returns its path, which is inside the folder and is no link."""
        self._require_supported(member)
        with reading(self._origin, _DAMAGED):
            return self._zip.extract(member, folder)

    def _require_supported(self, member: ZipInfo) -> None:
        if reason := unsupported_reason(member):
            raise FileError(f"{member.filename!r} in {self._origin} is {reason}. Unpack it first.")


def unsupported_reason(member: ZipInfo) -> str:
    if member.flag_bits & _ENCRYPTED:
        return "encrypted with a password"
    # zipfile would unpack a block of bzip2 or LZMA whole, into any amount of memory.
    if member.compress_type not in (_STORED, _DEFLATED):
        return f"compressed by method {member.compress_type}, not by deflate"
    return ""


class _ArrayFile(io.BytesIO):
    """An array as a file, without the copy that BytesIO makes."""

    def __init__(self, data: Array, origin: Path | str) -> None:
        self._data, self._origin, self._position = data, origin, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("an offset lies before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        part = self._data[self._position :][: None if size is None or size < 0 else size]
        # zipfile reads the list of members at once, and parses it all before they can be counted.
        if len(part) > _MAX_LISTING_BYTES:
            raise FileError(
                f"{self._origin} has a list of members of {len(part):,} bytes, and the limit for a zip is "
                f"{_MAX_LISTING_BYTES:,}. Unpack it, and load the folder."
            )
        self._position += len(part)
        return part.tobytes()
