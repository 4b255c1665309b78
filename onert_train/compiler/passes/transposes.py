"""Changes the layout of images, and then removes the transposes that this would leave between layers."""

from __future__ import annotations

from collections.abc import Callable, Collection

from onert_train.ir import Graph, Op, Operand, Operation
from onert_train.ops.base import inverse, reordered
from onert_train.ops.layout import IMAGES, TO_CHANNELS_FIRST, TO_CHANNELS_LAST, ChannelsFirst
from onert_train.ops.movement import Reshape, Transpose


class _Rewrite:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.operands = list(graph.operands)
        self.operations: list[Operation] = []

    def add(self, like: Operation, op: Op, *inputs: int, output: int | None = None) -> int:
        if output is None:
            (type,) = op.output_types(*[self.operands[operand].type for operand in inputs])
            self.operands.append(Operand(type))
            output = len(self.operands) - 1
        self.operations.append(like._replace(op=op, inputs=inputs, outputs=(output,)))
        return output

    def transpose(self, like: Operation, x: int, order: tuple[int, ...], output: int | None = None) -> int:
        shape = self.operands[x].type.shape
        moved = [axis for axis in order if shape[axis] != 1]
        op = Reshape(reordered(shape, order)) if moved == sorted(moved) else Transpose(order)
        return self.add(like, op, x, output=output)

    def finish(self) -> Graph:
        return Graph(tuple(self.operands), tuple(self.operations), self.graph.inputs, self.graph.outputs)


def put_channels_first(graph: Graph, backends: Collection[str]) -> Graph:
    """Makes these backends work on [batch, channels, height, width], from one layer to the next."""
    rewrite = _Rewrite(graph)
    for operation in graph.operations:
        if operation.backend not in backends or type(operation.op) not in IMAGES:
            rewrite.operations.append(operation)
            continue
        (images, gives_image), (output,) = IMAGES[type(operation.op)], operation.outputs
        inputs = [
            rewrite.add(operation, Transpose(TO_CHANNELS_FIRST), operand) if at in images else operand
            for at, operand in enumerate(operation.inputs)
        ]
        result = rewrite.add(
            operation, ChannelsFirst(operation.op), *inputs, output=None if gives_image else output
        )
        if gives_image:
            rewrite.add(operation, Transpose(TO_CHANNELS_LAST), result, output=output)
    return sink_transposes(
        rewrite.finish(), TO_CHANNELS_LAST, lambda operation: operation.backend in backends
    )


def sink_transposes(graph: Graph, order: tuple[int, ...], may_change: Callable[[Operation], bool]) -> Graph:
    """Moves each transpose by `order` down past the operations that have a `permuted` rule, until it cancels.

    Every operand stays defined, by a transpose that is pruned if nothing reads it.
    """
    rewrite, back = _Rewrite(graph), inverse(order)
    before: dict[int, int] = {}  # For each operand that is a transpose by `order`, what it is a transpose of.
    made: dict[int, int] = {}  # The same, for those that had to be transposed back to find out.

    def untransposed(like: Operation, x: int) -> int:
        shape = rewrite.operands[x].type.shape
        if x in before or not shape:
            return before.get(x, x)
        if x not in made:
            # Broadcasting aligns the last axes, so an operand of lower rank gets its leading ones first.
            full = (1,) * (len(order) - len(shape)) + shape
            made[x] = rewrite.transpose(
                like, x if full == shape else rewrite.add(like, Reshape(full), x), back
            )
        return made[x]

    for operation in graph.operations:
        op, inputs = operation.op, operation.inputs
        if not may_change(operation) or len(operation.outputs) != 1:
            rewrite.operations.append(operation)
            continue
        (output,) = operation.outputs
        if isinstance(op, Transpose) and inputs[0] in before:
            rewrite.transpose(operation, before[inputs[0]], reordered(order, op.order), output)
        elif isinstance(op, Transpose) and op.order == back and inputs[0] in made:
            rewrite.add(operation, Reshape(graph.operands[output].type.shape), made[inputs[0]], output=output)
        elif isinstance(op, Transpose):
            rewrite.transpose(operation, inputs[0], op.order, output)
            if op.order == order:
                before[output] = inputs[0]
            elif op.order == back:
                made[inputs[0]] = output
        elif (
            any(operand in before for operand in inputs)
            and graph.operands[output].type.rank == len(order)
            and (permuted := op.permuted(back)) is not None
        ):
            before[output] = rewrite.add(operation, permuted, *[untransposed(operation, x) for x in inputs])
            rewrite.transpose(operation, before[output], order, output)
        else:
            rewrite.operations.append(operation)
    return rewrite.finish().pruned()
