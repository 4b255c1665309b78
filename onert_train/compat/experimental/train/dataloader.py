"""Cuts arrays or files into batches, in order."""

from __future__ import annotations

import os
from collections.abc import Sequence
from math import prod
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onert_train.compat.errors import OnertValueError, translated
from onert_train.compat.tensors import as_array
from onert_train.data.arrays.files import stored_array
from onert_train.files.snapshots import map_file
from onert_train.ir import Array
from onert_train.ir.arguments import whole_number
from onert_train.ir.types import ceil_div

Dataset: TypeAlias = Sequence[Array] | Array | str | os.PathLike[str]


class DataLoader:
    """Batches a list with an array for each tensor, one array, or a .npy, .bin or .raw file, which is mapped.

    The last batch is filled by repeating its own samples.
    """

    @translated()
    def __init__(
        self,
        input_dataset: Dataset,
        expected_dataset: Dataset,
        batch_size: int,
        input_shape: Sequence[int] | None = None,
        expected_shape: Sequence[int] | None = None,
        dtype: Any = np.float32,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.inputs = _arrays("input", input_dataset, input_shape, dtype)
        self.expecteds = _arrays("expected", expected_dataset, expected_shape, dtype)
        counts = [len(array) for array in (*self.inputs, *self.expecteds)]
        if len(set(counts)) > 1:
            raise OnertValueError(
                f"every input and expected array must have the same number of samples, not {counts}"
            )
        self.num_samples = counts[0]
        self._start = 0

    def __len__(self) -> int:
        return ceil_div(self.num_samples, self.batch_size)

    def __iter__(self) -> DataLoader:
        self._start = 0
        return self

    def __next__(self) -> tuple[list[Array], list[Array]]:
        start, count = self._start, min(self.batch_size, self.num_samples - self._start)
        if count <= 0:
            raise StopIteration
        self._start += count
        rows = start + np.arange(self.batch_size) % count
        return [array[rows] for array in self.inputs], [array[rows] for array in self.expecteds]

    def split(self, validation_split: float) -> tuple[DataLoader, DataLoader]:
        """Returns loaders of the first samples, for training, and of this share of the last ones, for validation."""
        if not isinstance(validation_split, Real) or not 0 <= validation_split <= 1:
            raise OnertValueError(f"validation_split must be from 0 to 1, but is {validation_split!r}")
        cut = int(self.num_samples * (1 - validation_split))
        return self._part(slice(cut)), self._part(slice(cut, None))

    def _part(self, rows: slice) -> DataLoader:
        return DataLoader([x[rows] for x in self.inputs], [y[rows] for y in self.expecteds], self.batch_size)


def _arrays(side: str, dataset: Dataset, shape: Sequence[int] | None, dtype: Any) -> list[Array]:
    if isinstance(dataset, str | os.PathLike):
        dataset = _mapped(side, Path(dataset), shape, dtype)
    arrays = [
        as_array(f"{side}_dataset", x) for x in (dataset if isinstance(dataset, list | tuple) else [dataset])
    ]
    if not arrays or not all(array.ndim for array in arrays):
        raise OnertValueError(f"{side}_dataset must be a list with an array of samples for each tensor")
    return arrays


def _mapped(side: str, path: Path, shape: Sequence[int] | None, dtype: Any) -> Array:
    if path.suffix not in (".npy", ".bin", ".raw"):
        raise OnertValueError(f"{path} is of no known kind. Name a .npy, .bin or .raw file")
    content = map_file(path)
    if path.suffix == ".npy":
        return _npy(path)
    if shape is None:
        raise OnertValueError(f"{path} has no header. Give the whole file's shape as {side}_shape")
    sizes = [whole_number(f"each size in {side}_shape", size, 1) for size in shape]
    if (wanted := prod(sizes) * np.dtype(dtype).itemsize) != len(content):
        raise OnertValueError(
            f"{path} has {len(content):,} bytes, but {np.dtype(dtype)}{sizes} takes {wanted:,}. "
            f"Give the whole file's shape as {side}_shape, and its type as dtype"
        )
    return np.frombuffer(content.data, np.dtype(dtype)).reshape(sizes)


def _npy(path: Path) -> Array:
    rows = stored_array(path).read()  # It refuses pickles, and a file of the wrong length.
    try:
        return np.asarray(rows if isinstance(rows, np.ndarray) else np.lib.format.open_memmap(path, "r"))
    except ValueError:
        raise OnertValueError(f"{path} is no plain .npy file. Save it with np.save") from None
