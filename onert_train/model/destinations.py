"""Keeps a write from replacing the model that it came from."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from onert_train.ir.errors import OptionError
from onert_train.ir.model import Model
from onert_train.model.loading import as_path


def destination(path: object, model: Model, advice: str = "") -> Path:
    """A path to write to, which is none of the model's own files and not one in its package."""
    target = as_path(path)
    for source in model.files:
        with suppress(OSError, ValueError):
            real = Path(os.path.realpath(target))
            if real.exists() and any(map(source.samefile, (real, *real.parents))):
                raise OptionError(
                    f"{target} is a file that the model was loaded from. Choose another name{advice}"
                )
    return target
