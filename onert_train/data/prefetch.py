"""Reads the next batch while the step runs, where that pays."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter
from typing import TypeVar

Batch = TypeVar("Batch")

# Handing a batch over from another thread costs about a tenth of this, and takes a core from the step.
_SLOW_SECONDS = 1e-3
_SLOW_IN_A_ROW = 3


def prefetched(batches: Iterator[Batch]) -> Iterator[Batch]:
    """The same batches in the same order. Once they prove slow to make, a thread stays one ahead."""
    slow = 0
    while slow < _SLOW_IN_A_ROW:
        started = perf_counter()
        if (batch := next(batches, None)) is None:
            return
        slow = slow + 1 if perf_counter() - started > _SLOW_SECONDS else 0
        yield batch
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "onert_train reader") as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch
