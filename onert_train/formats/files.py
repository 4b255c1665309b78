"""Mapping files for reading, and replacing them atomically."""

from __future__ import annotations

import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from onert_train.ir import Array
from onert_train.ir.errors import FileError


def map_file(path: Path) -> Array:
    """The file's bytes as a read-only uint8 array. It stays valid if the file is deleted or renamed over."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise FileError(f"{path} is a folder. Name a file.")
        if not stat.S_ISREG(status.st_mode):
            raise FileError(f"{path} is not a regular file. Save its content to one first.")
        if status.st_size == 0:
            raise FileError(f"{path} is empty. Copy or download it again.")
        with path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except FileNotFoundError:
        raise FileError(f"{path} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: {_cause(error)}. Check the path and its permissions.") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A seekable file that becomes `path` when the block ends. After any failure, `path` is as it was."""
    target = Path(os.path.realpath(path))  # A link keeps pointing at the file.
    temporary = target.parent / f".{target.name[:64]}.{os.urandom(6).hex()}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"cannot write {path}: it is a folder or a device. Name a file.")
        with temporary.open("xb") as file:
            with suppress(OSError):  # A new file has no mode to keep, and some file systems have none.
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise FileError(
            f"cannot write {path}: {_cause(error)}. Check that its folder exists, is writable and has room."
        ) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def _cause(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
