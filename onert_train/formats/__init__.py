"""Reads and writes model files. A format's modules are imported only when a file needs them."""

from __future__ import annotations

import os
import re
from pathlib import Path

from onert_train.files.snapshots import map_file
from onert_train.ir import Array
from onert_train.ir.errors import FileError, OptionError, UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.model.model import Model

_IDENTIFIERS = (b"TFL3", b"CIR0")
_OTHER_FORMATS = {".h5": "a Keras", ".keras": "a Keras", ".pt": "a PyTorch"}


def read_model(path: Path, evaluate: HostEvaluator, signature: str | None = None) -> Model:
    """A model file, or an nnpackage."""
    if not os.path.isdir(path):  # noqa: PTH112 (it raises nothing, and `map_file` explains a bad path)
        data = map_file(path)
        # Keras and PyTorch write zips too.
        if not is_zip(data) or path.suffix.lower() in _OTHER_FORMATS:
            return _read_file(data, path, evaluate, signature)
    from onert_train.formats.nnpackage.reader import read_package

    return read_package(path, lambda data, file: _read_file(data, file, evaluate, signature))


def is_zip(data: Array) -> bool:
    """By its first member, or the end of an empty one. A model with a zip appended is none."""
    return data[:4].tobytes() in (b"PK\x03\x04", b"PK\x05\x06") and data[4:8].tobytes() not in _IDENTIFIERS


def _read_file(data: Array, path: Path, evaluate: HostEvaluator, signature: str | None) -> Model:
    """The file's content decides its format; its suffix counts only where the content does not say."""
    start = data[:32].tobytes()
    if start[4:8] in _IDENTIFIERS:
        from onert_train.formats.tflite.reader import read

        return read(data, path, evaluate, signature)
    if start.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not a model. Fetch the model with `git lfs pull`.")
    # ONNX has no signature, but its files start with the IR version and go on with a known field.
    if path.suffix.lower() == ".onnx" or re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", start):
        from onert_train.formats.onnx import reader

        if signature is not None:
            raise OptionError(f"{path} is an ONNX file, and those have no signatures. Leave the name out.")
        return reader.read(data, path, evaluate)
    if kind := _OTHER_FORMATS.get(path.suffix.lower()):
        raise UnsupportedError(
            f"{path} is {kind} file, which cannot be read. Convert it to .tflite or .onnx."
        )
    raise FileError(
        f"{path} is not a .tflite, .circle or .onnx model: bytes 4 to 7 are {start[4:8]!r}, not TFL3 or CIR0. "
        "Check the path, or copy the model again."
    )
