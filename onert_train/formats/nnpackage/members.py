"""The files of a package, by their names in it: those of a folder, or the members of a zip."""

from __future__ import annotations

import io
import os
import posixpath
import shutil
import stat
import struct
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

import numpy as np

from onert_train.files.scratch import mapped_copy
from onert_train.files.snapshots import map_file
from onert_train.ir import Array
from onert_train.ir.errors import Error, FileError, UnsupportedError

MANIFEST = "metadata/MANIFEST"
MAX_ARCHIVE_BYTES = 2**34  # Of the zip, and of all that is read from it together.
MAX_MEMBERS = 10_000

_MAX_LISTING_BYTES = 2**22
_CHUNK_BYTES = 2**20
_ENCRYPTED, _UTF8 = 0x1, 0x800  # Among a member's flags.
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and of the extra field.
_UNPACK = "Unpack it, and load the folder."


class BadName(Exception):
    """A name that is no path inside the package."""


def _leaves(name: str) -> BadName:
    return BadName(f"{name!r} must be a relative path that stays, links included, inside the package")


class Folder:
    kind = "folder"

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def names(self) -> list[str]:
        """Lists the files, apart from hidden ones and those of packages that were exported into this one."""
        found = []
        for folder, below, files in os.walk(self._root):
            below[:] = [x for x in below if x[0] != "." and not Path(folder, x, MANIFEST).exists()]
            found += [str(Path(folder, x).relative_to(self._root)) for x in files if x[0] != "."]
        return found

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        path = self._inside(name)
        try:
            return path.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return len(map_file(path))  # Which explains the fault.

    def read(self, name: str) -> Array:
        return map_file(self._inside(name))

    def _inside(self, name: str) -> Path:
        try:
            is_inside = Path(os.path.realpath(self._root / name)).is_relative_to(os.path.realpath(self._root))
        except ValueError:
            raise BadName(f"{name!r} is not a path") from None
        if not is_inside or Path(name).is_absolute():
            raise _leaves(name)
        return self._root / name


class Archive:
    """A member whose name leads out of the package is neither read nor listed."""

    kind = "zip"

    def __init__(self, path: Path, landmark: str) -> None:
        """The package starts where `landmark` is found: at the top, or one folder down."""
        self._path, self._data, self._allowance = path, map_file(path), MAX_ARCHIVE_BYTES
        if len(self._data) > MAX_ARCHIVE_BYTES:
            raise self._over_limit(f"has {len(self._data):,} bytes", MAX_ARCHIVE_BYTES)
        with self._blaming():
            self._zip = zipfile.ZipFile(_Stream(self._data, path))
        if len(members := self._zip.infolist()) > MAX_MEMBERS:
            raise self._over_limit(f"has {len(members):,} members", MAX_MEMBERS)
        self._members: dict[str, list[zipfile.ZipInfo]] = {}
        for member in members:
            self._members.setdefault(_plain(_name_of(member)), []).append(member)
        tops = [top for top, _, rest in (name.partition("/") for name in self._members) if rest == landmark]
        if landmark in self._members:
            tops = []
        if len(tops) > 1:
            raise FileError(f"{path} holds several packages, such as {tops[0]!r} and {tops[1]!r}. {_UNPACK}")
        self._top = f"{tops[0]}/" if tops else ""

    def names(self) -> list[str]:
        """Lists the files, apart from hidden ones."""
        files = [name for name, found in self._members.items() if not found[0].filename.endswith(("/", "\\"))]
        inside = [name.removeprefix(self._top) for name in files if name.startswith(self._top)]
        return [
            x
            for x in inside
            if not any(part.startswith((".", "__MACOSX")) or not part for part in x.split("/"))
        ]

    def size(self, name: str) -> int | None:
        """As declared. None if there is no such member."""
        member = self._member(name)
        return None if member is None else member.file_size

    def read(self, name: str) -> Array:
        """A view of the zip if the member is stored, and otherwise of an unnamed temporary file."""
        if (member := self._member(name)) is None:
            raise FileError(f"{self._path / name} does not exist. Make the zip again, with that file.")
        if obstacle := _obstacle(member):
            raise UnsupportedError(f"{self._path / name} is {obstacle}. {_UNPACK}")
        if not member.file_size:
            raise FileError(f"{self._path / name} is empty or a folder. Make the zip again.")
        self._allowance -= member.file_size
        if self._allowance < 0:
            total = MAX_ARCHIVE_BYTES - self._allowance
            raise self._over_limit(f"unpacks to at least {total:,} bytes", MAX_ARCHIVE_BYTES)
        return self._mapped(member) if member.compress_type == zipfile.ZIP_STORED else self._inflated(member)

    def _member(self, name: str) -> zipfile.ZipInfo | None:
        if (plain := _plain(name)).partition("/")[0] in ("", ".."):
            raise _leaves(name)
        found = self._members.get(self._top + plain, [])
        if len(found) > 1:
            raise FileError(f"{self._path} holds {len(found)} members named {name!r}. Make the zip again.")
        return found[0] if found else None

    def _mapped(self, member: zipfile.ZipInfo) -> Array:
        with self._blaming():
            self._zip.open(member).close()  # Checks the header.
            lengths = _LOCAL_HEADER.unpack_from(self._data.data, member.header_offset)
            start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
            content = self._data[start : start + member.file_size]
            if len(content) != member.file_size or zlib.crc32(content.data) != member.CRC:
                raise zipfile.BadZipFile(f"Bad CRC-32 for file {member.filename!r}")
        return content

    def _inflated(self, member: zipfile.ZipInfo) -> Array:
        if member.file_size <= _CHUNK_BYTES:  # Too small to be worth a disk, which may be read-only.
            return np.frombuffer(b"".join(self._chunks(member)), np.uint8)
        what = f"{member.filename!r} from {self._path}"
        with suppress(OSError):  # `mapped_copy` explains a folder that cannot be used.
            if member.file_size > (free := shutil.disk_usage(gettempdir()).free):
                raise FileError(
                    f"cannot unpack {what}: it takes {member.file_size:,} bytes, and {gettempdir()} has {free:,} free. "
                    "Set TMPDIR to a folder with room, or use a zip without compression."
                )
        return mapped_copy(self._chunks(member), what)

    def _chunks(self, member: zipfile.ZipInfo) -> Iterator[bytes]:
        """zipfile stops at the declared size, and checks the CRC there."""
        left = member.file_size
        with self._blaming(), self._zip.open(member) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                left -= len(chunk)
                yield chunk
            if left:
                raise zipfile.BadZipFile(f"{member.filename!r} is {left:,} bytes shorter than declared")

    def _over_limit(self, fact: str, limit: int) -> FileError:
        return FileError(f"{self._path} {fact}, and the limit for a zip is {limit:,}. {_UNPACK}")

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:  # On damage, zipfile raises errors of a dozen kinds.
            raise FileError(
                f"{self._path} is a damaged or incomplete zip ({error or type(error).__name__}). "
                "Copy or download it again."
            ) from None


class _Stream(io.BytesIO):
    """A mapping as a file, so that an archive holds nothing that must be closed."""

    def __init__(self, data: Array, path: Path) -> None:
        self._data, self._path, self._position = data, path, 0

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
                f"{self._path} has a list of members of {len(part):,} bytes, and the limit for a zip is "
                f"{_MAX_LISTING_BYTES:,}. {_UNPACK}"
            )
        self._position += len(part)
        return part.tobytes()


def _name_of(member: zipfile.ZipInfo) -> str:
    # macOS writes UTF-8 without saying so.
    with suppress(UnicodeError):
        if not member.flag_bits & _UTF8:
            return member.filename.encode("cp437").decode()
    return member.filename


def _plain(name: str) -> str:
    """Some Windows tools write backslashes, and macOS takes accents apart."""
    return posixpath.normpath(unicodedata.normalize("NFC", name.replace("\\", "/")))


def _obstacle(member: zipfile.ZipInfo) -> str:
    if member.flag_bits & _ENCRYPTED:
        return "encrypted"
    if stat.S_ISLNK(member.external_attr >> 16):
        return "a link"
    # zipfile puts no bound on what its other methods unpack at once.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return f"compressed by method {member.compress_type}, not by deflate"
    return ""
