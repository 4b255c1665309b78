"""Matches stored arrays to a model's inputs and outputs, where that can be done in only one way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from onert_train.data.batching import TensorSpec, tensor_spec
from onert_train.data.naming import Role
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.rows import Rows, value_range
from onert_train.data.view import SampleView
from onert_train.ir import FLOAT32, FLOAT64, INT32, Shape
from onert_train.ir.errors import DataError, UnsupportedError
from onert_train.ir.types import UNKNOWN, ceil_div, fits, shown
from onert_train.model.model import Model
from onert_train.ops.base import Unsupported
from onert_train.ops.batching import model_batch_size
from onert_train.ops.outputs import describe_output, without_axis

NEW_CLASSES = (
    "To train for the data's classes, use `new_head=True` (ot.replace_head); "
    "to keep the model's as well, `add_classes=True` (ot.add_classes)."
)
_SAMPLES = 16
_VALUES = 1 << 16
_FEW_LEVELS = 8


def counting_from_one(classes: int) -> str:
    names = ",".join(map(str, range(1, classes + 1))) if classes < 6 else f"1,2,...,{classes}"
    return f"These labels seem to count from 1: subtract 1, or add `class_names=[{names}]`."


def tensor_specs(model: Model, role: Role) -> list[TensorSpec]:
    graph = model.graph
    side, operands = ("input", graph.inputs) if role == "x" else ("output", graph.outputs)
    tensors = [graph.operands[operand] for operand in operands]
    found = [tensor_spec(side, x.name, x.type, model_batch_size(graph), x.quantization) for x in tensors]
    axes = [describe_output(graph, operand).class_axis if role == "y" else -1 for operand in operands]
    return [replace(each, class_axis=axis) for each, axis in zip(found, axes, strict=True)]


def sized_for(model: Model, stored: Sequence[Shape]) -> Model:
    """Returns the model with its dynamic dimensions taken from arrays of these shapes, one for each input."""
    shapes = [type.shape for type in model.graph.types(model.graph.inputs)]
    for at, (type, given) in enumerate(zip(model.input_types, stored, strict=True)):
        if UNKNOWN in type.shape[1:]:
            shapes[at] = (abs(shapes[at][0]), *_filled(type.shape[1:], given[1:]))
    graph = model.graph_at(shapes)
    # An unsupported operator leaves the outputs' shapes unknown, and the labels would get the blame.
    for each in graph.pruned().operations if any(y.is_dynamic for y in graph.types(graph.outputs)) else ():
        if isinstance(each.op, Unsupported):
            raise UnsupportedError(f"the model cannot take this data: {each.origin}: {each.op.reason}")
    return replace(model, graph=graph)


def _filled(pattern: Shape, given: Shape) -> Shape:
    """As elsewhere, the data may leave out the axes that the model fixes at one."""
    if fits(given, pattern):
        return given
    if fits(given, _without_ones(pattern)):
        sizes = iter(given)
        return tuple([1 if size == 1 else next(sizes) for size in pattern])
    raise DataError(
        f"the data has samples of shape {list(given)}, but the model takes {shown(pattern)}, where ? is any size"
    )


def as_input(stored: Rows, origin: str, tensor: TensorSpec, is_scaled: bool = False) -> SampleView:
    """Views an array as floats for a float input. Values for any other input keep their type, for the trainer to judge.

    So do values in a quantized input's own type, unless they are to be scaled to real ones.
    """
    wanted = tensor.sample_shape
    if stored.dtype.kind in "US":
        raise DataError(
            f"{origin} holds text, but the model's input {tensor.name!r} takes numbers. Encode it."
        )
    if not _has_same_order(stored.shape[1:], wanted):
        raise DataError(
            f"{origin} has samples of shape {list(stored.shape[1:])}, but the model's input {tensor.name!r} "
            f"takes {list(wanted)}. {_shape_advice(stored.shape, wanted)}"
        )
    is_real = tensor.dtype.kind == "f" and (is_scaled or not tensor.is_quantized(stored.dtype))
    dtype = tensor.dtype if is_real else stored.dtype.newbyteorder("=")
    return SampleView(stored, origin, dtype, wanted)


def as_labels(stored: Rows, origin: str, tensor: TensorSpec, place: Callable[[int], str]) -> SampleView:
    """Views labels as floats in the output's shape, or as class numbers, which lack the output's class axis."""
    given, wanted = stored.shape[1:], tensor.sample_shape
    if _has_same_order(given, wanted):
        return SampleView(stored, origin, FLOAT32, wanted)
    positions = without_axis(wanted, tensor.class_axis)
    if _without_ones(given) != _without_ones(positions):
        raise DataError(
            f"{origin} has labels of shape {list(given)}, but the model's output {tensor.name!r} needs "
            f"values of shape {list(wanted)} or class numbers of shape {list(positions)}. "
            f"{_shape_advice(stored.shape, wanted)}"
        )
    _check_class_numbers(
        SampleView(stored, origin, FLOAT64, (prod(given),)), wanted[tensor.class_axis], place
    )
    return SampleView(stored, origin, INT32, positions)


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _has_same_order(given: Shape, wanted: Shape) -> bool:
    """Tells whether the shapes differ only by axes of length one, or `wanted` is `given` flattened."""
    return _without_ones(wanted) in (_without_ones(given), (prod(given),))


def _shape_advice(stored: Shape, wanted: Shape) -> str:
    given, needed = _without_ones(stored[1:]), _without_ones(wanted)
    if _without_ones(stored) == needed:
        return "It looks like a single sample; samples go along a first axis."
    if sorted(given) == sorted(needed):
        return "The axes are in another order, such as channels first; reorder them with numpy.transpose."
    if prod(given) == prod(needed):
        return "The sizes agree, but the order of the values is unknown; reshape the array and save it again."
    return "Use data of the model's shape, with samples along the first axis."


def _check_class_numbers(labels: SampleView, classes: int, place: Callable[[int], str]) -> None:
    start = 0
    for chunk in labels.chunks():
        wrong = (chunk != np.floor(chunk)) | (chunk < 0) | (chunk >= classes)
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            raise DataError(
                f"{place(start + row)} has label {chunk[row, column]:g}, but the model has "
                f"{classes} classes, numbered 0 to {classes - 1}."
                + (f" {counting_from_one(classes)}" if value_range(labels.stored) == (1, classes) else "")
                + (f" {NEW_CLASSES}" if chunk[row, column].is_integer() else "")
            )
        start += len(chunk)


def lost_levels(x: Sequence[SampleView], used: Preprocessing, model: Model) -> str | None:
    """Describes the fault, if the scaled samples fall on a few of an input's levels or mostly beyond them."""
    for samples, tensor in zip(x, tensor_specs(model, "x"), strict=True):
        quantization = tensor.quantization
        if not (used.has_scaling and quantization and samples.dtype.kind == "f" and len(samples)):
            continue
        rows = range(0, len(samples), ceil_div(len(samples), _SAMPLES))
        stride = len(rows) * prod(samples.sample_shape) // _VALUES | 1
        # One at a time, since an image as floats may take megabytes.
        values = np.unique(np.concatenate([samples[at : at + 1].ravel()[::stride].copy() for at in rows]))
        values = values[np.isfinite(values)]
        if quantization.scale.size != 1 or len(values) < 2 * _FEW_LEVELS:
            continue
        low, high = (bound.item() for bound in quantization.bounds)
        levels = len(np.unique(quantization.stored(values)))
        beyond = np.mean((values < low) | (values > high))
        if levels <= _FEW_LEVELS or beyond > 0.5:
            effect = f"{levels} level(s) remain" if levels <= _FEW_LEVELS else f"{beyond:.0%} are clipped"
            return (
                f"the model's input is quantized from {low:.4g} to {high:.4g}, but the scaling gives values from "
                f"{values[0]:.4g} to {values[-1]:.4g}, of which {effect}. Give a `scale` and `offset` that fill "
                "that range. Images fill it by themselves if no scaling is given or saved."
            )
    return None
