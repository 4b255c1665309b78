"""Finds the Constant nodes in which some exporters, such as Paddle's, keep a model's parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from onert_train.formats.onnx.tensors import Tensor
from onert_train.ir.errors import UnsupportedError

if TYPE_CHECKING:
    from onert_train.formats.onnx.file import Layer

_BIASED = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization")


def parameter_nodes(layers: Sequence[Layer], initializers: Iterable[Tensor]) -> list[tuple[Layer, Tensor]]:
    """Lists a graph's Constant nodes if they hold its parameters. Among initializers, they hold only literals."""
    nodes = {
        layer.outputs[0]: (layer, value.value)
        for layer in layers
        if layer.origin.kind == "Constant" and len(layer.outputs) == len(layer.attributes) == 1
        if layer.outputs[0] and (value := layer.attributes.get("value")) and isinstance(value.value, Tensor)
    }
    # A new head adds initializers, which may outweigh the rest.
    holds_a_layer = any(
        layer.origin.kind in _BIASED and len(layer.inputs) > 2 and all(x in nodes for x in layer.inputs[1:])
        for layer in layers
    )
    holds_most = _matrix_elements(tensor for _, tensor in nodes.values()) > _matrix_elements(initializers)
    return list(nodes.values()) if holds_a_layer or holds_most else []


def _matrix_elements(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        with suppress(UnsupportedError):
            type = tensor.type
            total += type.size if type.rank > 1 and (type.is_float or type.dtype.name.endswith("int8")) else 0
    return total
