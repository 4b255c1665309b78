"""Reads the files of a package, which is a folder or a zip, and writes them again around a tuned model."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import stat
import unicodedata
import zipfile
from collections.abc import Callable
from pathlib import Path
from zipfile import ZipFile, ZipInfo

from onert_train.files.atomic import replacing, staged_file
from onert_train.files.pages import in_pieces
from onert_train.files.snapshots import map_file
from onert_train.files.zips import ZipReader, unsupported_reason
from onert_train.formats.registry import SUFFIXES
from onert_train.ir import Array
from onert_train.ir.errors import FileError, UnsupportedError

MANIFEST = "metadata/MANIFEST"
MAX_ARCHIVE_BYTES = 2**34  # Of the zip, and of all that is read from it together.
MAX_MEMBERS = 10_000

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
        """Returns the size in bytes, or None if there is no such file."""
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

    def __init__(self, path: Path) -> None:
        """Opens the package that starts where the manifest is: at the top, or one folder down."""
        self._path, self._allowance = path, MAX_ARCHIVE_BYTES
        if len(data := map_file(path)) > MAX_ARCHIVE_BYTES:
            raise self._over_limit(f"has {len(data):,} bytes", MAX_ARCHIVE_BYTES)
        self._zip = ZipReader(data, path)
        if len(members := self._zip.members) > MAX_MEMBERS:
            raise self._over_limit(f"has {len(members):,} members", MAX_MEMBERS)
        self._members: dict[str, list[zipfile.ZipInfo]] = {}
        for member in members:
            self._members.setdefault(_plain(member.filename), []).append(member)
        tops = [top for top, _, rest in (name.partition("/") for name in self._members) if rest == MANIFEST]
        if MANIFEST in self._members:
            tops = []
        if len(tops) > 1:
            raise FileError(f"{path} holds several packages, such as {tops[0]!r} and {tops[1]!r}. {_UNPACK}")
        self._top = f"{tops[0]}/" if tops else ""

    def names(self) -> list[str]:
        """Lists the files, apart from hidden ones."""
        files = [name for name, found in self._members.items() if not found[0].filename.endswith("/")]
        inside = [name.removeprefix(self._top) for name in files if name.startswith(self._top)]
        return [x for x in inside if not re.search(r"(^|/)(\.|__MACOSX|/|\Z)", x)]

    def size(self, name: str) -> int | None:
        """Returns the size in bytes, or None if there is no such file."""
        member = self._member(name)
        return None if member is None else member.file_size

    def read(self, name: str) -> Array:
        if (member := self._member(name)) is None:
            raise FileError(f"{self._path / name} does not exist. Make the zip again, with that file.")
        if reason := "a link" if stat.S_ISLNK(member.external_attr >> 16) else unsupported_reason(member):
            raise UnsupportedError(f"{self._path / name} is {reason}. {_UNPACK}")
        if not member.file_size:
            raise FileError(f"{self._path / name} is empty or a folder. Make the zip again.")
        self._allowance -= member.file_size
        if self._allowance < 0:
            total = MAX_ARCHIVE_BYTES - self._allowance
            raise self._over_limit(f"unpacks to at least {total:,} bytes", MAX_ARCHIVE_BYTES)
        return self._zip.read(member)

    def _member(self, name: str) -> zipfile.ZipInfo | None:
        if (plain := _plain(name)).partition("/")[0] in ("", ".."):
            raise _leaves(name)
        found = self._members.get(self._top + plain, [])
        if len(found) > 1:
            raise FileError(f"{self._path} holds {len(found)} members named {name!r}. Make the zip again.")
        return found[0] if found else None

    def _over_limit(self, fact: str, limit: int) -> FileError:
        return FileError(f"{self._path} {fact}, and the limit for a zip is {limit:,}. {_UNPACK}")


def _plain(name: str) -> str:
    """Normalises a name: some Windows tools write backslashes, and macOS takes accents apart."""
    return posixpath.normpath(unicodedata.normalize("NFC", name.replace("\\", "/")))


def write_package(
    files: Folder | Archive, model: str, suffix: str, path: Path, write_model: Callable[[Path], None]
) -> None:
    """Copies the package, with a new file named `model`, which has the format of `suffix`, to a folder or a zip."""
    if path.suffix.lower() in SUFFIXES:
        write_model(path)
        return
    path = Path(os.path.realpath(path))
    with staged_file(path) as stage:
        is_zip = path.is_file() or (path.suffix.lower() in (".zip", ".nnpkg") and not path.is_dir())
        if path.is_dir() and any(path.iterdir()) and not (path / MANIFEST).is_file():
            raise FileError(
                f"cannot write {path}: the folder holds other files than a package. Name a new one."
            )
        write_model(tuned := stage.with_name(f"{stage.name}{suffix}"))
        try:
            model = os.path.normpath(model.replace("\\", "/"))
            if model.startswith(("/", "../")):
                raise BadName(f"{model!r} is no path inside it")
            # Written last, the manifest names only files that are there.
            names = [*sorted({*files.names(), model} - {MANIFEST}), MANIFEST]
            for name in names:
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                if name == model:
                    tuned.replace(stage / name)
                else:
                    with replacing(stage / name) as file:
                        file.writelines(in_pieces([files.read(name).data] if files.size(name) != 0 else []))
        except BadName as error:
            raise FileError(f"cannot write {path}: in the package, {error}. Export a model file.") from None
        if is_zip:
            _pack(stage, names, path)
        elif not path.is_dir():
            stage.replace(path)
        else:
            for name in names:
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / name).replace(path / name)


def _pack(folder: Path, names: list[str], path: Path) -> None:
    with replacing(path) as file, ZipFile(file, "w") as archive:
        for name in names:
            member = ZipInfo(name)  # Uncompressed, so that the model can be mapped, and with no date.
            member.file_size = (folder / name).stat().st_size
            with (folder / name).open("rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target)
