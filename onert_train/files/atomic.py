"""Writes files atomically, and locks them against other runs."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import time
from typing import BinaryIO

from onert_train.files.failures import cause
from onert_train.ir.errors import Error, FileError

_CLAIMED_WITHIN = 10  # Seconds.


@contextmanager
def replacing(path: Path, keeps: Path | None = None) -> Iterator[BinaryIO]:
    """Opens a seekable file that becomes `path` when the block ends. After any failure, `path` is whole: old or new.

    `keeps` is a second name for the old file.
    """
    try:
        target = Path(os.path.realpath(path))  # A link keeps pointing at the file.
    except ValueError as error:
        raise _cannot_write(path, error) from None
    temporary, spare = _temporary(target), _temporary(target)
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"cannot write {path}: it is a folder or a device. Name a file.")
        if target.exists() and not target.stat().st_mode & 0o222:
            raise FileError(f"cannot write {path}: it is read-only. Choose another name.")
        _sweep(target)
        with temporary.open("xb") as file:
            _claim(file.fileno())
            with suppress(OSError):  # A new file has no mode to keep, and some file systems have none.
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            if keeps is not None and target.exists():
                try:
                    spare.hardlink_to(target)
                except OSError:  # FAT has no links. For a moment, only the second name is there.
                    target.replace(keeps)
                else:
                    spare.replace(keeps)
            temporary.replace(target)
        _sync_folder(target.parent)
    except OSError as error:
        raise _cannot_write(path, error) from None
    finally:
        for leftover in (temporary, spare):
            with suppress(OSError):
                leftover.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other runs from `path` during the block. The lock goes when the process does."""
    target = Path(os.path.realpath(path))
    lock = target.with_name(f".{os.fsdecode(os.fsencode(target.name)[:240])}.lock")
    with ExitStack() as stack:
        try:
            while not _holds(stack.enter_context(_opened(lock, os.O_CREAT)), lock):
                pass
        except BlockingIOError:
            raise FileError(f"another run is using {path}. Wait for it, or choose another name.") from None
        except OSError as error:
            raise _cannot_write(path, error) from None
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _holds(descriptor: int, lock: Path) -> bool:
    """Takes the lock, and returns False if its last holder has removed the file meanwhile."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), lock.stat())
    except BlockingIOError:
        raise
    except OSError as error:  # Some file systems have no locks.
        return error.errno != errno.ENOENT


def _temporary(target: Path) -> Path:
    return target.parent / f".{target.name[:48]}.{os.urandom(6).hex()}.tmp"


def _claim(descriptor: int) -> None:
    """Takes a lock that goes with the process, which is how a later one knows a leftover."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _sweep(target: Path) -> None:
    """Removes what a killed process left of its attempts to write `target`."""
    pattern = re.compile(rf"\.{re.escape(target.name[:48])}\.[0-9a-f]{{12}}\.tmp")
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(target.parent)):  # noqa: PTH208 (a Path each is slow)
            with suppress(OSError), _opened(leftover := target.parent / name) as descriptor:
                # A writer makes its file a moment before it claims it.
                if time() - os.fstat(descriptor).st_mtime > _CLAIMED_WITHIN:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if leftover.is_dir():
                        _remove_folder(leftover)
                    else:
                        leftover.unlink()


def _remove_folder(folder: Path) -> None:
    from shutil import rmtree

    rmtree(folder, ignore_errors=True)


@contextmanager
def _opened(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync_folder(folder: Path) -> None:
    """Makes a rename outlast a loss of power."""
    try:
        with _opened(folder) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot, and a folder may be writable without being readable.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def append_line(path: Path, line: bytes) -> None:
    """Adds to a log, on a line of its own even if a crash left the last one unfinished."""
    try:
        with path.open("a+b") as file:
            if line and file.tell():
                file.seek(-1, os.SEEK_END)
                line = line if file.read(1) == b"\n" else b"\n" + line
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, ValueError) as error:
        raise _cannot_write(path, error) from None


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields a path of the same name on the same disk, and removes it afterwards. Errors name `path` itself."""
    folder = _temporary(path)
    staged = folder / path.name
    try:
        folder.mkdir()
        with _opened(folder) as descriptor:
            _claim(descriptor)
            yield staged
    except Error as error:
        error.args = (str(error).replace(str(staged), str(path)),)
        raise
    except OSError as error:
        raise _cannot_write(path, error) from None
    finally:
        _remove_folder(folder)


def _cannot_write(path: Path, error: Exception) -> FileError:
    return FileError(
        f"cannot write {path}: {cause(error)}. Check that its folder exists, is writable and has room."
    )
