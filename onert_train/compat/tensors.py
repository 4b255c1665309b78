"""A model's inputs and outputs as onert shows them, and the buffers that may stand for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

import numpy as np

from onert_train.compat.records import tensorinfo
from onert_train.ir import Array, Graph, Shape, TensorType
from onert_train.ir.errors import DataError
from onert_train.model.model import Model


def stored_types(graph: Graph, operands: Sequence[int]) -> list[TensorType]:
    """Returns the operands' types, with the file's integer type for a quantized tensor."""
    tensors = [graph.operands[each] for each in operands]
    return [TensorType((x.quantization or x.type).dtype, x.type.shape) for x in tensors]


def resized(model: Model, shapes: Sequence[Shape]) -> Model:
    """Traces the model at other shapes. onert lets a caller change even sizes that the file fixes."""
    return replace(model, graph=model.graph_at(shapes), dynamic_shapes=())


def info_of(type: TensorType) -> tensorinfo:
    return tensorinfo(type.dtype.name, type.rank, list(type.shape))


def as_array(role: str, buffer: Any) -> Array:
    try:
        array = np.asarray(buffer)
    except ValueError:
        raise DataError(f"{role} has rows of different lengths. Give a NumPy array") from None
    if array.dtype.kind not in "fiub":
        raise DataError(
            f"{role} must be an array of numbers, but is a {type(buffer).__name__} of {array.dtype}"
        )
    return array


def is_reshaped(given: Shape, wanted: Shape) -> bool:
    """Tells whether one shape only joins axes of the other. Channels first for channels last does not."""
    ours, theirs = ({1, *accumulate(shape, mul)} for shape in (given, wanted))
    return prod(given) == prod(wanted) and (ours <= theirs or theirs <= ours)


def require_fit(role: str, array: Array, shape: Shape) -> Array:
    if not is_reshaped(array.shape, shape):
        raise DataError(
            f"{role} must have the shape {list(shape)}, but has {list(array.shape)}. "
            "Give a whole batch, with its axes in the model's order"
        )
    return array


def bound(role: str, buffers: dict[int, Array], types: Sequence[TensorType]) -> list[Array]:
    """Returns what the borrowed buffers hold now, in the tensors' shapes."""
    for at in range(len(types)):
        if at not in buffers:
            raise DataError(f"{role} {at} has no buffer. Set one first")
    return [require_fit(f"{role} {at}", buffers[at], x.shape).reshape(x.shape) for at, x in enumerate(types)]
