"""Follows the batch axis through a graph, by each operation's own rule."""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd, prod

from onert_train.ir import BatchAxes, Graph, Op, Operation, TensorType
from onert_train.ops.base import scaled
from onert_train.ops.elementwise import Elementwise
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Concat, Reshape


def batch_axes(
    graph: Graph, copies: int, given: Mapping[int, int], joins: bool = False
) -> tuple[list[Operation], dict[int, int]] | None:
    """Returns the operations that do `copies` invocations at once, and each batched operand's batch axis.

    `given` holds those of the inputs. None if an operation might mix the invocations. A caller that `joins`
    them must broadcast along the batch what a Concat adds to each, such as a class token, and may find them taking
    turns along an inner operand's batch axis.
    """
    batch_axis, operations = dict(given), []
    # Where [time, batch] has been merged into the rows of a matrix, the invocations take turns so many times.
    turns: dict[int, int] = {}
    for operation in graph.operations:
        if not batch_axis.keys().isdisjoint(operation.inputs):
            op, axes = operation.op, tuple([batch_axis.get(operand) for operand in operation.inputs])
            types, own_turns = graph.types(operation.inputs), 1
            if joins and isinstance(op, Concat):
                common = next(axis for axis in axes if axis is not None)
                pairs = zip(types, axes, strict=True)
                axes = tuple([common if axis is None and x.shape[common] == 1 else axis for x, axis in pairs])
            if turns:
                own_turns, *others = {turns.get(x, 1) for x in operation.inputs if x in batch_axis}
                if others or (own_turns > 1 and not _takes_any_order(op, axes)):
                    return None
            if isinstance(op, Reshape) and (
                own_turns > 1 or (joins and _merges_time(graph, operation, batch_axis))
            ):
                outer = prod(types[0].shape[: axes[0]]) * own_turns
                rule, own_turns = _reshaped(op, copies, outer, types[0])
            else:
                rule = op.rebatch(copies, axes, types)
            if rule is None:
                return None
            operation = operation if rule[0] is op else operation._replace(op=rule[0])
            for output in operation.outputs:
                batch_axis[output] = rule[1]
                if own_turns > 1:
                    turns[output] = own_turns
        operations.append(operation)
    return (operations, batch_axis) if turns.keys().isdisjoint(graph.outputs) else None


def _merges_time(graph: Graph, operation: Operation, batch_axis: Mapping[int, int]) -> bool:
    """Tells whether a reshape gives [time, batch, ...] to a matrix product, as PyTorch's attention does."""
    (x,), (y,) = operation.inputs, operation.outputs
    if not batch_axis[x] or not graph.operands[x].type.size:
        return False
    users = (graph.operations[at] for at in graph.users[y])
    return any(isinstance(op, MatMul) and not op.transpose_a and inputs[0] == y for op, inputs, *_ in users)


def _reshaped(op: Reshape, copies: int, outer: int, x: TensorType) -> tuple[tuple[Op, int] | None, int]:
    """Rebatches a reshape of a tensor with `outer` elements outside its batch. Returns the result's turns too."""
    if len(op.shape) == 2 and op.shape[0] == outer:
        return (Reshape(scaled(op.shape, 0, copies)), 0), outer
    return op.rebatch(copies, (1,), (x.with_shape((outer, x.size // outer)),)), 1


def _takes_any_order(op: Op, axes: BatchAxes) -> bool:
    """Tells whether an operation treats the rows of a matrix alike, whichever invocation each belongs to."""
    is_product = type(op) is MatMul and not op.transpose_a and axes == (0, None)
    return is_product or isinstance(op, Elementwise | Reshape)


def follow_batch(
    graph: Graph, copies: int, joins: bool = False
) -> tuple[list[Operation], dict[int, int]] | None:
    """Returns the `batch_axes` of a graph whose inputs and outputs are all joined along axis 0."""
    if any(graph.operands[operand].type.rank == 0 for operand in graph.inputs):
        return None
    followed = batch_axes(graph, copies, dict.fromkeys(graph.inputs, 0), joins)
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
