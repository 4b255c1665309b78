"""The file behind a model that was read from one."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from onert_train.ir import Array


class FileSource(NamedTuple):
    data: Array  # The mapping outlives the path, so the file may be replaced or deleted.
    path: Path

    def export(self, weights: Mapping[str, Array], path: Path) -> None:
        from onert_train.formats.tflite.export import export

        export(self.data, self.path, weights, path)
