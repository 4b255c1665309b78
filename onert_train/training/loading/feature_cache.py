"""Caches the frozen backbone's outputs for each sample, so that it runs once."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from zlib import crc32

import numpy as np

from onert_train.files.scratch import ScratchFile
from onert_train.ir import Array, text
from onert_train.ir.errors import FileError
from onert_train.ir.types import LazyBatch, ceil_div
from onert_train.training.steps import CachedSteps

_SAMPLES_WATCHED = 4


class FeatureCache:
    """Features in memory or on disk. Without room they are computed every time, which gives the same numbers."""

    def __init__(self, steps: CachedSteps, samples: int, memory: int) -> None:
        self.steps = steps
        tensor_specs = steps.rest.spec.inputs
        self._record = np.dtype(
            [
                (str(at), tensor_spec.dtype, tensor_spec.sample_shape)
                for at, tensor_spec in enumerate(tensor_specs)
            ]
        )
        self.nbytes = samples * self._record.itemsize
        self.is_in_memory = self.nbytes <= memory
        self._store: ScratchFile | None = None
        with suppress(FileError):
            self._store = ScratchFile("cached features", self.nbytes, self.nbytes if self.is_in_memory else 0)
        self._known = np.zeros(samples, bool)
        self._seen: list[int] = []

    def __str__(self) -> str:
        amount = f"{text.size(self.nbytes)} of outputs"
        if self._store is None:
            return f"frozen layers run every epoch: the temporary folder has no room for their {amount}; set TMPDIR"
        return f"frozen layers run once: {amount} are kept {'in memory' if self.is_in_memory else 'on disk'}"

    def notice_changes(self, inputs: Sequence[Any]) -> None:
        """Forgets all if a spread of the caller's samples has changed, as when a callback augments them in place."""
        arrays = [x for x in inputs if isinstance(x, np.ndarray) and x.flags.writeable]
        seen = [crc32(row.tobytes()) for x in arrays for row in x[:: ceil_div(len(x), _SAMPLES_WATCHED)]]
        if seen != self._seen:
            self._known[:], self._seen = False, seen

    def holds(self, indices: Array | range) -> bool:
        return self._store is not None and bool(self._known[indices].all())

    def features(
        self, indices: Array | range, inputs: Sequence[LazyBatch], steps: CachedSteps
    ) -> list[Array]:
        """Returns the features of these samples. Only a miss reads `inputs`, with the `steps` for their shapes."""
        size, store = self._record.itemsize, self._store
        if store is not None and self.holds(indices):
            records = np.frombuffer(store.gather(np.asarray(indices).tolist(), size), self._record)
            return [np.array(records[name], order="C") for name in self._record.names or ()]
        outputs = steps.run_frozen(inputs, len(indices))
        if store is not None:
            try:
                for index, *parts in zip(np.asarray(indices).tolist(), *outputs, strict=True):
                    store.write(b"".join(part.tobytes() for part in parts), index * size)
                self._known[indices] = True
            except FileError:
                self.close()
        return outputs

    def close(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.close()
