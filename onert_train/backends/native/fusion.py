"""Fuses what follows a kernel into it, and packs weights."""

from __future__ import annotations

from typing import Any

from onert_train.backends.contract import PartialGraph
from onert_train.backends.native.fused import (
    Accumulated,
    CheckedSumReplicas,
    Fused,
    LatePack,
    Pack,
    WinogradFilter,
)
from onert_train.backends.native.library import Isa
from onert_train.backends.native.patterns import Matcher
from onert_train.backends.native.products import CACHED_SIZE, ROWS_FOR_LATE_PACKING, packing, panel_width
from onert_train.backends.native.winograd import Winograd
from onert_train.ir import Op, Operation, TensorType
from onert_train.ops import convolution, pooling
from onert_train.ops.elementwise import Add, BiasAdd, Clip, ClipGradient
from onert_train.ops.indexing import ScatterAdd
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import BroadcastTo, Reshape
from onert_train.ops.reduction import Mean, Sum
from onert_train.ops.step import Accumulate, CheckFinite, SumReplicas

LAYER = (BiasAdd, Add, Clip, ClipGradient, Accumulate)

# What each kernel can do to its result, in the order in which it does so. Accumulate excludes the others.
FOLLOWERS: dict[type[Op], tuple[type[Op], ...]] = {
    MatMul: LAYER,
    convolution.Conv2D: LAYER,
    convolution.Conv2DInputGradient: LAYER,
    convolution.Conv2DFilterGradient: (Accumulate,),
    convolution.DepthwiseConv2D: LAYER,
    convolution.DepthwiseConv2DInputGradient: LAYER,
    convolution.DepthwiseConv2DFilterGradient: (Accumulate,),
    pooling.MaxPool2DGradient: (ClipGradient,),
    pooling.AveragePool2DGradient: (ClipGradient,),
    ScatterAdd: (Accumulate,),
    Sum: (Accumulate,),
    Mean: (Accumulate,),
}


class Rewriter:
    def __init__(self, part: PartialGraph, isa: Isa) -> None:
        self.part, self.graph, self.isa = part, part.graph, isa
        self.fused: set[int] = set()
        self.overwritten_at = {
            operand: at
            for at, operation in enumerate(self.graph.operations)
            for operand in operation.inputs[: operation.op.overwrites]
        }

    def rewrite(self) -> None:
        matcher = Matcher(self.part)
        matcher.rewrite()
        self.fused |= matcher.taken
        # Backwards, so that of two branches the later takes their Add, and the earlier need not wait.
        for at in reversed(self.part.positions):
            operation = self.graph.operations[at]
            if type(operation.op) in FOLLOWERS and at not in matcher.taken:
                self._fuse_followers(at, operation)
            elif type(operation.op) is SumReplicas:
                self._fuse_check(at, operation)

    def _fuse_check(self, at: int, operation: Operation) -> None:
        for user in self.graph.users[operation.outputs[0]]:
            check = self.graph.operations[user]
            if type(check.op) is CheckFinite and (check.backend, check.stage) == (
                operation.backend,
                operation.stage,
            ):
                self.part.replace(at, operation._replace(op=CheckedSumReplicas()))
                self.part.replace(user)

    def _fuse_followers(self, at: int, head: Operation) -> None:
        types, (natural,) = self.graph.types(head.inputs), self.graph.types(head.outputs)
        if (
            isinstance(head.op, convolution.DepthwiseConv2DInputGradient)
            and types[0].shape[3] > natural.shape[3]
        ):
            self.part.replace(at, *self._sum_multiples(head, head.op))
            return
        members, features, extras = self._followers(head, natural)
        before, inputs = [], list(head.inputs)
        if pack := self._packing(head.op, types, natural):
            if isinstance(pack, Pack) and self._is_worth_holding_once(head, natural):
                pack = LatePack(pack.groups, pack.width)
            before.append(self._derive(head, pack, inputs[1]))
            inputs[1] = before[-1].outputs[0]
        elif (multiplier := _multiplier(head.op, types)) > 1:
            before += self._repeat_channels(head, multiplier)
            inputs[0] = before[-1].outputs[0]
            types = (self.part.operands[inputs[0]].type, types[1])
        elif not members:
            return
        last = self.graph.operations[members[-1]] if members else head
        kind: type[Fused] = Fused
        if type(last.op) is Accumulate:
            kind, inputs = Accumulated, [last.inputs[0], *inputs]
        output = self.graph.operands[last.outputs[0]].type
        op = kind(head.op, types, natural, output, pack is not None, **features)
        *gone, place = at, *members
        for position in gone:
            self.part.replace(position)
        self.part.replace(
            place, *before, head._replace(op=op, inputs=(*inputs, *extras), outputs=last.outputs)
        )
        self.fused.update(members)

    def _packing(self, op: Op, inputs: tuple[TensorType, ...], output: TensorType) -> Op | None:
        if plan := Winograd.of(op, [x.shape for x in inputs], output.shape):
            return WinogradFilter(plan.backward, panel_width(output.shape[3], self.isa))
        return packing(op, inputs, self.isa)

    def _is_worth_holding_once(self, head: Operation, output: TensorType) -> bool:
        """Whether a large frozen weight would otherwise be kept twice: packed one way, and as it is for the other."""
        graph, weight = self.graph, head.inputs[1]
        readers = (graph.operations[at] for at in graph.users[weight])
        return (
            graph.operands[graph.viewed(weight)].data is not None
            and graph.operands[weight].type.size >= CACHED_SIZE
            and output.size >= ROWS_FOR_LATE_PACKING * output.shape[-1]
            and any(packing(each.op, graph.types(each.inputs), self.isa) is None for each in readers)
        )

    def _followers(self, head: Operation, natural: TensorType) -> tuple[list[int], dict[str, Any], list[int]]:
        """The positions of the operations to fuse, the fields of `Fused` for them, and their other inputs."""
        members: list[int] = []
        views: list[int] = []
        features: dict[str, Any] = {}
        extras: list[int] = []
        allowed, value = FOLLOWERS[type(head.op)], head.outputs[0]
        deadline = min(self.overwritten_at.get(x, len(self.graph.operations)) for x in head.inputs)
        while (at := self.part.sole_user(value)) is not None and at not in self.fused and at < deadline:
            follower = self.graph.operations[at]
            op, kind = follower.op, type(follower.op)
            if kind is Add and BiasAdd in allowed and self._adds_bias(follower, value, natural):
                kind = BiasAdd
            if follower.stage != head.stage:
                break
            if op.is_view:
                views.append(at)
            elif kind in allowed and self._fits(kind, follower, value, natural):
                if isinstance(op, Clip | ClipGradient):
                    features["clip" if kind is Clip else "mask"] = (op.low, op.high)
                elif kind is not Accumulate:
                    features["bias" if kind is BiasAdd else "addend"] = True
                extras += [x for x in follower.inputs[op.overwrites :] if x != value]
                members += [*views, at]
                views = []
                if kind is Accumulate:
                    break
                allowed = tuple(k for k in allowed[allowed.index(kind) + 1 :] if k is not Accumulate)
                deadline = min(deadline, *(self.overwritten_at.get(x, deadline) for x in follower.inputs))
            else:
                break
            value = follower.outputs[0]
        return members, features, extras

    def _adds_bias(self, add: Operation, value: int, natural: TensorType) -> bool:
        """Whether `add` gives `value` one number for each channel of the kernel's result."""
        x, bias = self.graph.types(add.inputs if add.inputs[0] == value else reversed(add.inputs))
        return x.shape[-1:] == bias.shape[-1:] == natural.shape[-1:] == (bias.size,)

    def _fits(self, kind: type[Op], follower: Operation, value: int, natural: TensorType) -> bool:
        types = self.graph.types(follower.inputs)
        if kind is Accumulate:
            return follower.inputs[1] == value
        if kind is BiasAdd:
            return self._adds_bias(follower, value, natural)
        if kind is not Add and follower.inputs[0] != value:
            return False
        return all(x == types[0] for x in types)

    def _derive(self, like: Operation, op: Op, *inputs: int) -> Operation:
        (output,) = op.output_types(*[self.part.operands[x].type for x in inputs])
        return like._replace(op=op, inputs=inputs, outputs=(self.part.add_operand(output),))

    def _repeat_channels(self, head: Operation, multiplier: int) -> list[Operation]:
        """Depthwise kernels have a multiplier of one, so others get an image with repeated channels."""
        x = self.graph.operands[head.inputs[0]].type
        column = self._derive(head, Reshape((x.size, 1)), head.inputs[0])
        repeated = self._derive(head, BroadcastTo((x.size, multiplier)), *column.outputs)
        image = self._derive(head, Reshape((*x.shape[:3], x.shape[3] * multiplier)), *repeated.outputs)
        return [column, repeated, image]

    def _sum_multiples(
        self, head: Operation, op: convolution.DepthwiseConv2DInputGradient
    ) -> list[Operation]:
        """The gradient of the image with repeated channels, summed over the repeats."""
        channels = self.graph.operands[head.inputs[0]].type.shape[3]
        wide = self._derive(head, type(op)(op.window, (*op.shape[:3], channels)), *head.inputs)
        rows = self._derive(head, Reshape((*op.shape, channels // op.shape[3])), *wide.outputs)
        sums = self._derive(head, Sum((4,)), *rows.outputs)
        return [wide, rows, sums, head._replace(op=Reshape(op.shape), inputs=sums.outputs)]


def _multiplier(op: Op, inputs: tuple[TensorType, ...]) -> int:
    if isinstance(op, convolution.DepthwiseConv2D | convolution.DepthwiseConv2DFilterGradient):
        return inputs[1].shape[3] // inputs[0].shape[3]
    return 1
