"""Checks the user's arrays against a model's inputs and targets, and cuts them into batches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from onert_train.data import buckets
from onert_train.ir import Array, DType, Shape, TensorType
from onert_train.ir.errors import DataError
from onert_train.ir.quantization import Quantization
from onert_train.ir.types import LazyBatch
from onert_train.model.model import Model

Batch = TypeVar("Batch")

# Handing a batch over from another thread costs about a tenth of this, and takes a core from the step.
_SLOW_SECONDS = 1e-3
_SLOW_IN_A_ROW = 3


@dataclass(frozen=True)
class TensorSpec:
    """One input, output or target of a model, as the user's arrays must have it: samples along axis 0."""

    role: str  # "input", "target" or "sample weight".
    name: str
    dtype: DType
    sample_shape: Shape
    # The file gives each sample several rows of axis 0; they are the first axis of `sample_shape`.
    has_rows: bool = False
    bounds: tuple[int, int] | None = None
    # Arrays of its integer type are quantized values.
    quantization: Quantization | None = field(default=None, compare=False)
    # What the model calls an input's columns, or a target's classes.
    names: tuple[str, ...] = field(default=(), compare=False, repr=False)
    class_axis: int = -1  # Of an output, counted from the end.
    ignored: int | None = None  # A label that may lie outside the bounds.

    def __str__(self) -> str:
        return f"{self.role} {self.name!r}" if self.name else f"the {self.role}"

    def samples(self, data: Any) -> Any:
        """Checks the shape and type of `data`, array or lazy, and returns it as [samples, ...]."""
        if hasattr(data, "iloc"):  # pandas indexes by label and not by position, so it is never left lazy.
            data = _array(self._by_name(data) if self.role == "input" else data)
        if self.role == "target" and _is_text(data):
            data = self._class_numbers(data)
        shape = tuple(data.shape)
        if shape and shape[1:] == self.sample_shape and data.dtype == self.dtype:
            return data
        if not self._holds_samples(shape):
            rows = self.sample_shape[0] if self.has_rows else 0
            is_stacked = rows and shape and shape[0] % rows == 0 and shape[1:] == self.sample_shape[1:]
            if not (is_stacked or shape == self.sample_shape == ()):
                raise DataError(self._shape_message(shape))
            data = np.reshape(
                data[:] if shape else data, (shape[0] // rows if rows else 1, *self.sample_shape)
            )
        self._check_dtype(np.dtype(data.dtype))
        return data

    def _by_name(self, frame: Any) -> Any:
        """Picks the model's columns from a DataFrame, or from a Series that is one of its rows."""
        from onert_train.data.naming import column_key, listed

        axis = frame.ndim - 1
        given = list(map(str, frame.axes[axis]))
        keys, wanted = list(map(column_key, given)), list(map(column_key, self.names))
        if len(set(wanted)) < len(wanted):
            keys, wanted = given, list(self.names)
        if keys != wanted and set(keys) & set(wanted):
            at, counts = {key: position for position, key in enumerate(keys)}, Counter(keys)
            if unclear := [name for name, key in zip(self.names, wanted, strict=True) if counts[key] != 1]:
                raise DataError(f"{self} needs one column named {listed(unclear)}, but has {listed(given)}")
            frame = frame.take([at[key] for key in wanted], axis=axis)
        # Columns of several types would become an array of objects.
        is_mixed = (
            axis and {dtype.kind for dtype in frame.dtypes} <= set("biuf") and frame.dtypes.nunique() > 1
        )
        return frame.astype(self.dtype) if is_mixed and self.dtype.kind == "f" else frame

    def _class_numbers(self, labels: Array) -> Array:
        from onert_train.data.naming import ClassIndex, listed

        texts, codes = distinct_texts(labels, str(self))
        index = ClassIndex(self.names)
        numbers = np.array([index.find(text, str(self)) for text in texts])
        if (numbers < 0).any():
            known = f"its classes are {listed(self.names)}" if self.names else "it does not name its classes"
            raise DataError(
                f"{self} holds {texts[numbers.argmin()]!r}, which the model does not know: {known}. "
                "Use Model.with_classes or ot.replace_head, or convert it to numbers"
            )
        if self.dtype.kind == "f" and self.sample_shape == (len(self.names),):
            return np.asarray(numbers[codes, None] == np.arange(len(self.names)))
        return np.reshape(numbers[codes], labels.shape)

    def _holds_samples(self, shape: Shape) -> bool:
        if not shape:
            return False
        # A target of one number per row may come with a last axis of 1, or without.
        spare_one = shape[1:] == (*self.sample_shape, 1) or (*shape[1:], 1) == self.sample_shape
        return shape[1:] == self.sample_shape or (self.role != "input" and spare_one)

    def _shape_message(self, shape: Shape) -> str:
        expected = ", ".join(["samples", *map(str, self.sample_shape)])
        message = f"{self} must have the shape [{expected}], but has {list(shape)}"
        bounds = self.bounds if self.role == "target" else None
        if bounds and self.dtype.kind == "i" and shape[1:] == (*self.sample_shape, bounds[1] + 1):
            return f"{message}; for one-hot labels, use categorical_crossentropy"
        if bounds and self.dtype.kind == "f" and shape[1:] == self.sample_shape[:-1]:
            return f"{message}; for class numbers, use sparse_categorical_crossentropy"
        if shape == self.sample_shape:
            return f"{message}; for a single sample, add the batch axis with x[None]"
        if len(shape) == 4 and (*shape[2:], shape[1]) == self.sample_shape:
            return f"{message}; the model wants channels last: x.transpose(0, 2, 3, 1)"
        return message

    def is_quantized(self, dtype: DType) -> bool:
        return self.quantization is not None and dtype.name == self.quantization.dtype.name

    def _check_dtype(self, dtype: DType) -> None:
        if self.is_quantized(dtype):
            return
        if dtype.kind not in "fiub":
            raise DataError(f"{self} must be {self.dtype.name}, but is {dtype.name}; convert it to numbers")
        if self.role == "input" and (dtype.kind == "f") != (self.dtype.kind == "f"):
            # Integers given for floats are usually pixels that nobody has scaled yet.
            advice = ", scaled as the model expects" if self.dtype.kind == "f" else ""
            advice += (
                f", or give quantized values as {self.quantization.dtype.name}" if self.quantization else ""
            )
            raise DataError(
                f"{self} must be {self.dtype.name}, but is {dtype.name}; convert it with astype{advice}"
            )

    def conform(self, batch: Any) -> Array:
        """Converts a batch to a contiguous array of the tensor's type. Copies only if it must."""
        given = np.asarray(batch)
        if self.quantization and self.is_quantized(given.dtype):
            given = self.quantization.real(given)
        bounds = self.bounds
        if bounds is None and self.dtype.kind in "iu" and given.dtype != self.dtype:
            bounds = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        if bounds is not None and given.size and not _is_within(given, *bounds):
            bad = given[~((given >= bounds[0]) & (given <= bounds[1]))]
            if (bad := bad if self.ignored is None else bad[bad != self.ignored]).size:
                raise DataError(f"{self} must be from {bounds[0]} to {bounds[1]}, but holds {bad[0]}")
        array = np.asarray(given, self.dtype, order="C")
        if given.dtype.kind == "f" and self.dtype.kind != "f" and (array != given).any():
            raise DataError(f"{self} must be whole numbers, but holds {given[array != given][0]}")
        return array if array.flags.aligned else array.copy()

    def stacked(self, samples: Array) -> Array:
        """Reshapes [samples, elements] to the file's own form, with the samples joined along axis 0."""
        rows = len(samples) * (self.sample_shape[0] if self.has_rows else 1)
        return samples.reshape(rows, *self.sample_shape[self.has_rows :])


def tensor_spec(
    role: str, name: str, type: TensorType, samples: int, quantization: Quantization | None = None
) -> TensorSpec:
    """Returns the spec of a tensor of the file that holds this many samples."""
    has_rows = bool(type.shape) and type.shape[0] != samples
    shape = (type.shape[0] // samples, *type.shape[1:]) if has_rows else type.shape[1:]
    return TensorSpec(role, name, type.dtype, shape, has_rows, quantization=quantization)


def with_names(tensor_specs: Sequence[TensorSpec], model: Model) -> list[TensorSpec]:
    """Gives a model's only input the names of its columns, or its only target those of its classes."""
    if len(tensor_specs) != 1:
        return list(tensor_specs)
    names = model.preprocessing.get("columns") if tensor_specs[0].role == "input" else model.classes
    return [replace(tensor_specs[0], names=tuple(map(str, names)) if isinstance(names, list | tuple) else ())]


def _is_within(values: Array, low: int, high: int) -> bool:
    # `min` and `max` take ten times as long to start, which shows in a small model's step.
    return bool(low <= values.item(values.argmin()) <= values.item(values.argmax()) <= high)


def _is_text(data: Any) -> bool:
    if not isinstance(data, np.ndarray):
        return False
    return data.dtype.kind in "UST" or (data.dtype.kind == "O" and any(isinstance(x, str) for x in data.flat))


def distinct_texts(labels: Array, origin: str) -> tuple[list[str], Array]:
    """Returns the distinct texts of an array of labels, and each label's position among them."""
    found: dict[str, int] = {}
    codes = np.empty(labels.size, np.int32)
    for at, label in enumerate(labels.reshape(-1).tolist()):
        text = label.decode(errors="replace") if isinstance(label, bytes) else label
        # astype(str) spells a missing value so.
        if not isinstance(text, str) or text.strip() in ("", "nan", "<NA>"):
            raise DataError(
                f"{origin}: sample {at} has {text!r} in place of a class's name. Correct or remove it."
            )
        codes[at] = found.setdefault(text, len(found))
    return list(found), codes


class _LazySamples:
    __slots__ = ("_data", "_indices", "_spec")

    def __init__(self, spec: TensorSpec, data: Any, indices: Array | range) -> None:
        self._spec, self._data, self._indices = spec, data, indices

    def __getitem__(self, samples: slice, /) -> Array:
        taken = self._indices[samples]
        return self._spec.conform(
            _read(self._data, slice(taken.start, taken.stop) if isinstance(taken, range) else taken)
        )


class Samples:
    """The user's data for some tensors, checked, and read a batch at a time."""

    def __init__(self, *sides: tuple[Sequence[TensorSpec], Any]) -> None:
        self._specs = [spec for specs, _ in sides for spec in specs]
        self.data = [
            spec.samples(data)
            for specs, given in sides
            for spec, data in zip(specs, one_array_each([spec.name for spec in specs], given), strict=True)
        ]
        counts = {int(data.shape[0]) for _, data in self._columns} or {1}
        if len(counts) > 1:
            sizes = ", ".join(f"{each} has {data.shape[0]}" for each, data in self._columns)
            raise DataError(f"all arrays must have the same number of samples, but {sizes}")
        self.count = counts.pop()
        if not self.count:
            raise DataError("the data has no samples")

    @property
    def _columns(self) -> Iterator[tuple[TensorSpec, Any]]:
        return zip(self._specs, self.data, strict=True)

    def for_epoch(self, seed: int, epoch: int) -> Samples:
        """Returns the samples as they are augmented in this epoch."""
        samples = copy(self)
        samples.data = [x.for_epoch(seed, epoch) if hasattr(x, "for_epoch") else x for x in self.data]
        return samples

    def cut(self, longest: int) -> Samples:
        """Returns the samples with their sequences cut to the bucket that holds this length."""
        samples = copy(self)
        samples.data = buckets.cut(self.data, longest)
        return samples

    def take(self, indices: Array | slice = slice(None)) -> list[Array]:
        return [each.conform(_read(data, indices)) for each, data in self._columns]

    def columns(self, indices: Array | range | None = None) -> list[LazyBatch]:
        """Returns lazy batches, which read only the slices that are asked for."""
        return [
            _LazySamples(each, data, range(self.count) if indices is None else indices)
            for each, data in self._columns
        ]

    def batches(self, size: int) -> Iterator[tuple[list[LazyBatch], int]]:
        spans = (range(start, min(start + size, self.count)) for start in range(0, self.count, size))
        return ((self.columns(each), len(each)) for each in spans)

    def check_targets(self, chunk: int = 4096) -> None:
        """Reads all bounded targets once, so that a bad label stops a run before it starts."""
        for each, data in self._columns:
            for start in range(0, self.count if each.bounds else 0, chunk):
                each.conform(_read(data, slice(start, start + chunk)))


def one_array_each(names: list[str], given: Any) -> list[Any]:
    """Returns the user's data for each of these tensors, as something with a shape."""
    if isinstance(given, Mapping):
        if given.keys() != set(names) or len(given) != len(names):
            raise DataError(f"expected arrays named {names}, but was given {list(given)}")
        return [_array_like(given[name]) for name in names]
    is_list = isinstance(given, (list, tuple))
    if len(names) == 1 and not (is_list and len(given) == 1 and getattr(given[0], "shape", None) is not None):
        # A list of numbers, or of samples, is one array.
        return [_array_like(given)]
    if not is_list or len(given) != len(names):
        count = len(given) if is_list else 1
        raise DataError(f"expected a list of {len(names)} arrays, for {names}, but was given {count}")
    return [_array_like(data) for data in given]


def _array_like(data: Any) -> Any:
    if type(data) is np.ndarray:
        return data
    if type(data).__name__ == "MaskedArray" and data.mask.any():
        raise DataError("a masked array has hidden values; fill them with .filled(), or drop those samples")
    is_lazy = isinstance(getattr(data, "dtype", None), np.dtype) and not isinstance(data, np.generic)
    return data if is_lazy or hasattr(data, "iloc") else _array(data)


def _array(data: Any) -> Array:
    try:
        return np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"a {type(data).__name__} could not be read as an array: {error}") from None


def _read(data: Any, indices: Array | slice) -> Any:
    if isinstance(data, np.ndarray):
        return data[indices]
    if isinstance(indices, slice):
        batch, count = np.asarray(data[indices]), len(range(data.shape[0])[indices])
    else:
        # Files are read fastest in rising order, and HDF5 reads no other.
        rising = np.sort(indices)
        batch, count = np.asarray(data[rising]), len(indices)
    if batch.shape != (count, *data.shape[1:]):
        raise DataError(
            f"indexing a {type(data).__name__} gave no array of its samples; make it a NumPy array"
        )
    return batch if isinstance(indices, slice) else batch[rising.searchsorted(indices)]


def prefetched(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Yields the same batches in the same order. Once they prove slow to make, a thread stays one ahead."""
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
