"""Keeps unpacked data from filling the disk that holds temporary files."""

from __future__ import annotations

from onert_train.ir.errors import FileError

# The rest is left for checkpoints, which often share that disk.
_SHARE_OF_FREE_DISK = 0.9


def require_room(nbytes: int, origin: str, written: int = 0) -> None:
    """For a temporary file of `nbytes`, of which `written` are on the disk already."""
    import shutil
    import tempfile

    folder = tempfile.gettempdir()
    disk = shutil.disk_usage(folder)
    room = int(_SHARE_OF_FREE_DISK * (disk.free + written))
    # Some virtual file systems report no size at all.
    if disk.total and nbytes > room:
        size = f"{nbytes:,}" if nbytes < 1 << 64 else "more than 2**64"
        raise FileError(
            f"{origin} needs {size} bytes to unpack, and {folder} has room for {room:,}. "
            "Set TMPDIR to a folder with more room; if the data is not that large, copy or save it again."
        )
