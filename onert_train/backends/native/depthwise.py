"""Fuses the gradients of a 3x3 depthwise convolution's image and filter, and of the biases around it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

from onert_train.backends.contract import PartialGraph, Team
from onert_train.backends.native.commands import Command, Site, integers, lowers, reals
from onert_train.backends.native.fused import UNFUSED, Bounds, Fused
from onert_train.backends.native.windows import slides_down
from onert_train.ir import Graph, Op, Operation, Shape, TensorType
from onert_train.ops.convolution import DepthwiseConv2DFilterGradient, DepthwiseConv2DInputGradient
from onert_train.ops.movement import Reshape
from onert_train.ops.reduction import Sum
from onert_train.ops.rewriting import Match, Rewriter, Rule
from onert_train.ops.step import Accumulate
from onert_train.ops.value import Value
from onert_train.ops.window import Window


@dataclass(frozen=True)
class DepthwiseGradients(Op):
    """(dy, w, x, [addend], [mask]) to dx after its post-ops, and to dw and the sums of dx and dy, in parts."""

    window: Window
    output: TensorType
    parts: int
    addend: bool
    mask: Bounds | None
    sums_dy: bool  # Otherwise nothing reads the last output.

    def infer(self, dy: TensorType, w: TensorType, *others: TensorType) -> tuple[TensorType, ...]:
        sums = w.with_shape((self.parts, w.shape[3]))
        return self.output, w.with_shape((self.parts, w.size)), sums, sums

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return 2 * inputs[0].size * prod(self.window.size)


def fuse_depthwise_gradients(part: PartialGraph, team: Team) -> None:
    """Follows the fusion of post-ops."""
    if any(type(_head(each)) is DepthwiseConv2DFilterGradient for each in part.graph.operations):
        part.rewrite([Rule((Fused, DepthwiseConv2DInputGradient), partial(_fuse, team))])


def _head(operation: Operation) -> Op:
    return operation.op.head if isinstance(operation.op, Fused) else operation.op


def _fuse(team: Team, rewriter: Rewriter, match: Match) -> Operation | None:
    image, graph, head = match.operation, rewriter.graph, _head(match.operation)
    if not isinstance(head, DepthwiseConv2DInputGradient) or not _has_kernel(head.window):
        return None
    fused = image.op if isinstance(image.op, Fused) else None
    if fused and (fused.overwrites or fused.bias or fused.clip != UNFUSED):
        return None
    dy, w, *extras = image.inputs
    # The bias gradient of the layer before, if that is the first to read dx.
    first = graph.users[image.outputs[0]][:1]
    of_dx = [at for at in first if rewriter.can_join(at, image) and _sums_pixels(graph, at, head.shape)]
    until = max([match.at, *of_dx])
    readers = [at for at in graph.users[dy] if rewriter.can_join(at, image) and _can_wait(graph, at, until)]
    wanted = DepthwiseConv2DFilterGradient(head.window)
    if (at := next((at for at in readers if _head(graph.operations[at]) == wanted), None)) is None:
        return None
    x, gradient, *_ = graph.operations[at].inputs[graph.operations[at].op.overwrites :]
    if gradient != dy or rewriter.shape(x) != head.shape or head.shape[3] != rewriter.shape(dy)[3]:
        return None
    of_dy = [at for at in readers if _sums_pixels(graph, at, rewriter.shape(dy))][:1]
    rewriter.absorb([at, *of_dx, *of_dy])
    (dx,), parts = graph.types(image.outputs), min(team.threads_for(image.stage), prod(head.shape[:2]))
    addend, mask = (fused.addend, fused.mask) if fused else (False, None)
    op, inputs = DepthwiseGradients(head.window, dx, parts, addend, mask, bool(of_dy)), (dy, w, x, *extras)
    _, *sums = rewriter.emit(op, *rewriter.values(inputs))
    outputs = (*image.outputs, *(each.index for each in sums))
    rewriter.operations[-1] = image._replace(op=op, inputs=inputs, outputs=outputs)
    for members, each in zip(([at], of_dx, of_dy), sums, strict=True):
        for member in members:
            rewriter.operations.append(_joined(graph.operations[member], each, rewriter))
    return rewriter.operations.pop()


def _sums_pixels(graph: Graph, at: int, image: Shape) -> bool:
    operation = graph.operations[at]
    if type(op := _head(operation)) is not Sum:
        return False
    shape = graph.operands[operation.inputs[operation.op.overwrites]].type.shape
    return shape == image and {axis for axis in range(3) if shape[axis] > 1} <= {*op.axes} <= {0, 1, 2}


def _has_kernel(window: Window) -> bool:
    is_3x3 = window.size == (3, 3) and window.dilation == (1, 1) and max(map(max, window.padding)) <= 1
    return is_3x3 and window.stride in ((1, 1), (2, 2))


def _can_wait(graph: Graph, at: int, until: int) -> bool:
    """Tells whether an operation can move down to a later position."""
    return at < until and all(user > until for y in graph.operations[at].outputs for user in graph.users[y])


def _joined(old: Operation, parts: Value, rewriter: Rewriter) -> Operation:
    """Returns the operation that defines what `old` did, as the sum of the parts."""
    total, shape = parts.sum(0) if parts.shape[0] > 1 else parts, rewriter.shape(old.outputs[0])
    if not old.op.overwrites:
        return old._replace(op=Reshape(shape), inputs=(total.index,))
    return old._replace(op=Accumulate(), inputs=(old.inputs[0], total.reshape(shape).index, old.inputs[-1]))


@lowers(DepthwiseGradients)
def gradients(op: DepthwiseGradients, site: Site) -> Iterator[Command]:
    (dy, w, x, *extras), (top, _), (left, _) = site.whole_inputs(), *op.window.padding
    images, height, width, channels = site.shapes[2]
    post_ops = [extras[0] if op.addend else None, extras[-1] if op.mask else None]
    dy_sizes = site.shapes[0][1:3]
    if is_swapped := slides_down(op.window, site.shapes[2]):
        height, width = dy_sizes = width, height
    sizes = op.parts, images, channels, op.window.stride[0], height, width, top, left, *dy_sizes, is_swapped
    parameters = reals(*UNFUSED, *(op.mask or UNFUSED)) + integers(*sizes)
    dx, dw, dx_sum, dy_sum = ((y, 0) for y in site.outputs)
    tensors = [dx, dw, dx_sum, dy_sum if op.sums_dy else None, dy, w, x, *post_ops]
    yield Command("depthwise_gradients", tensors, parameters, 10 * prod(site.shapes[0]), writes=4)
