"""Finds where a NaN or an overflow came from."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from onert_train.compiler.observer import Event, Observer
from onert_train.ir.errors import Error
from onert_train.training.loading.loaders import Batch

_TOO_LARGE_TO_SQUARE = 2.0**64


def non_finite_cause(batch: Batch, key: tuple[int, int]) -> str:
    """Names the first bad input or else the first bad operation, and says what to do. `key` seeds the dropout."""
    batch = batch.uncached or batch
    spec, indices = batch.steps.spec, batch.indices
    for tensor_spec, column in zip((*spec.inputs, *spec.targets), batch.columns, strict=True):
        for at in range(batch.size):
            sample = column[at : at + 1]
            if not (finite := np.isfinite(sample)).all():
                place = f"{at} of the batch" if indices is None else f"{indices[at]} of the data"
                return f"{tensor_spec} holds {sample[~finite][0]} in sample {place}. Clean the data"
    finder = _Finder()
    # It fails again, and a budget may have no room for a step that shows every layer's result.
    with suppress(Error):
        batch._replace(steps=batch.steps.watched_by(finder)).train(None, key)
    found = finder.not_finite or finder.too_large
    advice = "Lower the learning rate, or check that the inputs are scaled as the model expects"
    return f"{found or 'the inputs are finite'}. {advice}"


class _Finder(Observer):
    needs_values = True

    def __init__(self) -> None:
        self.not_finite = self.too_large = ""
        self._may_be_mask = False

    def after_layer(self, event: Event) -> None:
        arrays = [x for x in event.values() if x.dtype.kind == "f" and x.size]
        ends = np.array([end for x in arrays for end in (x.min(), x.max())], np.float64)
        bad, where = ends[~np.isfinite(ends)], f"the {event.phase} pass of {event.layer}"
        if bad.size and not self.not_finite:
            self.not_finite = f"the first {bad[0]} comes from {where}"
            self._may_be_mask = bool(np.isneginf(bad).all())
        elif not bad.size and self._may_be_mask and "Softmax" in event.operations:
            self.not_finite, self._may_be_mask = "", False
        elif not self.too_large and (ends > _TOO_LARGE_TO_SQUARE).any():
            self.too_large = f"{where} is the first to reach {ends.max():.1g}, too large to square"
