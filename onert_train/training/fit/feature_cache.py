"""Keeps what the frozen layers made of each sample, so that they run once."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any
from zlib import crc32

import numpy as np

from onert_train.ir import Array
from onert_train.ir.types import LazyBatch
from onert_train.training.steps import CachedSteps

# The system's page cache makes a file nearly as fast, and gives the memory back when another program needs it.
MOST_IN_MEMORY = 32 * 2**20
_SHARE_OF_FREE_DISK = 0.5
_SAMPLES_WATCHED = 4


class FrozenOutputs:
    """Where there is no room they are computed every time, which gives the same numbers."""

    def __init__(self, shortcut: CachedSteps, samples: int, memory: int) -> None:
        self._shortcut = shortcut
        tensor_specs = shortcut.rest.spec.inputs
        self._record = np.dtype(
            [
                (str(at), tensor_spec.dtype, tensor_spec.sample_shape)
                for at, tensor_spec in enumerate(tensor_specs)
            ]
        )
        self.nbytes = samples * self._record.itemsize
        self.is_in_memory = self.nbytes <= memory
        self._store = mmap.mmap(-1, self.nbytes) if self.is_in_memory else _scratch_file(self.nbytes)
        self._known = np.zeros(samples, bool)
        self._seen: list[int] = []

    def __str__(self) -> str:
        amount = f"{self.nbytes / 2**20:,.1f} MiB of outputs"
        if self._store is None:
            return f"frozen layers run every epoch: the temporary folder has no room for their {amount}; set TMPDIR"
        return f"frozen layers run once: {amount} are kept {'in memory' if self.is_in_memory else 'on disk'}"

    def notice_changes(self, inputs: Sequence[Any]) -> None:
        """Forgets all if a spread of the caller's samples has changed, as when a callback augments them in place."""
        arrays = [x for x in inputs if isinstance(x, np.ndarray) and x.flags.writeable]
        seen = [crc32(row.tobytes()) for x in arrays for row in x[:: -(-len(x) // _SAMPLES_WATCHED)]]
        if seen != self._seen:
            self._known[:], self._seen = False, seen

    def holds(self, indices: Array | range) -> bool:
        return self._store is not None and bool(self._known[indices].all())

    def of(self, indices: Array | range, inputs: Sequence[LazyBatch]) -> list[Array]:
        """For these samples, whose `inputs` are read only if they must be."""
        size, store = self._record.itemsize, self._store
        if store is not None and self.holds(indices):
            rows = []
            for index in np.asarray(indices).tolist():
                store.seek(index * size)
                rows.append(store.read(size))
            records = np.frombuffer(b"".join(rows), self._record)
            return [np.array(records[name], order="C") for name in self._record.names or ()]
        outputs = self._shortcut.run_frozen(inputs, len(indices))
        if store is not None:
            try:
                for index, *parts in zip(np.asarray(indices).tolist(), *outputs, strict=True):
                    store.seek(index * size)
                    store.write(b"".join(part.tobytes() for part in parts))
                store.flush()
                self._known[indices] = True
            except OSError:
                self.close()
        return outputs

    def close(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            with suppress(OSError):
                store.close()


def _scratch_file(nbytes: int) -> IO[bytes] | None:
    import shutil
    import tempfile

    with suppress(OSError):
        if nbytes <= _SHARE_OF_FREE_DISK * shutil.disk_usage(tempfile.gettempdir()).free:
            return tempfile.TemporaryFile()
    return None
