"""Opens a model file."""

from __future__ import annotations

import os
from pathlib import Path

from onert_train.backends.reference import evaluate
from onert_train.formats import read_model
from onert_train.ir.errors import OptionError
from onert_train.ir.model import Model


def load(path: str | os.PathLike[str]) -> Model:
    """Reads a .tflite or .circle file. Its weights are mapped, not copied."""
    return read_model(as_path(path), evaluate)


def as_path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise OptionError(f"expected the path of a file, but was given a {type(path).__name__}")
    return Path(path)


def require_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise OptionError(
            f"expected a model, but was given a {type(model).__name__}; open it with ot.load(path)"
        )
    return model
