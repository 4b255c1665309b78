"""Finds a model's head in its graph, reads its weights, and stores new ones in the same layout and scheme."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from onert_train.compiler.training.logits import output_activation
from onert_train.formats.exporting.editor import BIAS, KERNEL, FileEditor, FileOperator, Role
from onert_train.ir import FLOAT32, Array, Graph, Operation, TensorType
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.quantization import Quantization
from onert_train.ops.base import Differentiable
from onert_train.ops.convolution import Conv2D, Conv2DInputGradient
from onert_train.ops.elementwise import Add, Div, Elementwise, Exp, FloatFunction, Mul, Sub
from onert_train.ops.indexing import ArgMax, Gather
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import BroadcastTo, Copy, Reshape, Transpose
from onert_train.ops.pooling import Pool2D
from onert_train.ops.quantization import Scaled
from onert_train.ops.reduction import LogSoftmax, Reduction, Softmax
from onert_train.ops.rewriting import (
    preserves_values,
    walk_back,
)
from onert_train.ops.window import Sliding


class Head(NamedTuple):
    layer: FileOperator
    features: int
    units: int
    kernel_axis: int  # That of the classes.
    biases: list[
        tuple[FileOperator, int]
    ]  # Each with its position among the node's inputs, where it may be absent.
    axes: dict[int, int | None]  # For each operand from the layer on: the axis of the classes, if it has one.
    logits: set[int]  # Those of them that come before the softmax or sigmoid.
    activation: str | None


class NoHeadError(UnsupportedError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the model has no head that can be changed: {cause}. Name the classes' scores with `output`, or give "
            "it a new head with ot.add_head; `onert-train inspect` lists the operators"
        )


def find_head(editor: FileEditor[Any], output: int) -> Head:
    graph = editor.graph
    activations = graph.downstream(graph.inputs)
    layer_op = _last_layer_op(replace(graph, outputs=(output,)).pruned(), activations)
    layer, op = editor.nodes[layer_op.origin.position], layer_op.op
    roles = (Role.LAYER, Role.SIZED_LAYER, Role.MATMUL)
    if not isinstance(op, MatMul | Conv2D | Conv2DInputGradient) or layer.role not in roles:
        raise NoHeadError(f"its last layer, {layer_op.origin}, is no dense layer or convolution")
    if layer.inputs[1] is None or not layer.is_constant[1]:
        raise NoHeadError(f"the second factor of {layer_op.origin} is no weight")
    kernel, result = graph.types((layer.inputs[1], layer_op.outputs[0]))
    if not isinstance(op, MatMul) and op.groups != 1:
        raise NoHeadError(f"its last layer, {layer_op.origin}, is a convolution in groups")
    if isinstance(op, MatMul) and (kernel.rank < 2 or prod(kernel.shape[:-2]) != 1):
        raise NoHeadError(f"the kernel of {layer_op.origin} is {kernel}, and no single matrix")
    if not kernel.size:
        raise NoHeadError(f"the kernel of {layer_op.origin} is empty")
    units = result.shape[-1]
    axes, logits, tail = _follow(graph, layer_op, activations)
    if any(after in axes for _, after in graph.state):
        raise NoHeadError("it keeps its last layer's result in a variable")
    head = Head(
        layer,
        kernel.size // units,
        units,
        kernel_axis(graph, layer_op),
        [],
        axes,
        logits,
        output_activation(graph, output),
    )
    head = head._replace(biases=find_biases(editor, head))
    if not (head.activation or any(isinstance(x.op, Softmax | LogSoftmax | ArgMax) for x in tail)):
        for each in filter(_is_activation, tail):
            raise NoHeadError(
                f"{each.origin} has an activation function, and the output is no softmax or sigmoid"
            )
    adders = {layer.position, *(node.position for node, _ in head.biases)}
    for each in tail:
        if each.origin.position not in adders and _has_constant_per_class(graph, each, head, activations):
            raise NoHeadError(f"{each.origin} has a constant for each class")
    return head


def kernel_axis(graph: Graph, layer_op: Operation) -> int:
    """Returns the axis of a dense layer's or a convolution's outputs, in the kernel as the file's operator takes it."""
    op, kernel = layer_op.op, layer_op.inputs[1]
    if isinstance(op, MatMul):
        return graph.operands[kernel].type.rank - (2 if op.transpose_b else 1)
    _, moves = walk_back(graph, kernel, lambda each: each.origin == layer_op.origin)
    axis = 3 if isinstance(op, Conv2DInputGradient) else 0
    return next((each.op.order[axis] for each in moves if isinstance(each.op, Transpose)), axis)


def _last_layer_op(graph: Graph, activations: set[int]) -> Operation:
    for operation in reversed(graph.operations):
        op = operation.op
        has_kernel = isinstance(op, Differentiable) and "kernel" in op.weight_kinds.values()
        if has_kernel and operation.outputs[0] in activations:
            return operation
    raise NoHeadError("no dense layer or convolution leads to its output")


def _follow(
    graph: Graph, layer_op: Operation, activations: set[int]
) -> tuple[dict[int, int | None], set[int], list[Operation]]:
    start = layer_op.outputs[0]
    axes: dict[int, int | None] = {start: graph.operands[start].type.rank - 1}
    logits, tail = {start}, []
    for operation in graph.operations:
        if axes.keys().isdisjoint(operation.inputs):
            continue
        if any(x in activations and x not in axes for x in operation.inputs):
            raise NoHeadError(f"{operation.origin} mixes the last layer's result with other activations")
        op, result = operation.op, operation.outputs[0]
        axes[result] = _axis_after(graph, operation, axes)
        is_nonlinear = isinstance(op, Softmax | LogSoftmax | Exp | FloatFunction) and not op.preserves_values
        if not is_nonlinear and all(x in logits for x in operation.inputs if x in axes):
            logits.add(result)
        tail.append(operation)
    return axes, logits, tail


def _axis_after(graph: Graph, operation: Operation, axes: dict[int, int | None]) -> int | None:
    op = operation.op
    x, axis = next(((x, axes[x]) for x in operation.inputs if axes.get(x) is not None), (0, None))
    before, after = (type.shape for type in graph.types((x, operation.outputs[0])))
    if isinstance(op, Elementwise | BroadcastTo | Copy):
        return None if axis is None else axis + len(after) - len(before)
    if isinstance(op, Transpose):
        return None if axis is None else op.order.index(axis)
    if isinstance(op, Reduction):
        return None if axis in op.axes else axis
    if isinstance(op, ArgMax) and op.axis == axis:
        return None
    if (isinstance(op, Softmax | LogSoftmax) and op.axis == axis) or (isinstance(op, Pool2D) and axis == 3):
        return axis
    # A resize gathers rows and columns.
    if (
        isinstance(op, Gather)
        and operation.inputs[0] in axes
        and op.axis != axis
        and len(before) == len(after)
    ):
        return axis
    if isinstance(op, Reshape):
        if axis is None:
            return None
        # Axis 0 of size 1 is the batch, and no single class.
        for at in reversed(range(before[axis] == 1, len(after))):
            if after[at] == before[axis] and prod(after[at:]) == prod(before[axis:]):
                return at
        raise NoHeadError(
            f"{operation.origin} leaves the last layer's {before[axis]} unit(s) no axis of their own"
        )
    raise NoHeadError(f"{operation.origin} lies behind its last layer")


def find_biases(editor: FileEditor[Any], head: Head) -> list[tuple[FileOperator, int]]:
    """Finds the constants that are added to the logits, one number for each class."""
    found = [
        (node, slot)
        for node in editor.nodes
        if node.role is Role.ADD and node.output in head.logits and head.axes[node.output] is not None
        for slot, bias in enumerate(node.inputs)
        if bias is not None and node.is_constant[slot] and editor.graph.operands[bias].type.size == head.units
    ]
    if head.layer.role is Role.SIZED_LAYER:  # Its first versions take no bias, so it is given none.
        return [(head.layer, 3) for x in head.layer.inputs[3:] if x is not None] + found
    has_own = any(x is not None for x in head.layer.inputs[2:])
    return [(head.layer, 2), *found] if head.layer.role is Role.LAYER and (has_own or not found) else found


def _is_activation(operation: Operation) -> bool:
    op = operation.op
    return isinstance(op, Elementwise) and not (
        op.preserves_values or isinstance(op, Add | Sub | Mul | Div | Scaled)
    )


def _has_constant_per_class(graph: Graph, operation: Operation, head: Head, activations: set[int]) -> bool:
    if (axis := head.axes[operation.outputs[0]]) is None or isinstance(operation.op, Gather):
        return False
    from_end = graph.operands[operation.outputs[0]].type.rank - axis
    constants = graph.types(x for x in operation.inputs if x not in activations)
    return any(type.rank >= from_end and type.shape[-from_end] > 1 for type in constants)


def channel_axis(graph: Graph, operand: int) -> int:
    """Returns the last axis, or where transposes have moved it since the last layer, as in a channels-first file."""
    activations, rank = graph.downstream(graph.inputs), graph.operands[operand].type.rank
    order = list(range(rank))  # For each axis of the features: that of `operand`.
    while (maker := graph.definition(operand)) and not isinstance(maker.op, MatMul | Sliding | Reshape):
        earlier = [x for x in maker.inputs if x in activations and graph.operands[x].type.rank == rank]
        if not earlier:
            break
        operand = earlier[0]
        if isinstance(maker.op, Transpose):
            order = [maker.op.order[axis] for axis in order]
    return order.index(rank - 1) or rank - 1


class _Constant:
    """A weight as its layer reads it, and how it is stored."""

    def __init__(self, editor: FileEditor[Any], operand: int | None) -> None:
        assert operand is not None
        graph, self._editor, self._operand = editor.graph, editor, operand
        self.type: TensorType = graph.operands[operand].type

        def is_plain_cast(x: Operation) -> bool:
            is_stored = graph.operands[x.outputs[0]].quantization
            return isinstance(x.op, Elementwise) and preserves_values(x) and not is_stored

        self._stored = graph.operands[walk_back(graph, operand, is_plain_cast)[0]]
        self.quantization: Quantization | None = self._stored.quantization

    def real(self) -> Array:
        real = self._stored.real
        if (real := self._editor.known(self._operand) if real is None else real) is None:
            raise NoHeadError("the weights of its last layer are computed, in a way that cannot be followed")
        return real


def old_weights(editor: FileEditor[Any], head: Head) -> tuple[Array, list[Array]]:
    """Returns the kernel with a row for each class, and each bias, as real values."""
    kernel = np.moveaxis(_Constant(editor, head.layer.inputs[1]).real(), head.kernel_axis, 0)
    return kernel.reshape(head.units, -1), [_old_bias(editor, head, *each) for each in head.biases]


def _old_bias(editor: FileEditor[Any], head: Head, node: FileOperator, slot: int) -> Array:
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
    input = graph.operands[layer.inputs[2 if layer.role is Role.SIZED_LAYER else 0] or 0].quantization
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
        new.scale.reshape(-1)[:kept] = old.scale.ravel()
        new.zero_point.reshape(-1)[:kept] = old.zero_point.ravel()
    return new


def set_size(editor: FileEditor[Any], node: FileOperator, slot: int, entry: int, size: int) -> None:
    """Changes one entry of a shape that the node reads, unless that follows by itself."""
    operand, feeder = node.inputs[slot], node.feeders[slot]
    if operand is not None and node.is_constant[slot]:
        sizes = editor.known(operand)
        if sizes is not None and entry < sizes.size and sizes.flat[entry] > 0:
            sizes = sizes.copy()
            sizes.flat[entry] = size
            editor.set_input(node.position, slot, sizes, name="head/shape")
    elif feeder is not None and (maker := editor.nodes[feeder]).role in (Role.JOIN, Role.RELAY):
        for at, part in enumerate(maker.inputs):
            length = 0 if part is None else editor.graph.operands[part].type.size
            if 0 <= entry < length:
                set_size(editor, maker, at, entry, size)
            entry -= length
