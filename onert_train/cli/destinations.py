"""Checks, before any training, that the results can be written."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

from onert_train.files.atomic import staged_file
from onert_train.formats.nnpackage.members import MANIFEST
from onert_train.ir.errors import FileError, OptionError


def check_destination(
    flag: str, path: Path, write: Callable[[Path], object], keep: Iterable[Path | None]
) -> None:
    """Rehearses `write` beside `path`, which tests the suffix, the permissions and the free space."""
    try:
        if any(other is not None and other.resolve() == path.resolve() for other in keep):
            raise OptionError(f"{flag} {path} would overwrite another file of this run. Choose another name.")
        if path.is_dir() and not (flag == "--export" and (path / MANIFEST).is_file()):
            raise FileError(f"{flag} {path} is a folder. Name a file in it.")
        if not path.parent.is_dir():
            raise FileError(f"{flag} {path}: the folder {path.parent} does not exist. Make it first.")
        with staged_file(path) as stand_in:
            write(stand_in)
    except OSError as error:
        raise FileError(f"{flag}: cannot write {path}: {error.strerror}") from None


def other_files(arguments: argparse.Namespace, *but: str) -> list[Path]:
    """The paths that the command was given, apart from those of these flags."""
    return [path for name, path in vars(arguments).items() if isinstance(path, Path) and name not in but]
