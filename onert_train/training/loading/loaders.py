"""Turns the user's data, arrays or an iterable of batches, into checked batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from itertools import product
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

import numpy as np

from onert_train.compiler.memory.allowance import Allowance
from onert_train.compiler.training.updates import Update
from onert_train.data.batching import Samples, prefetched
from onert_train.data.buckets import lengths_of
from onert_train.ir import Array, Shape
from onert_train.ir.errors import DataError
from onert_train.ir.progress import tracked
from onert_train.ir.types import LazyBatch
from onert_train.runtime.executors.trainable import StepResult
from onert_train.runtime.specializations import Specializations, with_batch
from onert_train.training.loading.samplers import Epoch, Sampler
from onert_train.training.steps import CachedSteps, CompiledSteps

if TYPE_CHECKING:
    from onert_train.training.checkpoints.provenance import Digests
    from onert_train.training.loading.feature_cache import FeatureCache

_SAMPLES_IN_FINGERPRINT = 8


class Batch(NamedTuple):
    """Samples, with the steps that were compiled for their shapes."""

    steps: CompiledSteps
    columns: Sequence[LazyBatch]  # The inputs, then the targets.
    size: int
    sample_weights: Array | None = None
    indices: Array | range | None = None  # Of its samples in the whole data.
    uncached: Batch | None = None  # The original batch, when this one holds cached features.

    @staticmethod
    def of(
        steps: CompiledSteps, columns: Sequence[LazyBatch], size: int, indices: Array | range | None = None
    ) -> Batch:
        """Makes one from the columns of `TrainingSpec.samples`."""
        count = len(steps.spec.inputs) + len(steps.spec.targets)
        return Batch(
            steps, columns[:count], size, columns[count][:] if len(columns) > count else None, indices
        )

    @staticmethod
    def whole(
        specializations: Specializations[CompiledSteps], x: Any, y: Any, sample_weights: Any = None
    ) -> Batch:
        """Takes all of the user's arrays as one batch."""
        steps = specializations.for_inputs(x)
        samples = steps.spec.samples(x, y, sample_weights)
        return Batch.of(steps, samples.columns(), samples.count)

    def train(self, update: Update | None, dropout_key: tuple[int, int]) -> StepResult:
        """Runs the training step, which returns the gradients if there is no update."""
        return self.steps.train(update, self.columns, self.size, dropout_key, self.sample_weights)


class DataLoader(ABC):
    """A source of batches. Each batch brings its own compiled steps, so their shapes may differ."""

    dataset: Any = None  # The tuple of inputs and labels that it was given, if any.
    size: int | None = None  # In samples, once that is known.
    cache: FeatureCache | None = None
    # Of a few samples: all that version 1 checkpoints hold. An iterable's is that of the latest pass's first batch.
    fingerprint = ""

    @abstractmethod
    def read(self, epoch: Epoch | None = None) -> Iterator[Batch]:
        """Makes one pass: for training in an epoch, or else in order and without augmentation."""

    def tracked(self, title: str) -> Iterator[Batch]:
        """Makes one pass in order, and shows its progress."""
        return tracked(self.read(), title, self.size, lambda batch: batch.size)

    @abstractmethod
    def prepare(self, passes: int, is_training: bool) -> None:
        """Refuses before a run what would otherwise stop it midway."""

    @abstractmethod
    def digests(self) -> Digests:
        """Hashes all that is the same at every reading."""

    def cache_features(self, memory: int, is_training: bool, lock: AbstractContextManager[object]) -> int:
        """Has the frozen backbone run once per sample, where that is right. Returns the memory that this takes."""
        return 0

    def close(self) -> None:
        if self.cache is not None:
            self.cache.close()


def make_loader(
    specializations: Specializations[CompiledSteps],
    batch_size: int,
    allowance: Allowance,
    x: Any,
    y: Any = None,
    sample_weights: Any = None,
) -> DataLoader:
    """Opens the data. Without `y`, `x` is a tuple of inputs, labels and perhaps weights, or batches of those."""
    dataset = x if y is None and _is_one_set(x) else None
    if dataset is not None:
        x, y, *own = dataset
        sample_weights = own[0] if own and sample_weights is None else sample_weights
    if y is not None:
        loader = _ArrayLoader(specializations, batch_size, allowance, x, y, sample_weights)
        loader.dataset = dataset
        return loader
    if (
        hasattr(x, "shape")
        or isinstance(x, str | bytes | Mapping)
        or not (callable(x) or isinstance(x, Iterable))
    ):
        raise DataError(
            f"the labels are missing: expected a pair (x, y) or an iterable of such batches, not a {type(x).__name__}"
        )
    if sample_weights is not None:
        raise DataError("an iterable brings its own sample weights: let it give batches of (x, y, weights)")
    return _StreamLoader(specializations, x)


def _is_repeatable(data: Any, is_training: bool) -> bool:
    # Any other lazy array might be augmenting its samples.
    is_plain = not is_training and hasattr(data, "for_epoch")
    return isinstance(data, np.ndarray) or is_plain or getattr(data, "is_repeatable", False)


def _shapes_of(cached: CachedSteps) -> list[Shape]:
    return [each.sample_shape for each in cached.rest.spec.inputs]


def _fingerprint(columns: Sequence[LazyBatch], count: int) -> str:
    checksum = 0
    for column, at in product(columns, range(min(count, _SAMPLES_IN_FINGERPRINT))):
        checksum = crc32(column[at : at + 1].tobytes(), checksum)
    return f"{checksum:08x}"


def _checksum(start: int, data: Any) -> int:
    """Adds all the numbers in nested batches to a checksum."""
    if isinstance(data, list | tuple | Mapping):
        return reduce(_checksum, data.values() if isinstance(data, Mapping) else data, start)
    return crc32(np.asarray(data).tobytes(), start) if isinstance(data, np.ndarray | Number) else start


def _is_one_set(data: Any) -> bool:
    if isinstance(data, list) and all(isinstance(each, list | tuple) for each in data):
        return False
    return isinstance(data, tuple | list) and len(data) in (2, 3)


class _ArrayLoader(DataLoader):
    """Random access: the samples are augmented for the epoch, and a sampler cuts them into batches."""

    def __init__(
        self,
        specializations: Specializations[CompiledSteps],
        batch_size: int,
        allowance: Allowance,
        x: Any,
        y: Any,
        sample_weights: Any,
    ) -> None:
        self._specializations, self._batch_size = specializations, batch_size
        self._reads_ahead = allowance.is_unlimited
        self._shapes = shapes = specializations.shapes_of(x)
        self._is_dynamic = specializations.has_dynamic_batch(shapes)
        self._steps = specializations.for_shapes(
            with_batch(shapes, min(batch_size, shapes[0][0])) if self._is_dynamic else shapes
        )
        if self._is_dynamic and any(tensor_spec.has_rows for tensor_spec in self._steps.spec.inputs):
            # The outputs do not follow the samples, so the labels cannot be cut along with them.
            self._is_dynamic, self._steps = False, specializations.for_shapes(shapes)
        self._samples = self._steps.spec.samples(x, y, sample_weights)
        self._inputs = len(self._steps.spec.inputs)
        self.size = self._samples.count
        self._lock: AbstractContextManager[object] = nullcontext()
        self._lengths = lengths_of(self._samples.data)
        per_class = self._steps.spec.objective.losses[0].samples_per_class
        classes = self._samples.columns()[self._inputs][:].reshape(-1) if per_class > 1 else None
        self._sampler = Sampler(self.size, batch_size, self._lengths, classes, per_class)

    def prepare(self, passes: int, is_training: bool) -> None:
        self._samples.check_targets()
        count = self._samples.count
        spread = np.unique(np.linspace(0, count - 1, _SAMPLES_IN_FINGERPRINT, dtype=np.int64))
        columns = zip(self._samples.columns(spread), self._samples.data, strict=True)
        steady = [column for column, data in columns if _is_repeatable(data, is_training=False)]
        self.fingerprint = f"{count} samples, {_fingerprint(steady, len(spread))}"

    def digests(self) -> Digests:
        from onert_train.training.checkpoints.provenance import Digests, combined, sample_digests

        samples, inputs = self._samples, self._inputs
        steady = [
            column if _is_repeatable(data, is_training=False) else None
            for column, data in zip(samples.columns(), samples.data, strict=True)
        ]
        x, y = (
            sample_digests([each for each in side if each is not None], samples.count)
            for side in (steady[:inputs], steady[inputs:])
        )
        is_split = getattr(samples.data[0], "rows", None) is not None
        return Digests(x[:0] if None in steady[:inputs] else x, combined([x, y]), is_split)

    def cache_features(self, memory: int, is_training: bool, lock: AbstractContextManager[object]) -> int:
        from onert_train.training.loading.feature_cache import FeatureCache

        inputs = self._samples.data[: self._inputs]
        if all(_is_repeatable(data, is_training) for data in inputs) and (cached := self._cached_steps()):
            self._lock = lock
            self.cache = FeatureCache(cached, self._samples.count, memory - cached.reserved_bytes)
        return self.cache.nbytes if self.cache and self.cache.is_in_memory else 0

    def _cached_steps(self) -> CachedSteps | None:
        """Returns None if features do not pay, or have the length of their batch's bucket."""
        cached = self._steps.from_features
        if cached is None or self._lengths is None:
            return cached
        shortest = self._steps_for(self._samples.cut(self._lengths.min()), self._batch_size).from_features
        return cached if shortest and _shapes_of(shortest) == _shapes_of(cached) else None

    def read(self, epoch: Epoch | None = None) -> Iterator[Batch]:
        if self.cache is not None:
            self.cache.notice_changes(self._samples.data[: self._inputs])
        samples = self._samples.for_epoch(epoch.seed, epoch.number) if epoch else self._samples
        batches = ((x, *self._columns(samples, x)) for x in self._sampler.batches(epoch))
        for indices, cut, columns in prefetched(batches) if self._reads_ahead else batches:
            steps = self._steps_for(cut, len(indices))
            batch = Batch.of(steps, columns, len(indices), indices)
            is_usual = steps is self._steps or self._lengths is not None
            if self.cache is not None and is_usual and (cached := steps.from_features) is not None:
                with self._lock:  # The frozen layers may have to run.
                    outputs = self.cache.features(indices, columns[: self._inputs], cached)
                columns = [*outputs, *batch.columns[self._inputs :]]
                batch = batch._replace(steps=self.cache.steps.rest, columns=columns, uncached=batch)
            yield batch

    def _columns(self, samples: Samples, indices: Array | range) -> tuple[Samples, list[LazyBatch]]:
        if self._lengths is not None:
            samples = samples.cut(self._lengths[indices].max())
        columns = samples.columns(indices)
        if not self._reads_ahead or (self.cache is not None and self.cache.holds(indices)):
            return samples, columns
        return samples, [column[:] for column in columns]

    def _steps_for(self, samples: Samples, count: int) -> CompiledSteps:
        if self._lengths is not None:
            shapes = tuple(x.shape for x in samples.data[: self._inputs])
            return self._specializations.for_shapes(with_batch(shapes, count))
        if not self._is_dynamic:
            return self._steps
        steps = self._specializations.for_shapes(with_batch(self._shapes, count))
        ours, usual = steps.spec, self._steps.spec
        if steps is not self._steps and (ours.inputs, ours.targets) != (usual.inputs, usual.targets):
            raise DataError(
                f"the model's outputs for a batch of {count} do not have the shape of the labels. "
                "Choose a batch size that divides the number of samples"
            )
        return steps


class _StreamLoader(DataLoader):
    """Reads an iterable on the caller's thread, and never ahead: a generator may fill the same arrays again."""

    _AGAIN = (
        "Give something that can be read again: a list, a DataLoader, or a function that makes the generator"
    )

    def __init__(self, specializations: Specializations[CompiledSteps], source: Any) -> None:
        self._specializations, self._source = specializations, source

    def prepare(self, passes: int, is_training: bool) -> None:
        if passes > 1 and isinstance(self._source, Iterator):
            raise DataError(f"a generator can be read once, and {passes} passes are needed. {self._AGAIN}")
        if not (is_training or isinstance(self._source, Iterator)):
            next(self.read())

    def digests(self) -> Digests:
        from onert_train.training.checkpoints.provenance import Digests

        # Any other iterable may shuffle, augment or never end.
        return Digests(
            whole=f"{_checksum(0, self._source):08x}" if type(self._source) in (list, tuple) else ""
        )

    def read(self, epoch: Epoch | None = None) -> Iterator[Batch]:
        samples, source = 0, self._source if isinstance(self._source, Iterable) else self._source()
        if not isinstance(source, Iterable):
            raise DataError(f"the function for the data must return or yield batches, but gave {source!r}")
        for number, item in enumerate(source):
            try:
                if not (isinstance(item, tuple | list) and len(item) in (2, 3)):
                    raise DataError(
                        f"expected (x, y) or (x, y, sample weights), but got a {type(item).__name__}"
                    )
                batch = Batch.whole(self._specializations, *item)
                batch = batch._replace(columns=[column[:] for column in batch.columns])
            except DataError as error:
                raise DataError(f"batch {number} of the data: {error}") from None
            if not number:
                self.fingerprint = _fingerprint(batch.columns, batch.size)
            samples += batch.size
            if epoch is None or samples > epoch.start:
                yield batch
        if not samples:
            raise DataError(
                "the data gave no batches" + (f" on a later pass. {self._AGAIN}" if self.size else "")
            )
        self.size = samples
