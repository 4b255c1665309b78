"""Finds the layer that makes a model's classes, and follows them from there to the outputs."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from onert_train.compiler.training.logits import output_activation
from onert_train.formats.exporting.editor import FileEditor, Node, Role
from onert_train.ir import Graph, Operation
from onert_train.ir.errors import UnsupportedError
from onert_train.ops.base import Differentiable
from onert_train.ops.convolution import Conv2D
from onert_train.ops.elementwise import Add, Div, Elementwise, Exp, FloatFunction, Mul, Sub
from onert_train.ops.indexing import ArgMax
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import BroadcastTo, Copy, Reshape, Transpose
from onert_train.ops.pooling import Pool2D
from onert_train.ops.quantization import Scaled
from onert_train.ops.reduction import LogSoftmax, Reduction, Softmax
from onert_train.ops.window import Sliding


class Head(NamedTuple):
    layer: Node
    features: int
    units: int
    kernel_axis: int  # That of the classes.
    biases: list[tuple[Node, int]]  # Each with its position among the node's inputs, where it may be absent.
    axes: dict[int, int | None]  # For each operand from the layer on: the axis of the classes, if it has one.
    logits: set[int]  # Those of them that come before the softmax or sigmoid.
    activation: str | None


class NoHeadError(UnsupportedError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the model has no head that can be changed: {cause}. Name the classes' scores with output=, or give "
            "it a new head with ot.add_head; `onert-train inspect` lists the operators"
        )


def find_head(editor: FileEditor[Any], output: int) -> Head:
    graph = editor.graph
    activations = graph.downstream(graph.inputs)
    product = _last_product(replace(graph, outputs=(output,)).pruned(), activations)
    layer, op = editor.nodes[product.origin.position], product.op
    if not isinstance(op, MatMul | Conv2D) or layer.role not in (Role.LAYER, Role.PRODUCT):
        raise NoHeadError(f"its last layer, {product.origin}, is no dense layer or 1x1 convolution")
    if layer.inputs[1] is None or not layer.is_constant[1]:
        raise NoHeadError(f"the second factor of {product.origin} is no weight")
    kernel, result = graph.types((layer.inputs[1], product.outputs[0]))
    if isinstance(op, Conv2D) and (op.groups != 1 or prod(op.window.size) != 1):
        raise NoHeadError(f"its last layer, {product.origin}, is a convolution in groups or larger than 1x1")
    if isinstance(op, MatMul) and (kernel.rank < 2 or prod(kernel.shape[:-2]) != 1):
        raise NoHeadError(f"the kernel of {product.origin} is {kernel}, and no single matrix")
    if not kernel.size:
        raise NoHeadError(f"the kernel of {product.origin} is empty")
    units = result.shape[-1]
    kernel_axis = kernel.rank - (2 if op.transpose_b else 1) if isinstance(op, MatMul) else 0
    axes, logits, tail = _follow(graph, product, activations)
    if any(after in axes for _, after in graph.state):
        raise NoHeadError("it keeps its last layer's result in a variable")
    head = Head(
        layer, kernel.size // units, units, kernel_axis, [], axes, logits, output_activation(graph, output)
    )
    head = head._replace(biases=_biases(editor, head))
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


def _last_product(graph: Graph, activations: set[int]) -> Operation:
    for operation in reversed(graph.operations):
        op = operation.op
        has_kernel = isinstance(op, Differentiable) and "kernel" in op.weight_kinds.values()
        if has_kernel and operation.outputs[0] in activations:
            return operation
    raise NoHeadError("no dense layer or convolution leads to its output")


def _follow(
    graph: Graph, product: Operation, activations: set[int]
) -> tuple[dict[int, int | None], set[int], list[Operation]]:
    start = product.outputs[0]
    axes: dict[int, int | None] = {start: graph.operands[start].type.rank - 1}
    logits, tail = {start}, []
    for operation in graph.operations:
        if axes.keys().isdisjoint(operation.inputs):
            continue
        if any(x in activations and x not in axes for x in operation.inputs):
            raise NoHeadError(f"{operation.origin} mixes the last layer's result with other activations")
        op, result = operation.op, operation.outputs[0]
        axes[result] = _axis_after(graph, operation, axes)
        bends = isinstance(op, Softmax | LogSoftmax | Exp | FloatFunction) and not op.preserves_values
        if not bends and all(x in logits for x in operation.inputs if x in axes):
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


def _biases(editor: FileEditor[Any], head: Head) -> list[tuple[Node, int]]:
    """The constants that are added to the logits, one number for each class."""
    found = [
        (node, slot)
        for node in editor.nodes
        if node.role is Role.ADD and node.output in head.logits and head.axes[node.output] is not None
        for slot, bias in enumerate(node.inputs)
        if bias is not None and node.is_constant[slot] and editor.graph.operands[bias].type.size == head.units
    ]
    has_own = any(x is not None for x in head.layer.inputs[2:])
    return [(head.layer, 2), *found] if head.layer.role is Role.LAYER and (has_own or not found) else found


def _is_activation(operation: Operation) -> bool:
    op = operation.op
    return isinstance(op, Elementwise) and not (
        op.preserves_values or isinstance(op, Add | Sub | Mul | Div | Scaled)
    )


def _has_constant_per_class(graph: Graph, operation: Operation, head: Head, activations: set[int]) -> bool:
    if (axis := head.axes[operation.outputs[0]]) is None:
        return False
    from_end = graph.operands[operation.outputs[0]].type.rank - axis
    constants = graph.types(x for x in operation.inputs if x not in activations)
    return any(type.rank >= from_end and type.shape[-from_end] > 1 for type in constants)


def channel_axis(graph: Graph, operand: int) -> int:
    """The last axis, or where transposes have moved it since the last layer, as in a channels-first file."""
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
