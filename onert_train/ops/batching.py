"""Follows the batch axis through a graph, by each operation's own rule."""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd

from onert_train.ir import Graph, Operation
from onert_train.ops.movement import Concat


def batch_axes(
    graph: Graph, copies: int, given: Mapping[int, int], spreads: bool = False
) -> tuple[list[Operation], dict[int, int]] | None:
    """Returns the operations that do `copies` invocations at once, and each batched operand's batch axis.

    `given` holds those of the inputs. None if an operation might mix the invocations. If it `spreads`, the
    caller will broadcast along the batch what a Concat joins to every invocation, such as a class token.
    """
    batch_axis, operations = dict(given), []
    for operation in graph.operations:
        if not batch_axis.keys().isdisjoint(operation.inputs):
            axes = tuple([batch_axis.get(operand) for operand in operation.inputs])
            types = graph.types(operation.inputs)
            if spreads and isinstance(operation.op, Concat):
                common = next(axis for axis in axes if axis is not None)
                axes = tuple(
                    [
                        common if x.shape[common] == 1 and axis is None else axis
                        for x, axis in zip(types, axes, strict=True)
                    ]
                )
            rule = operation.op.rebatch(copies, axes, types)
            if rule is None:
                return None
            operation = operation if rule[0] is operation.op else operation._replace(op=rule[0])
            for output in operation.outputs:
                batch_axis[output] = rule[1]
        operations.append(operation)
    return operations, batch_axis


def follow_batch(graph: Graph, copies: int) -> tuple[list[Operation], dict[int, int]] | None:
    """Returns the `batch_axes` of a graph whose inputs and outputs are all joined along axis 0."""
    if any(graph.operands[operand].type.rank == 0 for operand in graph.inputs):
        return None
    followed = batch_axes(graph, copies, dict.fromkeys(graph.inputs, 0), spreads=True)
    return followed if followed and all(followed[1].get(output) == 0 for output in graph.outputs) else None


def model_batch_size(graph: Graph) -> int:
    """Returns the file's batch size, if its samples provably never meet. Otherwise one invocation is one sample."""
    ends = graph.types((*graph.inputs, *graph.outputs))
    samples = gcd(*(type.shape[0] if type.shape else 1 for type in ends))
    followed = follow_batch(graph.pruned(), 2) if samples > 1 else None
    if followed is None:
        return 1
    sizes = (graph.operands[operand].type.shape[axis] for operand, axis in followed[1].items())
    return samples if all(size % samples == 0 for size in sizes) else 1
