"""The layers that ONNX Runtime's optimizers fuse, apart from attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onert_train.formats.onnx.operators.matrices import gemm
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.normalization import rms_normalization
from onert_train.formats.onnx.operators.registry import OPERATORS, operator
from onert_train.formats.onnx.operators.windows import conv
from onert_train.formats.onnx.parsing.file import Attribute, Kind
from onert_train.ir import INT32
from onert_train.ir.errors import FileError, UnsupportedError
from onert_train.ops.base import require_rank
from onert_train.ops.composites import lookups, statistics
from onert_train.ops.composites.shapes import move_axis
from onert_train.ops.composites.statistics import widened
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.maths import Gelu
from onert_train.ops.matmul import matmul
from onert_train.ops.value import Value

_EPSILON = 1e-12
# The operators that can be fused into a layer, with their attributes in the order of `activation_params`.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x.apply(BiasAdd(), bias)


@operator("com.microsoft:Gelu")
@operator("com.microsoft:BiasGelu")
@operator("com.microsoft:FastGelu")
def gelu(node: Node, x: Value, bias: Value | None = None) -> Value:
    return widened(biased(x, bias)).apply(Gelu(node.kind.endswith("FastGelu"))).astype(x.dtype)


@operator("com.microsoft:QuickGelu")
def quick_gelu(node: Node, x: Value) -> Value:
    alpha = node.float("alpha", 1.702)
    return x * (x if alpha == 1 else x * alpha).sigmoid()


@operator("com.microsoft:FusedMatMul")
def fused_matmul(node: Node, a: Value, b: Value) -> Value:
    # With these attributes, the first axis holds the matrices' rows, and the batch axes follow it.
    a, b = (
        move_axis(x, 0, x.rank - 2) if x.rank > 2 and node.int(name, 0) != 0 else x
        for x, name in ((a, "transBatchA"), (b, "transBatchB"))
    )
    y = matmul(a, b, a.rank > 1 and bool(node.int("transA", 0)), b.rank > 1 and bool(node.int("transB", 0)))
    return y if (alpha := node.float("alpha", 1.0)) == 1 else y * alpha


@operator("com.microsoft:FusedGemm")
def fused_gemm(node: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    given = {name: node.float(f"activation_{name}", None) for name in _parameter_names(node)}
    return _activated(node, gemm(node, a, b, c), {name: x for name, x in given.items() if x is not None})


@operator("com.microsoft:FusedConv")
def fused_conv(
    node: Node, x: Value, w: Value, bias: Value | None = None, residual: Value | None = None
) -> Value:
    names, given = _parameter_names(node), node.floats("activation_params", ())
    if len(given) < len(names):
        raise FileError(f"its activation needs {len(names)} parameter(s)")
    y = conv(node, x, w, bias)
    return _activated(node, y if residual is None else y + residual, dict(zip(names, given, strict=False)))


def _parameter_names(node: Node) -> tuple[str, ...]:
    if (kind := node.string("activation", "")) and kind not in _ACTIVATIONS:
        raise UnsupportedError(f"the fused activation {kind!r} is not supported")
    return _ACTIVATIONS.get(kind, ())


def _activated(node: Node, y: Value, parameters: Mapping[str, float]) -> Value:
    if not (kind := node.string("activation", "")):
        return y
    attributes = {name: Attribute(Kind.FLOAT, number, "") for name, number in parameters.items()}
    result = OPERATORS[kind].importer(replace(node, kind=kind, attributes=attributes), y)
    assert isinstance(result, Value)
    return result


def _normalized(node: Node, x: Value, scale: Value, offset: Value | None, centers: bool = True) -> Value:
    y = statistics.normalize(widened(x), [-1], node.float("epsilon", _EPSILON), centers)
    y = y.astype(x.dtype) * scale
    return y if offset is None else y + offset


def _refuse_statistics(node: Node) -> None:
    if any(node.outputs[1:3]):
        raise UnsupportedError("its outputs of statistics are not supported")


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(node: Node, x: Value, scale: Value) -> Value:
    _refuse_statistics(node)
    return rms_normalization(node, x, scale)


@operator("com.microsoft:SkipLayerNormalization")
def skip_layer_normalization(
    node: Node, x: Value, skip: Value, scale: Value, offset: Value | None = None, bias: Value | None = None
) -> list[Value | None]:
    _refuse_statistics(node)
    total = biased(x, bias) + skip
    return [_normalized(node, total, scale, offset), None, None, total]


@operator("com.microsoft:SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    node: Node, x: Value, skip: Value, scale: Value, bias: Value | None = None
) -> list[Value | None]:
    _refuse_statistics(node)
    total = biased(x, bias) + skip
    return [_normalized(node, total, scale, None, centers=False), None, None, total]


@operator("com.microsoft:EmbedLayerNormalization")
def embed_layer_normalization(
    node: Node,
    tokens: Value,
    segments: Value | None = None,
    words: Value | None = None,
    position_table: Value | None = None,
    segment_table: Value | None = None,
    scale: Value | None = None,
    offset: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
) -> list[Value]:
    """Gives the normalised embeddings, each sample's number of tokens, and the embeddings as they were."""
    if words is None or position_table is None or scale is None:
        raise FileError("a table or the scale that it needs is absent")
    if (segments is None) != (segment_table is None):
        raise FileError("it must have both the segments and their table, or neither")
    require_rank(tokens.type, 2, "tokens")
    if positions is None:
        positions = lookups.positions(tokens, tokens.shape, 1)
    total = lookups.gather(words, tokens, 0) + lookups.gather(position_table, positions, 0)
    if segments is not None and segment_table is not None:
        total += lookups.gather(segment_table, segments, 0)
    lengths = tokens * 0 if mask is None else mask.equal(1)
    return [_normalized(node, total, scale, offset), lengths.astype(INT32).sum(1), total]
