"""Checks the places that observers write to."""

from __future__ import annotations

import os
from pathlib import Path

from onert_train.ir.errors import OptionError


def absolute_path(path: str | os.PathLike[str]) -> Path:
    """Makes the path absolute, because the program may change its folder before the last write."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise OptionError(f"expected a path, but was given {path!r}")
    return Path(path).absolute()
