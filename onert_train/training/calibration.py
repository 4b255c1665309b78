"""Keeps a quantized model's scales in step with its weights.

A file does not say which edges of a range are clamps that its converter removed. So the ranges follow what training
changes: the present weights' activations are compared with those of the file's own weights on the same inputs.
An exported library does the same, in c_export/templates/scales.h.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from onert_train.compiler.memory.allowance import Allowance
from onert_train.compiler.passes.quantization import HUGE, measuring_ranges, weight_parameters, weight_ranges
from onert_train.data.batching import Samples
from onert_train.files.pages import evict_pages
from onert_train.ir import Array, Graph
from onert_train.ir.caching import cached_method
from onert_train.ir.errors import DataError
from onert_train.ir.quantization import MOST_SHRINKING, Quantization
from onert_train.ir.types import LazyBatch
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.session import Predictor
from onert_train.runtime.specializations import MAX_SPECIALIZATIONS
from onert_train.training.loading.loaders import DataLoader
from onert_train.training.spec import TrainingSpec
from onert_train.training.state import TrainState

# By key, how far the activations reach below zero and above it.
Reaches: TypeAlias = dict[str, Array]
# Columns that begin with the inputs, and how many samples they have.
_Inputs: TypeAlias = tuple[TrainingSpec, Sequence[LazyBatch], int]

# Measuring costs two forward passes, so it is done this seldom once the first, large changes are over.
_UPDATES_BETWEEN = 16
# A range grows at once, but one batch says little about how far it may shrink.
_SHRINKING = 0.1
# Rounding alone moves an extreme by up to this factor.
_JITTER = 1.02
# What converters suggest for a representative data set: a few hundred.
_SAMPLES_TO_MEASURE = 256
_RUNS_OF_NOISE = 8
# Converters drop a ReLU6 or a RELU_N1_TO_1 where a range ends at its bounds.
_ACTIVATION_BOUNDS = ((0.0, 6.0), (-1.0, 1.0))


class Calibration:
    """Moves the quantized ranges. They are variables of the state, so checkpoints have them and no step recompiles."""

    def __init__(
        self, spec: TrainingSpec, state: TrainState, factory: ExecutorFactory, allowance: Allowance
    ) -> None:
        self._spec, self._state, self._factory, self._allowance = spec, state, factory, allowance
        # Those that their range clips, or leaves far behind, are measured as activations are.
        self._float_weights = {
            key: name
            for key, name in weight_ranges(spec.graph, spec.ranges).items()
            if (own := spec.ranges[key])
            .covering(spec.initial_weights[name], may_clip=False)
            .has_parameters_of(own)
        }
        self._ranges = {key: own for key, own in spec.ranges.items() if key not in self._float_weights}
        self._recorder = cached_method(self._compile, MAX_SPECIALIZATIONS)

    def follow(self, spec: TrainingSpec, columns: Sequence[LazyBatch], count: int) -> None:
        """Updates the scales after a step on this batch."""
        if not self._state.pending:
            self._scale_weights()
            if (updates := self._state.updates) % _UPDATES_BETWEEN == 0 or updates.bit_count() == 1:
                self._move(lambda: self._record([(spec, columns, count)]), _SHRINKING)

    def follow_weights(self) -> None:
        """Makes room for weights that were set at once. There is no data, so noise stands in until an update."""
        self._scale_weights()
        self._move(lambda: self._record(_noise(self._spec)), shrinking=0)

    def measure(self, data: DataLoader) -> None:
        """Takes the ranges from the first samples, for weights that training did not lead up to."""

        def batches() -> Iterator[_Inputs]:
            samples = 0
            for batch in data.tracked("measuring ranges"):
                yield batch.steps.spec, batch.columns, batch.size
                if (samples := samples + batch.size) >= _SAMPLES_TO_MEASURE:
                    return

        if self._ranges:
            data.prepare(passes=2, is_training=True)
            self._move(lambda: self._record(batches()), shrinking=1)

    def ranges(self, spec: TrainingSpec | None = None, samples: Samples | None = None) -> dict[str, Array]:
        """Returns the ranges' parameters for an export: those that training has come to, or those for `samples`."""
        if spec is None or samples is None:
            named = (own.updated(self._state.scales).named(key) for key, own in self._spec.ranges.items())
            return {name: array for each in named for name, array in each.items()}

        def record() -> Reaches:
            if np.isnan(
                list((found := self._record([(spec, samples.columns(), samples.count)])).values())
            ).any():
                raise DataError("the calibration data makes an activation NaN. Clean the data")
            return found

        with self._restoring(self._state.scales):
            self._move(record, shrinking=1, is_tight=True)
            return self.ranges()

    def _scale_weights(self) -> None:
        state, spec = self._state, self._spec
        if spec.rounded_weights or self._float_weights:
            weights = state.constants()
            for name, rounding in spec.rounded_weights.items():
                state.set_weights(weight_parameters({name: rounding}, weights))
                evict_pages([weights[name]])
            for key, name in self._float_weights.items():
                state.set_weights(spec.ranges[key].covering(weights[name], may_clip=False).named(key))
                evict_pages([weights[name]])

    def _move(self, record: Callable[[], Reaches], shrinking: float, is_tight: bool = False) -> None:
        """Moves each range to where it is wanted: at once if that is wider, or else by this share of the way."""
        if not self._ranges:
            return
        state, spec = self._state, self._spec
        with self._restoring({**state.constants(), **state.scales}):
            state.set_weights(spec.initial_weights | spec.initial_statistics | spec.initial_scales)
            original = record()
        # A range that moves far changes what reaches the later ones, which must then be measured again.
        for _ in self._ranges:
            has_moved = False
            for key, reach in record().items():
                own = self._ranges[key]
                if not (np.array([reach, original[key]]) < HUGE / 2).all():
                    continue
                present, wanted = (
                    _edges(own.updated(state.scales)),
                    _wanted(own, original[key], reach, is_tight),
                )
                new = np.maximum(wanted, present + shrinking * (wanted - present))
                has_moved |= bool(abs(new.sum() / present.sum() - 1) > _SHRINKING)
                if np.abs(new - present).max() > own.scale / MOST_SHRINKING:
                    is_own = np.abs(new - _edges(own)).max() <= own.scale
                    state.set_weights((own if is_own else own.spanning(-new[0], new[1])).named(key))
            if not has_moved:
                return
            shrinking = int(shrinking)

    @contextmanager
    def _restoring(self, arrays: Mapping[str, Array]) -> Iterator[None]:
        saved = self._allowance.copies(arrays)
        try:
            yield
        finally:
            self._state.set_weights(saved)

    def _compile(self, spec: TrainingSpec) -> tuple[Predictor, list[str]]:
        graph, keys = measuring_ranges(spec.graph, self._ranges, spec.model_batch_size)
        return Predictor(spec.specialization._replace(graph=graph), self._factory), keys

    def _record(self, batches: Iterable[_Inputs]) -> Reaches:
        found: Reaches = defaultdict(lambda: np.zeros(2))
        for spec, columns, count in batches:
            recorder, keys = self._recorder(spec)
            results = recorder.run_columns(columns[: len(spec.inputs)], count, count) if keys else []
            outputs = [output.max() for output in results]
            for key, above, below in zip(keys, outputs[::2], outputs[1::2], strict=True):
                found[key] = np.maximum(found[key], (below, above))
        return found


def _edges(own: Quantization) -> Array:
    return np.abs(np.array(own.bounds, np.float64))


def _wanted(own: Quantization, original: Array, reach: Array, is_tight: bool) -> Array:
    """Returns the edges for activations that reached to `original` under the file's weights, and now to `reach`."""
    edges, step, tiny = _edges(own), float(own.scale), np.finfo(np.float32).tiny
    # What the file clamped stays clamped: an edge gives way only to what training has added.
    growth = np.maximum(reach / np.maximum(np.maximum(_JITTER * original, edges), tiny), 1)
    # Once that is more than the file clamped, the edge was only the end of the converter's data.
    growth = np.where(growth * edges > original, np.maximum(reach / np.maximum(edges, tiny), 1), growth)
    growth[is_activation(own) | (is_round(own) & (original > edges + step))] = 1
    used = edges if is_tight else np.minimum(original, edges)
    share = np.where(reach < used * (1 if is_tight else 0.5), reach / np.maximum(used, tiny), growth)
    return np.asarray(edges * np.maximum(share, 1 / MOST_SHRINKING))


def is_activation(own: Quantization) -> bool:
    """Tells whether the range ends at an activation function's bounds."""
    return any(np.allclose(own.bounds, x, rtol=0, atol=1.01 * float(own.scale)) for x in _ACTIVATION_BOUNDS)


def is_round(own: Quantization) -> bool:
    """Tells whether the range is as wide as someone would write, like a Clip's. A measured one has more digits."""
    width = float(own.scale) * (own.levels[1] - own.levels[0])
    return bool(np.isclose(float(f"{width:.2g}"), width, rtol=1e-6, atol=0))


def _noise(spec: TrainingSpec) -> Iterator[_Inputs]:
    """Yields, a run at a time, inputs that fill the first range that each of them meets."""
    random, count = np.random.default_rng(0), spec.model_batch_size
    for first in range(0, _RUNS_OF_NOISE * count, count):
        arrays = []
        for operand, tensor_spec in zip(spec.graph.inputs, spec.inputs, strict=True):
            low, high = _first_bounds(spec.graph, operand) if tensor_spec.dtype.kind == "f" else (0, 0)
            x = random.normal(size=(count, *tensor_spec.sample_shape))
            # Half of the samples drift along their long axes, as images and signals do.
            drifting = x[first % 2 :: 2]
            for axis in (axis for axis, size in enumerate(x.shape) if axis and size > _RUNS_OF_NOISE):
                drifting[...] = drifting.cumsum(axis) / np.sqrt(x.shape[axis] / 4)
            arrays.append((low + (high - low) * (0.5 + np.sin(x, out=x) / 2)).astype(tensor_spec.dtype))
        yield spec, Samples((spec.inputs, arrays)).columns(), count


def _first_bounds(graph: Graph, operand: int) -> tuple[float, float]:
    ranges = (graph.operands[x].quantization for x in sorted(graph.downstream([operand])))
    low, high = next((own.bounds for own in ranges if own), (np.zeros(1), np.ones(1)))
    return float(low.min()), float(high.max())
