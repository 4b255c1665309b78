"""Reads a head's weights, and stores new ones in the same layout and scheme."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onert_train.adapt.head_search import Head, NoHeadError
from onert_train.formats.exporting.editor import BIAS, KERNEL, FileEditor, Node
from onert_train.ir import FLOAT32, Array, TensorType
from onert_train.ir.quantization import Quantization
from onert_train.ops.elementwise import Elementwise


class _Constant:
    """A weight as its layer reads it, and how it is stored."""

    def __init__(self, editor: FileEditor[Any], operand: int | None) -> None:
        assert operand is not None
        graph, self._draft, self._operand = editor.graph, editor, operand
        self.type: TensorType = graph.operands[operand].type
        while not graph.operands[operand].quantization and (maker := graph.definition(operand)):
            if not (isinstance(maker.op, Elementwise) and maker.op.preserves_values):
                break
            operand = maker.inputs[0]
        self._stored = graph.operands[operand]
        self.quantization: Quantization | None = self._stored.quantization

    def real(self) -> Array:
        real = self._stored.real
        if (real := self._draft.known(self._operand) if real is None else real) is None:
            raise NoHeadError("the weights of its last layer are computed, in a way that cannot be followed")
        return real


def old_weights(editor: FileEditor[Any], head: Head) -> tuple[Array, list[Array]]:
    """The kernel with a row for each class, and each bias, as real values."""
    kernel = np.moveaxis(_Constant(editor, head.layer.inputs[1]).real(), head.kernel_axis, 0)
    return kernel.reshape(head.units, -1), [_old_bias(editor, head, *each) for each in head.biases]


def _old_bias(editor: FileEditor[Any], head: Head, node: Node, slot: int) -> Array:
    if slot >= len(node.inputs) or node.inputs[slot] is None:
        return np.zeros(head.units, FLOAT32)
    bias = _Constant(editor, node.inputs[slot]).real()
    if bias.size not in (1, head.units):
        raise NoHeadError(f"its last bias has {bias.size} elements for {head.units} classes")
    return np.resize(bias, head.units)


def set_weights(
    editor: FileEditor[Any], head: Head, rows: Array, biases: Sequence[Array], kept: int
) -> list[str]:
    """Stores them as the old ones were. The first `kept` classes keep their integers."""
    layer, axis, graph = head.layer, head.kernel_axis, editor.graph
    old = _Constant(editor, layer.inputs[1])
    others = old.type.shape[:axis] + old.type.shape[axis + 1 :]
    kernel = np.moveaxis(rows.reshape(len(rows), *others), 0, axis).astype(old.type.dtype)
    scheme = old.quantization and _kernel_scheme(old.quantization, kernel, axis, kept)
    names = [editor.set_input(layer.position, 1, kernel, scheme, KERNEL)]
    input = graph.operands[layer.inputs[0] or 0].quantization
    for (node, slot), bias in zip(head.biases, biases, strict=True):
        stored = node.inputs[slot] if slot < len(node.inputs) else None
        own = None if stored is None else _Constant(editor, stored).quantization
        if own and own.dtype.itemsize < 4 and not own.scale.ndim:
            # Zeros give no range to go by, and the scale grows with the bias.
            own = own if kept else own.spanning(np.array(-1, FLOAT32), np.array(1, FLOAT32))
        elif scheme and input and node is layer and scheme.scale.size in (1, len(bias)):
            scale = np.asarray(input.scale * scheme.scale).reshape(-1 if scheme.scale.ndim else ())
            dtype = own.dtype if own else editor.bias_dtype(input.dtype)
            own = Quantization(dtype, scale, np.zeros_like(scale))
        else:
            own = None
        assert node.output is not None
        behind = (
            0 if node is layer else graph.operands[node.output].type.rank - 1 - (head.axes[node.output] or 0)
        )
        array = bias.astype(old.type.dtype if stored is None else graph.operands[stored].type.dtype)
        names.append(editor.set_input(node.position, slot, array.reshape(-1, *[1] * behind), own, BIAS))
    return names


def _kernel_scheme(old: Quantization, kernel: Array, axis: int, kept: int) -> Quantization:
    if old.scale.size == 1 or old.scale.shape[axis] == 1:
        # A weighted mean of the old rows lies within their range.
        return old if kept else old.spanning(np.asarray(kernel.min()), np.asarray(kernel.max()))
    others = tuple(at for at in range(kernel.ndim) if at != axis)
    low, high = kernel.min(others, keepdims=True), kernel.max(others, keepdims=True)
    new = replace(old, zero_point=np.resize(old.zero_point, low.shape)).spanning(low, high)
    if kept:
        new.scale.reshape(-1)[:kept], new.zero_point.reshape(-1)[:kept] = (
            old.scale.ravel(),
            old.zero_point.ravel(),
        )
    return new
