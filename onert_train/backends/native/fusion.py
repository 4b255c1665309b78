"""Rules that fuse post-ops into kernels, and pack weights."""

from __future__ import annotations

from functools import partial
from typing import Any

from onert_train.backends.native.activations import SLOPE_RULE
from onert_train.backends.native.fused import (
    FACTOR,
    Accumulated,
    CheckedSumReplicas,
    Fused,
    LatePack,
)
from onert_train.backends.native.gemm import CACHED_SIZE, ROWS_FOR_LATE_PACKING, packing
from onert_train.backends.native.integer import in_blocks
from onert_train.backends.native.library import Isa
from onert_train.backends.native.output_layer import fuse_loss_decoding
from onert_train.backends.native.patterns import PATTERNS
from onert_train.backends.native.recurrent import PASSES, pack_kernel
from onert_train.backends.native.stored import fuse_decoding, with_decoding
from onert_train.ir import Graph, Op, Operation, TensorType
from onert_train.ops import convolution, pooling
from onert_train.ops.composites.batch_norm import BatchNormalize
from onert_train.ops.composites.cross_entropy import LinearCrossEntropy
from onert_train.ops.composites.resize import Resample
from onert_train.ops.elementwise import Add, BiasAdd, Clip, ClipGradient, Mul
from onert_train.ops.indexing import Gather, ScatterAdd
from onert_train.ops.integer import IntegerLayer
from onert_train.ops.matmul import MatMul
from onert_train.ops.reduction import Mean, Sum
from onert_train.ops.rewriting import (
    Match,
    Rewriter,
    Rule,
)
from onert_train.ops.step import Accumulate, CheckFinite, SumReplicas
from onert_train.ops.value import Value

LAYER = (BiasAdd, Add, Clip, ClipGradient, Mul, Accumulate)

# What each kernel can do to its result, in the order in which it does so. Accumulate excludes the others.
POST_OPS: dict[type[Op], tuple[type[Op], ...]] = {
    MatMul: LAYER,
    convolution.Conv2D: LAYER,
    convolution.Conv2DInputGradient: LAYER,
    convolution.Conv2DFilterGradient: (Accumulate,),
    convolution.DepthwiseConv2D: LAYER,
    convolution.DepthwiseConv2DInputGradient: LAYER,
    convolution.DepthwiseConv2DFilterGradient: (Accumulate,),
    pooling.MaxPool2DGradient: (Add, ClipGradient, Mul),
    pooling.AveragePool2DGradient: (Add, ClipGradient, Mul),
    BatchNormalize: (Add, Clip),
    Resample: (Add, ClipGradient, Mul),
    ScatterAdd: (Accumulate,),
    Sum: (Accumulate,),
    Mean: (Accumulate,),
}


def fusion_rules(isa: Isa) -> list[Rule]:
    """Lists the rules for a backward sweep, in which the later of two branches takes their Add."""
    return [
        *PATTERNS,
        SLOPE_RULE,
        Rule(convolution.DepthwiseConv2DInputGradient, _sum_multiples),
        Rule(tuple(POST_OPS), partial(_fuse_post_ops, isa)),
        Rule((MatMul, Gather), fuse_decoding),
        Rule(LinearCrossEntropy, fuse_loss_decoding),
        Rule(PASSES, partial(pack_kernel, isa)),
        Rule(IntegerLayer, partial(in_blocks, isa)),
        Rule(SumReplicas, _fuse_check),
    ]


def _fuse_check(rewriter: Rewriter, match: Match) -> Operation | None:
    operation, graph = match.operation, rewriter.graph
    for at in graph.users[operation.outputs[0]][:1]:
        if type(graph.operations[at].op) is CheckFinite and rewriter.can_join(at, operation):
            rewriter.absorb([at])
            return operation._replace(op=CheckedSumReplicas())
    return None


def _fuse_post_ops(isa: Isa, rewriter: Rewriter, match: Match) -> Operation | None:
    head, graph = match.operation, rewriter.graph
    if type(head.op) not in POST_OPS:
        return None
    (natural,) = graph.types(head.outputs)
    members, features, extras = _post_ops(rewriter, head, natural)
    head = with_decoding(graph, head)
    types, inputs = graph.types(head.inputs), list(head.inputs)
    if pack := packing(head.op, types, isa):
        if _should_pack_lazily(graph, head, isa):
            pack = LatePack(pack.groups, pack.width)
        inputs[1] = rewriter.value(inputs[1]).apply(pack).index
    elif (multiplier := _multiplier(head.op, types)) > 1:
        # Depthwise kernels have a multiplier of one, so others get an image with repeated channels.
        x = rewriter.value(inputs[0])
        repeated = x.reshape((-1, 1)).broadcast_to((x.type.size, multiplier)).reshape((*x.shape[:3], -1))
        inputs[0], types = repeated.index, (repeated.type, types[1])
    elif not members:
        return None
    last = graph.operations[members[-1]] if members else head
    kind: type[Fused] = Fused
    if type(last.op) is Accumulate:
        kind, inputs = Accumulated, [last.inputs[0], *inputs]
    rewriter.absorb(members)
    op = kind(head.op, types, natural, graph.operands[last.outputs[0]].type, pack is not None, **features)
    return head._replace(op=op, inputs=(*inputs, *extras), outputs=last.outputs)


def _should_pack_lazily(graph: Graph, head: Operation, isa: Isa) -> bool:
    """Tells whether prepacking would store a large frozen weight twice, as the backward GEMM reads it unpacked."""
    weight, output = head.inputs[1], graph.operands[head.outputs[0]].type
    readers = (graph.operations[at] for at in graph.users[weight])
    return (
        graph.operands[graph.viewed(weight)].data is not None
        and graph.operands[weight].type.size >= CACHED_SIZE
        and output.size >= ROWS_FOR_LATE_PACKING * output.shape[-1]
        and any(packing(each.op, graph.types(each.inputs), isa) is None for each in readers)
    )


def _post_ops(
    rewriter: Rewriter, head: Operation, natural: TensorType
) -> tuple[list[int], dict[str, Any], list[int]]:
    """Returns the positions of the operations to fuse, the fields of `Fused` for them, and their other inputs."""
    members: list[int] = []
    views: list[int] = []
    features: dict[str, Any] = {}
    extras: list[int] = []
    graph, allowed, last = rewriter.graph, POST_OPS[type(head.op)], head
    while (at := rewriter.sole_user(last)) is not None and rewriter.can_read((*head.inputs, *extras), at):
        value, last = last.outputs[0], graph.operations[at]
        op, kind = last.op, type(last.op)
        if op.is_view:
            views.append(at)
            continue
        if kind is Add and BiasAdd in allowed and _fits(graph, BiasAdd, last, value, natural):
            kind = BiasAdd
        if kind not in allowed or not _fits(graph, kind, last, value, natural):
            break
        if isinstance(op, Clip | ClipGradient):
            features["clip" if kind is Clip else "mask"] = (op.low, op.high)
        elif kind is Mul:
            features["mask"] = FACTOR
        elif kind is not Accumulate:
            features["bias" if kind is BiasAdd else "addend"] = True
        extras += [x for x in last.inputs[op.overwrites :] if x != value]
        members += [*views, at]
        views = []
        if kind is Accumulate or "mask" in features:
            break
        allowed = tuple(k for k in allowed[allowed.index(kind) + 1 :] if k is not Accumulate)
    return members, features, extras


def _fits(graph: Graph, kind: type[Op], post_op: Operation, value: int, natural: TensorType) -> bool:
    if kind is Accumulate:
        return post_op.inputs[1] == value
    types, is_first = graph.types(post_op.inputs), post_op.inputs[0] == value
    if kind is BiasAdd:
        x, bias = types if is_first else reversed(types)
        return x.shape[-1:] == bias.shape[-1:] == natural.shape[-1:] == (bias.size,)
    return (is_first or kind in (Add, Mul)) and all(x == types[0] for x in types)


def _sum_multiples(rewriter: Rewriter, match: Match) -> Value | None:
    """Takes the gradient of the image with repeated channels, and sums it over the repeats."""
    op, (dy, w) = match.operation.op, rewriter.values(match.operation.inputs)
    assert isinstance(op, convolution.DepthwiseConv2DInputGradient)
    if dy.shape[3] == op.shape[3]:
        return None
    wide = dy.apply(type(op)(op.window, (*op.shape[:3], dy.shape[3])), w)
    return wide.reshape((*op.shape, -1)).sum(4)


def _multiplier(op: Op, inputs: tuple[TensorType, ...]) -> int:
    if isinstance(op, convolution.DepthwiseConv2D | convolution.DepthwiseConv2DFilterGradient):
        return inputs[1].shape[3] // inputs[0].shape[3]
    return 1
