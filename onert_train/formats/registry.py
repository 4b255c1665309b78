"""The table of model formats. A format's modules are imported only when a file needs them."""

from __future__ import annotations

import re
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from onert_train.ir import Array
from onert_train.ir.errors import FileError, OptionError, UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.model.model import Model


class Format(NamedTuple):
    suffix: str
    folder: str  # Its `reader` module has `read(data, path, evaluate)`.
    start: bytes  # A pattern for the file's first bytes.
    has_magic: bool = True  # If not, `start` only describes most files, and the suffix counts too.
    has_signatures: bool = False  # `read` also takes the name of one.
    has_cache: bool = False  # `read` also takes `cache`.


FORMATS = (
    Format(".tflite", "tflite", rb"....TFL3", has_signatures=True),
    Format(".circle", "tflite", rb"....CIR0", has_signatures=True),
    # The IR version, and then a known field.
    Format(
        ".onnx", "onnx", rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", has_magic=False, has_cache=True
    ),
    Format(".gguf", "gguf", rb"GGUF"),
)
SUFFIXES = tuple(each.suffix for each in FORMATS)
_UNSUPPORTED = {".h5": "Keras", ".keras": "Keras", ".pt": "PyTorch"}


def _by_content(data: Array) -> Format | None:
    return next((each for each in FORMATS if re.match(each.start, data[:32].tobytes(), re.DOTALL)), None)


def is_zipped_package(data: Array, path: Path) -> bool:
    """Tells whether a file is a zip, and not one that Keras or PyTorch wrote or one appended to a model."""
    is_zip = data[:4].tobytes() in (b"PK\3\4", b"PK\5\6") and not _by_content(data)
    return is_zip and path.suffix.lower() not in _UNSUPPORTED


def format_of(data: Array, path: Path) -> Format:
    """Finds a file's format by its content. The suffix counts only where the content does not say."""
    start, suffix = data[:32].tobytes(), path.suffix.lower()
    if start.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not a model. Fetch the model with `git lfs pull`.")
    if found := _by_content(data) or next(
        (x for x in FORMATS if x.suffix == suffix and not x.has_magic), None
    ):
        return found
    if kind := _UNSUPPORTED.get(suffix):
        raise UnsupportedError(
            f"{path} is a {kind} file, which cannot be read. Convert it to .tflite or .onnx."
        )
    raise FileError(
        f"{path} is not a {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} model: bytes 4 to 7 are {start[4:8]!r}, "
        "not TFL3 or CIR0, and it does not start with GGUF. Check the path, or copy the model again."
    )


def read_file(
    data: Array, path: Path, evaluate: HostEvaluator, signature: str | None = None, cache: bool = True
) -> Model:
    found = format_of(data, path)
    if signature is not None and not found.has_signatures:
        raise OptionError(
            f"{path} is in the {found.folder.upper()} format, whose files have no signatures. Leave the name out."
        )
    reader = import_module(f"onert_train.formats.{found.folder}.reader")
    options = {"cache": cache} if found.has_cache else {}
    model: Model = reader.read(data, path, evaluate, *[signature] * found.has_signatures, **options)
    return model
