"""A builder for each ONNX operator. Those of layers come from the module beside this one."""

import numpy as np
from onnx import numpy_helper

from tests.properties.graphs import Builders, require
from tests.properties.onnx_layers import BUILDERS as LAYERS
from tests.properties.onnx_layers import flag, lengths, since

WITHOUT_BUILDER = dict.fromkeys(
    ("Expm1", "GeGLU", "Log1p", "SwiGLU"), "ONNX Runtime does not load its opset yet"
) | dict.fromkeys(("DFT", "STFT"), "random graphs have no complex tensors")
WITHOUT_BUILDER |= dict.fromkeys(
    ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"),
    "ONNX Runtime's quantizer makes their test files",
)
WITHOUT_BUILDER["SimplifiedLayerNormalization"] = "it is tested among ONNX Runtime's fused operators"
BUILDERS = Builders(LAYERS)
builds = BUILDERS.register


# Elementwise.

builds(
    "Abs Asinh Atan Ceil Erf Floor Identity Neg Relu Sigmoid Sign Softplus Softsign Tanh HardSwish Mish Round"
)(lambda g, kind: g.op(kind, g.pick()))
builds("Cos Sin")(lambda g, kind: g.op(kind, g.within(g.pick(), 900)))
builds("Cosh Exp Sinh")(lambda g, kind: g.op(kind, g.within(g.pick(), 13)))
builds("Acos Asin Atanh Tan")(lambda g, kind: g.op(kind, g.within(g.pick(), 0.95)))
builds("Log Reciprocal Sqrt")(lambda g, kind: g.op(kind, g.positive(g.pick())))
builds("Acosh")(lambda g, kind: g.op(kind, g.positive(g.pick()) + 1.0))
builds("Celu Elu HardSigmoid LeakyRelu Selu Swish ThresholdedRelu")(
    lambda g, kind: g.op(kind, g.pick(), **g.choose({}, {"alpha": 0.3}, {"alpha": 2.0}))
)
builds("Gelu")(lambda g, kind: g.op(kind, g.pick(), approximate=g.choose("none", "tanh")))
builds("Shrink")(lambda g, kind: g.op(kind, g.pick(), lambd=0.7, bias=g.choose(0.0, 0.2)))
builds("Clip")(
    lambda g, kind: g.op(kind, g.pick(), g.choose(None, 0.0, -0.5, -20.0), g.choose(6.0, 0.25, 500.0))
)
builds("Dropout")(lambda g, kind: g.op(kind, g.pick(), 0.3))
builds("Add Max Mean Min Mul Sub Sum")(lambda g, kind: g.op(kind, *g.pair()))
builds("Div")(lambda g, kind: g.op(kind, x := g.pick(), g.positive(g.partner(x))))
builds("Mod")(lambda g, kind: g.op(kind, x := g.within(g.pick(), 20), g.positive(g.partner(x)), fmod=1))
builds("Pow")(lambda g, kind: g.op(kind, g.positive(x := g.pick()), g.within(g.partner(x), 2)))
builds("PRelu")(lambda g, kind: g.op(kind, x := g.pick(), g.weight(x.shape[1], *[1] * (x.rank - 2))))
builds("Cast")(
    lambda g, kind: g.cast(g.cast(x := g.pick(), g.choose("int32", "int64", "bool", "float64"))) + x
)
builds("CastLike")(lambda g, kind: g.op(kind, g.condition(x := g.pick()), x) * x)
builds("Where")(lambda g, kind: g.where(g.condition(x := g.pick()), g.partner(x), x))
builds("And Or Xor")(lambda g, kind: g.cast(g.op(kind, g.condition(x := g.pick()), g.condition(x))) * x)
builds("Not")(lambda g, kind: g.where(g.op(kind, g.condition(x := g.pick())), x, g.partner(x)))
builds("Equal Greater GreaterOrEqual Less LessOrEqual")(
    lambda g, kind: g.where(
        g.op(kind, g.op("Floor", x := g.pick()), g.op("Floor", g.partner(x))), x, g.partner(x)
    )
)


@builds("IsInf IsNaN")
def _special(g, kind):
    x = g.pick()
    ratio = g.op("Div", g.cast(g.condition(x)), g.cast(g.condition(x)), like={"may_overflow": True})
    return g.where(g.op(kind, ratio), g.partner(x), x)


# Reductions and normalisations.


@builds("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
def _reduction(g, kind):
    x = g.within(g.pick(most=24), 2) if kind == "ReduceProd" else g.pick()
    x = g.positive(x) if kind == "ReduceLogSum" else x
    axes = [axis - x.rank * (g.opset > 10 and g.chance()) for axis in g.axes(x)]
    return g.op(kind, x, axes, keepdims=int(len(axes) == x.rank - 1 or g.chance()))


builds("ReduceSumSquare")(lambda g, kind: g.op(kind, x := g.within(g.pick(), 10), g.axes(x)))
builds("LogSoftmax Softmax")(lambda g, kind: g.op(kind, x := g.pick(), axis=g.axis(x)))
builds("Hardmax")(lambda g, kind: g.op(kind, x := g.pick(), axis=g.axis(x)) * x)
builds("ArgMax ArgMin")(
    lambda g, kind: (
        (x := g.pick()) + g.cast(g.op(kind, x, axis=g.axis(x), **since(g, 12, select_last_index=flag(g))))
    )
)
builds("CumSum")(lambda g, kind: g.op(kind, x := g.pick(), g.axis(x), exclusive=flag(g), reverse=flag(g)))
builds("LpNormalization")(lambda g, kind: g.op(kind, x := g.pick(), axis=g.axis(x), p=g.choose(1, 2)))
# ONNX Runtime's running sum of squares loses small values that follow large ones.
builds("LRN")(lambda g, kind: g.op(kind, g.within(g.pick(4), 8), size=g.choose(1, 3, 5), alpha=0.1, bias=1.5))


@builds("TopK")
def _top(g, kind):
    x = g.pick()
    axis = g.axis(x)
    k = g.integer(1, min(x.shape[axis], 5))
    values, positions = g.op(
        kind, x, [k] if g.opset > 9 else k, axis=axis, count=2, **since(g, 11, largest=flag(g))
    )
    return values + g.cast(positions) if g.chance() else values


@builds("LayerNormalization RMSNormalization")
def _layer_norm(g, kind):
    x = g.pick()
    axis = g.choose(-1, g.axis(x))
    offset = [g.weight(*x.shape[axis:])] * (kind == "LayerNormalization" and g.chance())
    return g.op(
        kind, x, g.weight(*x.shape[axis:], centre=1), *offset, axis=axis, epsilon=g.choose(1e-5, 1e-2)
    )


@builds("BatchNormalization GroupNormalization InstanceNormalization")
def _channel_norm(g, kind):
    x = g.pick(g.choose(3, 4))
    channels = x.shape[1]
    stored = [g.normal(channels), 0.1 + np.abs(g.normal(channels))] * (kind == "BatchNormalization")
    groups = {"num_groups": g.divisor(channels)} if kind == "GroupNormalization" else {}
    return g.op(kind, x, g.weight(channels, centre=1), g.weight(channels), *stored, epsilon=1e-3, **groups)


@builds("MeanVarianceNormalization")
def _standardized(g, kind):
    x = g.pick(4)
    require(x.shape[2] * x.shape[3] > 3)
    # The specification subtracts the squared mean from the mean square, which is noise unless the values vary.
    return g.op(kind, g.within(x, 2) + g.weight(*x.shape[2:]), axes=g.choose([0, 2, 3], [2, 3]))


@builds("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(g, kind):
    x = g.pick(3)
    labels, shares = (
        g.op("ArgMax", g.alike(x), axis=1, keepdims=0),
        [1 + np.abs(g.normal(x.shape[1]))] * g.chance(),
    )
    return g.op(kind, x, labels, *shares, reduction="none", **g.choose({}, {"ignore_index": 1}))


# Movement.

builds("Reshape")(lambda g, kind: g.reshape(x := g.pick(), g.factors(x.width, g.integer(1, 3))))
builds("Flatten")(lambda g, kind: g.op(kind, g.pick()))
builds("Transpose")(lambda g, kind: g.transpose(g.pick(4), [0, *(g.random.permutation(3) + 1).tolist()]))
builds("Unsqueeze")(lambda g, kind: g.op(kind, g.pick(g.choose(2, 3)), [g.choose(1, 2)]))
builds("Squeeze")(lambda g, kind: g.op(kind, g.reduce("Sum", g.pick(4), axes := [g.integer(1, 3)]), axes))
builds("Concat")(lambda g, kind: g.concat([x := g.pick(), g.alike(x), x][: g.integer(2, 3)], g.axis(x)))
builds("Tile")(lambda g, kind: g.op(kind, x := g.pick(), [1, *g.integers(1, 2, x.rank - 1).tolist()]))
builds("Expand")(lambda g, kind: g.broadcast(g.partner(x := g.pick()), x) * x)
builds("Trilu")(lambda g, kind: g.op(kind, g.pick(g.choose(3, 4)), g.integer(-1, 2), upper=flag(g)))
builds("Size")(lambda g, kind: (x := g.pick()) / g.cast(g.op(kind, x)))
builds("Range")(lambda g, kind: (x := g.pick()) + g.op(kind, 1.0, 1 - x.shape[-1] / 4, -0.25))
builds("Constant")(
    lambda g, kind: (x := g.pick()) * g.op(kind, value=numpy_helper.from_array(g.normal(x.shape[-1])))
)
builds("ConstantOfShape Shape")(
    lambda g, kind: (
        (x := g.pick())
        * g.op("ConstantOfShape", g.op("Shape", x), value=numpy_helper.from_array(g.normal(1)))
    )
)
builds("EyeLike")(
    lambda g, kind: (x := g.pick(3)) + g.op(kind, np.zeros(x.shape[1:], np.float32), k=g.integer(-1, 1))
)


@builds("Slice")
def _slice(g, kind):
    x = g.pick()
    axis = g.axis(x)
    size = x.shape[axis]
    start, stop, step = g.span(size)
    forwards = start - size * g.chance(), g.choose(stop, 2**62), step
    return g.slice(x, axis, *g.choose(forwards, forwards, (stop - 1, start - size - 1, -step)))


@builds("Split")
def _split(g, kind):
    x = g.pick()
    axis = g.axis(x)
    first = g.integer(1, x.shape[axis] - 1)
    parts = g.op(kind, x, [first, x.shape[axis] - first], axis=axis, count=2)
    return g.choose(*parts) if g.chance() else g.concat(parts[::-1], axis)


@builds("Pad")
def _pad(g, kind):
    x, mode = (
        g.pick(),
        g.choose("constant", "constant", "reflect", "edge", "wrap" if g.opset > 18 else "edge"),
    )
    widths = [g.integer(0, min(size - 1, 2)) if at else 0 for _ in "ab" for at, size in enumerate(x.shape)]
    return g.op(kind, x, widths, *[-1.5] * (mode == "constant" and g.chance()), mode=mode)


@builds("DepthToSpace SpaceToDepth")
def _blocks(g, kind):
    x = g.op("Tile", g.pick(4, most=2400), [1, 4, 1, 1] if kind == "DepthToSpace" else [1, 1, 2, 2])
    mode = since(g, 11, mode=g.choose("DCR", "CRD")) if kind == "DepthToSpace" else {}
    return g.op(kind, x * g.weight(*x.shape[1:]), blocksize=2, **mode)


@builds("Resize")
def _resize(g, kind):
    x = g.pick(4, most=2400)
    placement = g.choose("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    mode = {"mode": g.choose("nearest", "linear", "cubic"), "coordinate_transformation_mode": placement}
    sizes = g.sizes(x, [x.shape[1], *(g.integer(2, 2 * size) for size in x.shape[2:])])
    return g.op(kind, x, None, *g.choose([None, sizes], [[1.0, 1.0, 2.0, g.choose(1.0, 1.5)]]), **mode)


@builds("GridSample")
def _sample(g, kind):
    x = g.pick(4)
    grid = g.reshape(g.op("Sin", g.dense(g.within(g.pick(2), 3), 12)) * 1.2, [2, 3, 2])
    return g.op(kind, x, grid, align_corners=flag(g), padding_mode=g.choose("zeros", "border", "reflection"))


# Lookups.


def _indices(g, x, axis):
    """Draws indices along `axis` for each element of `x`, no two of a row alike."""
    order = np.argsort(g.normal(1, *x.shape[1:]), axis)
    return g.broadcast(g.constant(order - x.shape[axis] * (g.opset > 10 and g.chance())), x)


builds("Upsample")(
    lambda g, kind: g.op(kind, g.pick(4), [1.0, 1.0, 2.0, 2.0], mode=g.choose("nearest", "linear"))
)
builds("Scatter")(lambda g, kind: g.op(kind, x := g.pick(), _indices(g, x, 1), g.alike(x), axis=1))
builds("GatherElements")(lambda g, kind: g.op(kind, x := g.pick(), _indices(g, x, at := g.axis(x)), axis=at))


@builds("Gather")
def _gather(g, kind):
    x = g.pick()
    axis = g.axis(x)
    if g.chance(0.3):
        return g.op(kind, g.weight(x.shape[axis], 4), g.op("ArgMax", x, axis=axis, keepdims=0))
    return g.op(kind, x, g.integers(-x.shape[axis], x.shape[axis] - 1, *g.choose([], [1], [5])), axis=axis)


@builds("ScatterElements")
def _scatter(g, kind):
    x = g.pick(most=300)
    axis, how = g.axis(x), since(g, 18, reduction=g.choose("none", "add", "mul", "max", "min"))
    return g.op(kind, x, _indices(g, x, axis), g.alike(x), axis=axis, **how)


@builds("GatherND ScatterND")
def _rows(g, kind):
    x = g.transpose(g.pick(3), [1, 0, 2])
    rows = g.random.permutation(x.shape[0])[:3, None]
    y = g.op("GatherND", x, rows)
    if kind == "ScatterND":
        y = g.op(
            kind, x, rows[::-1].copy(), y * 0.5, **since(g, 16, reduction=g.choose("none", "add", "mul"))
        )
    return g.transpose(y, [1, 0, 2])


@builds("OneHot")
def _one_hot(g, kind):
    x = g.pick()
    axis = g.integer(1, x.rank - 1)
    return g.op(kind, g.op("ArgMax", x, axis=axis, keepdims=0), x.shape[axis], [-0.5, 2.0], axis=axis) * x


builds("ReverseSequence")(
    lambda g, kind: g.op(kind, x := g.pick(3), lengths(g, x), batch_axis=0, time_axis=1)
)


@builds("NonZero")
def _nonzero(g, kind):
    require(g.runs == 1)
    x = g.pick()
    y = -x
    g.dynamic_outputs.append(g.op("GatherND", x, g.transpose(g.op(kind, g.op("Greater", x, y)), [1, 0])))
    return y
