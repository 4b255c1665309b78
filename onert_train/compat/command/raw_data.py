"""onert's raw data files: no header, and all samples of one tensor before those of the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.files.pages import evict_pages
from onert_train.files.snapshots import map_file
from onert_train.ir import Array, TensorType
from onert_train.ir.errors import DataError

_RESIDENT_BYTES = 4 * 2**20


class Split(NamedTuple):
    inputs: list[Array]
    expected: list[Array]
    starts: range  # Of the whole batches, whose size is its step.

    def batches(self) -> Iterator[tuple[list[Array], list[Array]]]:
        size, arrays = self.starts.step, [*self.inputs, *self.expected]
        between_releases = max(_RESIDENT_BYTES // sum(array[:size].nbytes for array in arrays), 1)
        for number, start in enumerate(self.starts, 1):
            yield (
                [x[start : start + size] for x in self.inputs],
                [y[start : start + size] for y in self.expected],
            )
            if number % between_releases == 0:
                evict_pages(arrays)


def read_tensors(path: Path, batch_types: Sequence[TensorType]) -> list[Array]:
    content = map_file(path)
    types = [type.with_shape(type.shape[1:]) for type in batch_types]
    sample_bytes = sum(type.nbytes for type in types)
    if not sample_bytes or len(content) % sample_bytes:
        raise DataError(
            f"{path} has {len(content):,} bytes, which is no whole number of samples of {sample_bytes:,} bytes "
            f"({' and '.join(map(str, types))}). Write the tensors without a header, in their own type"
        )
    count, arrays = len(content) // sample_bytes, []
    for type in types:
        own, content = content[: count * type.nbytes], content[count * type.nbytes :]
        arrays.append(own.view(type.dtype).reshape(count, *type.shape))
    return arrays


def split(inputs: list[Array], expected: list[Array], share: float, batch_size: int) -> tuple[Split, Split]:
    """Returns the training split and the validation split."""
    count = len(inputs[0])
    if count != len(expected[0]):
        raise DataError(
            f"the input file has {count:,} samples, and the expected file {len(expected[0]):,}. "
            "The expected file needs the output's whole shape: one-hot rows, not class numbers"
        )
    # onert cuts in float32, and its figures depend on that: 1000 samples at 0.2 give 800 and 199.
    kept = np.float32(1) - np.float32(share)
    training = min(int(np.float32(count) * kept), count)
    validation = min(int(np.float32(count) * (np.float32(1) - kept)), count - training)
    for name, size in (("training", training), ("validation", validation or batch_size)):
        if size < batch_size:
            raise DataError(
                f"the {name} part has {size} of the {count:,} samples, fewer than one batch of {batch_size}. "
                "Lower --batch_size, or change --validation_split"
            )
    return (
        Split(inputs, expected, range(0, training - batch_size + 1, batch_size)),
        Split(inputs, expected, range(training, training + validation - batch_size + 1, batch_size)),
    )
