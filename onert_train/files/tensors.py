"""safetensors files with a format name, a version and a checksum, written and read without a copy of their tensors."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.files.pages import in_pieces
from onert_train.files.snapshots import map_file
from onert_train.ir import Array
from onert_train.ir.errors import FileError

_LENGTH_BYTES = 8
# The checksum is the SHA-256 of the whole file, with these digits in its own place.
_BLANK = b"0" * 64
_CHUNK_BYTES = 2**18
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


class TensorFormat(NamedTuple):
    kind: str  # Its writer is called save_<kind>.
    version: int
    if_damaged: str  # Completes "... is damaged or", with {} for the cause.

    def write(
        self, tensors: Mapping[str, Array], metadata: Mapping[str, str], path: Path, keeps: Path | None = None
    ) -> None:
        """Writes and hashes in one pass. `save_file` orders metadata at random and replaces the file by itself."""
        from hashlib import sha256  # It loads OpenSSL, which takes 3 MiB.

        from onert_train.files.atomic import replacing

        # The widest elements first, so that every tensor is aligned.
        ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
        header: dict[str, object] = {
            "__metadata__": {
                "sha256": _BLANK.decode(),
                "format": f"onert_train.{self.kind}",
                "version": str(self.version),
                **metadata,
            }
        }
        for (name, array), end in zip(ordered, accumulate(array.nbytes for _, array in ordered), strict=True):
            header[name] = {
                "dtype": _CODES[array.dtype.name],
                "shape": array.shape,
                "data_offsets": (end - array.nbytes, end),
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        text, digest = len(text).to_bytes(_LENGTH_BYTES, "little") + text, sha256()
        with replacing(path, keeps) as file:
            for part in in_pieces([text, *(x.reshape(-1).view(np.uint8).data for _, x in ordered)]):
                file.write(part)
                digest.update(part)
            file.seek(text.index(_BLANK))
            file.write(digest.hexdigest().encode())

    def peek(self, path: Path) -> tuple[list[str], dict[str, str]]:
        """Reads the tensors' names and the metadata, unchecked. Both are empty if the header cannot be read."""
        from safetensors import SafetensorError, safe_open

        with suppress(SafetensorError, OSError), safe_open(path, framework="numpy") as file:
            return list(file.keys()), file.metadata() or {}
        return [], {}

    @contextmanager
    def reading(self, path: Path) -> Iterator[tuple[dict[str, Array], dict[str, str]]]:
        """Yields the mapped tensors and the metadata. A missing or bad value in the block is reported as damage."""
        from safetensors import SafetensorError, safe_open

        data = map_file(path)
        try:
            with safe_open(path, framework="numpy") as file:
                metadata = file.metadata() or {}
            if metadata.get("format") != f"onert_train.{self.kind}":
                raise FileError(f"{path} is a safetensors file, but not one that save_{self.kind} wrote")
            if metadata["version"] not in map(str, range(1, self.version + 1)):
                raise FileError(
                    f"{path} has {self.kind} format {metadata['version']!r}, and this release reads up to "
                    f"{self.version}; upgrade onert_train"
                )
            if _checksum(path, metadata["sha256"]) != metadata["sha256"]:
                raise ValueError("its checksum does not match")
            yield _mapped_tensors(data), metadata
        except (
            SafetensorError,
            OSError,
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            raise FileError(f"{path} is damaged or {self.if_damaged.format(error)}") from None


def _checksum(path: Path, stated: str) -> str:
    """Hashes the file without mapping it, so that it does not become resident."""
    from hashlib import sha256

    with path.open("rb") as file:
        length = file.read(_LENGTH_BYTES)
        header = file.read(int.from_bytes(length, "little"))
        digest = sha256(length + header.replace(stated.encode(), _BLANK, 1))
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _mapped_tensors(data: Array) -> dict[str, Array]:
    """Returns views of a file whose header the library has checked."""
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    header, names = (
        json.loads(data[_LENGTH_BYTES:start].tobytes()),
        {code: name for name, code in _CODES.items()},
    )
    return {
        name: data[start:][slice(*entry["data_offsets"])].view(names[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
        if name != "__metadata__"
    }
