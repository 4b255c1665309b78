"""Keeps a quantized model's scales in step with its weights and its data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from onert_train.compiler.executor_factory import ExecutorFactory
from onert_train.compiler.passes.quantization import measuring_ranges, weight_parameters
from onert_train.data.batching import Samples
from onert_train.ir import Array
from onert_train.ir.errors import DataError
from onert_train.ir.quantization import Quantization
from onert_train.ir.types import Column
from onert_train.training.feeds import Feed
from onert_train.training.problem import Problem
from onert_train.training.session import Predictor
from onert_train.training.state import State
from onert_train.training.variants import MAX_VARIANTS

Extremes: TypeAlias = Mapping[str, tuple[float, float]]

# Measuring costs about a forward pass, so it is done this seldom once the first, large changes are over.
_STEPS_BETWEEN = 16
# A range grows at once, but one batch says little about how far it may shrink.
_SHRINKING = 0.1
# Kernels refuse scales that are too far apart, as that of a layer which has fallen silent would be.
_MOST_SHRINKING = 16
# What converters suggest for a representative data set: a few hundred.
_SAMPLES_TO_MEASURE = 256


class Calibration:
    """The scales are variables of the state, so checkpoints have them and nothing is compiled again."""

    def __init__(self, problem: Problem, state: State, factory: ExecutorFactory) -> None:
        self._weights, self._ranges = problem.rounded_weights, problem.ranges
        self._state, self._factory = state, factory
        self._recorder = lru_cache(MAX_VARIANTS)(self._compile)

    def follow(self, problem: Problem, columns: Sequence[Column]) -> None:
        """To be called after each step, with its batch."""
        state, step = self._state, self._state.steps
        self.follow_weights()
        if self._ranges and (step % _STEPS_BETWEEN == 0 or step.bit_count() == 1):
            extremes = self._record_batch(problem, columns)
            followed = {key: self._followed(key, *pair) for key, pair in extremes.items()}
            state.set_weights(self._parameters(followed))

    def follow_weights(self) -> None:
        if self._weights:
            self._state.set_weights(weight_parameters(self._weights, self._state.current_weights()))

    def measure(self, data: Feed) -> None:
        """Takes the ranges from the first samples, for weights that training did not lead up to."""
        if not self._ranges:
            return
        data.prepare(passes=2, is_training=True)  # The caller will read it again.
        found: list[Extremes] = []
        samples = 0
        for batch in data.read():
            found.append(self._record_batch(batch.steps.problem, batch.columns))
            if (samples := samples + batch.size) >= _SAMPLES_TO_MEASURE:
                break
        values = {key: [each[key] for each in found if key in each] for key in found[0]}
        self._state.set_weights(
            self._parameters({key: (float(np.min(x)), float(np.max(x))) for key, x in values.items()})
        )

    def ranges(self, problem: Problem | None = None, samples: Samples | None = None) -> dict[str, Array]:
        """The activations' parameters for an export: those that training has come to, or those for `samples`."""
        present = _named((key, own.updated(self._state.scales)) for key, own in self._ranges.items())
        if problem is None or samples is None or not self._ranges:
            return present
        extremes = self._record(problem, samples)
        if not np.isfinite(list(extremes.values())).all():
            raise DataError("the calibration data makes an activation infinite or NaN. Clean the data")
        return present | self._parameters(extremes)

    def _followed(self, key: str, least: float, most: float) -> tuple[float, float]:
        low, high = map(float, self._ranges[key].updated(self._state.scales).bounds)
        return min(least, low + _SHRINKING * (least - low)), max(most, high + _SHRINKING * (most - high))

    def _parameters(self, extremes: Extremes) -> dict[str, Array]:
        return _named(
            (key, _spanning(self._ranges[key], *pair))
            for key, pair in extremes.items()
            if np.isfinite(pair).all()
        )

    def _compile(self, problem: Problem) -> tuple[Predictor, list[str]]:
        graph, keys = measuring_ranges(problem.graph, self._ranges, problem.samples_per_run)
        return Predictor(problem.variant._replace(graph=graph), self._factory), keys

    def _record_batch(self, problem: Problem, columns: Sequence[Column]) -> Extremes:
        inputs = [column[:] for column in columns[: len(problem.inputs)]]
        return self._record(problem, Samples((problem.inputs, inputs)))

    def _record(self, problem: Problem, samples: Samples) -> Extremes:
        """The least and the greatest value of all the activations that share each range."""
        recorder, keys = self._recorder(problem)
        outputs = [output.max() for output in recorder.run(samples, samples.count)] if keys else []
        found: dict[str, list[float]] = {}
        for key, most, negated_least in zip(keys, outputs[::2], outputs[1::2], strict=True):
            found.setdefault(key, []).extend((-negated_least, most))
        return {key: (float(np.min(values)), float(np.max(values))) for key, values in found.items()}


def _spanning(source: Quantization, low: float, high: float) -> Quantization:
    narrowest = [bound / _MOST_SHRINKING for bound in source.bounds]
    return source.spanning(np.minimum(low, narrowest[0]), np.maximum(high, narrowest[1]))


def _named(ranges: Iterable[tuple[str, Quantization]]) -> dict[str, Array]:
    return {name: array for key, own in ranges for name, array in own.named(key).items()}
