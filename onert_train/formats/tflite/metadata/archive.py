"""The zip behind a model, which holds the files that its metadata names."""

from __future__ import annotations

from collections.abc import Mapping
from io import BytesIO
from struct import error as StructError
from struct import unpack_from

from onert_train.ir import Array
from onert_train.ir.errors import FileError

ARCHIVE = "onert_train.zip"  # Stands for the zip among a file's metadata entries.
_MAX_BYTES = 2**28


def archive_start(data: Array) -> int:
    """Finds where the zip begins, or else the file's end. Its offsets may count from anywhere."""
    memory = data.data
    last = max(len(memory) - 2**16 - 22, 0)  # Its last record has 22 bytes and a short comment.
    if (found := bytes(memory[last:]).rfind(b"PK\5\6")) < 0:
        return len(memory)
    try:
        size, offset = unpack_from("<II", memory, last + found + 12)
        directory = last + found - size
        start: int = directory - offset + unpack_from("<I", memory, directory + 42)[0] if size else directory
    except StructError:
        return len(memory)
    return start if start > 0 and bytes(memory[start : start + 2]) == b"PK" else len(memory)


def unzipped(content: bytes) -> dict[str, bytes]:
    if not content:
        return {}
    from onert_train.files.zips import ZipReader

    archive = ZipReader(BytesIO(content), "the zip behind the model")
    if archive.nbytes > max(_MAX_BYTES, len(content)):
        raise FileError(f"the zip behind the model unpacks to over {_MAX_BYTES:,} bytes")
    return {each.filename: b"".join(archive.chunks(each)) for each in archive.members}


def zipped(files: Mapping[str, bytes], start: int = 0) -> bytes:
    """Packs files, uncompressed as MediaPipe needs them, for a zip that begins at byte `start` of a file."""
    if not files:
        return b""
    from zipfile import ZipFile, ZipInfo

    with ZipFile(stream := _Tail(start), "w") as archive:
        for name, content in files.items():
            archive.writestr(ZipInfo(name), content)
    return stream.getvalue()


def placed(content: bytes, start: int) -> bytes:
    """Makes a zip's offsets count from the start of its file, since Android follows them as they stand."""
    end = content.rfind(b"PK\5\6")
    try:
        size, offset = unpack_from("<II", content, end + 12)
        return content if offset == start + end - size else zipped(unzipped(content), start)
    except (StructError, FileError):
        return content


class _Tail(BytesIO):
    """The part of a file from byte `start` on."""

    def __init__(self, start: int) -> None:
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._start + super().seek(offset if whence else offset - self._start, whence)
