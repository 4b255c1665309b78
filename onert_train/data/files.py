"""Opens users' data files: plain, gzipped, or in a zip."""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import IO, cast

from onert_train.files.failures import reading
from onert_train.files.scratch import require_room
from onert_train.files.zips import ZipReader
from onert_train.ir.errors import FileError

# Tables of numbers shrink some 2 to 100 times, and deflate can reach 1,000.
_MAX_INFLATION = 500
_ANY_INFLATION_BYTES = 1 << 22
_DISK_BLOCK = 4096
_ABOUT_THE_DATA = {"readme", "license", "licence", "changelog", "notes"}


def gunzipped(file: IO[bytes]) -> IO[bytes]:
    """Returns the file itself, unless it is gzipped."""
    import gzip

    is_compressed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_compressed else file


def limit_inflation(path: Path, nbytes: int, tool: str) -> None:
    if nbytes > max(_MAX_INFLATION * path.stat().st_size, _ANY_INFLATION_BYTES):
        raise FileError(
            f"{path} unpacks to more than {_MAX_INFLATION} times its size. If that is right, unpack it with {tool}."
        )


def visible(folder: Path) -> list[Path]:
    """Lists a folder without what systems and editors leave in it."""
    with reading(folder):
        return sorted(each for each in folder.iterdir() if not each.name.startswith((".", "~$", "__MACOSX")))


def contents(folder: Path) -> list[Path]:
    """Lists a folder without the notes that come with data."""
    return [x for x in visible(folder) if x.is_dir() or stem(x).lower() not in _ABOUT_THE_DATA]


def stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def innermost(folder: Path) -> Path:
    """Steps into the folders that zipping and unzipping add."""
    while len(inside := contents(folder)) == 1 and inside[0].is_dir() and not inside[0].is_symlink():
        folder = inside[0]
    return folder


class Unpacked:
    """A zip's files, in a temporary folder that lasts as long as this object."""

    def __init__(self, path: Path) -> None:
        import shutil
        import tempfile

        scratch = Path(tempfile.mkdtemp(prefix="onert-train-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        # One level down, since readers look for labels beside a folder.
        self._path, self.folder = path, scratch / scratch.name
        self.folder.mkdir()
        with reading(path), path.open("rb") as file:
            archive, written = ZipReader(file, path), set()
            limit_inflation(path, archive.nbytes, "unzip")
            require_room(archive.nbytes + _DISK_BLOCK * len(archive.members), str(path))
            for member in archive.members:
                if (target := archive.extract(member, self.folder)) in written and not member.is_dir():
                    raise FileError(f"{path} holds two files named {member.filename!r}. Zip it again.")
                written.add(target)

    def shown(self, text: str) -> str:
        """Names the zip in place of the temporary folder."""
        return text.replace(str(self.folder), str(self._path)).replace(self.folder.name, self._path.name)
