"""Arrays that a fit reads again and again. Under a memory limit they wait on disk, which changes no number."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import TypeAlias

import numpy as np

from onert_train.files.resident import present_limit
from onert_train.files.scratch import ScratchFile
from onert_train.ir import FLOAT32, Array

Stored: TypeAlias = Callable[[], Array]

_PIECE_VALUES, _SMALL_BYTES = 2**17, 2**17


def stored(x: Array, file: ScratchFile | None = None) -> Stored:
    """Returns a function that gives `x` back. Under a limit, it waits in `file`, or in its own if it is large."""
    if present_limit() == inf or (file is None and x.nbytes <= _SMALL_BYTES):
        return lambda: x
    own = file or ScratchFile("a new head's fit")
    start, nbytes, dtype, shape = own.nbytes, x.nbytes, x.dtype, x.shape
    own.write(np.ascontiguousarray(x).data)
    return lambda: np.frombuffer(own.read(start, nbytes), dtype).reshape(shape)


class Pieces:
    """A table that is read some rows at a time, which leave room for `beside` more values each."""

    def __init__(self, batches: Iterable[Array], beside: int = 0) -> None:
        self._pieces: list[tuple[slice, Stored]] = []
        self._file: ScratchFile | None = None
        self.size, waiting = 0, list[Array]()
        for batch in batches:
            waiting.append(batch)
            most = max(_PIECE_VALUES // (batch.shape[1] + beside), 1)
            if sum(map(len, waiting)) >= most:
                rows = np.concatenate(waiting, dtype=FLOAT32)
                for start in range(0, whole := len(rows) // most * most, most):
                    self._add(rows[start : start + most])
                waiting = [rows[whole:].copy()]
        if sum(map(len, waiting)):
            self._add(np.concatenate(waiting, dtype=FLOAT32))

    def _add(self, rows: Array) -> None:
        if self._pieces and present_limit() < inf:
            self._file = self._file or ScratchFile("the features")
        piece = stored(rows, self._file) if self._file else lambda: rows
        self._pieces.append((slice(self.size, self.size + len(rows)), piece))
        self.size += len(rows)

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        return ((rows, piece()) for rows, piece in self._pieces)

    def moments(self, is_centred: bool = True) -> tuple[Array, float]:
        """Returns the mean row, or zeros, and the rows' root mean square distance from that."""
        total = np.sum([x.sum(0, dtype=np.float64) for _, x in self], axis=0)
        centre = (total * is_centred / self.size).astype(FLOAT32)
        squares = sum(float(np.square(x - centre).sum(dtype=np.float64)) for _, x in self)
        return centre, (squares / self.size) ** 0.5
