"""A builder for each TFLite operator. Those of layers come from the module beside this one."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.properties.graphs import Builders, require
from tests.properties.tflite_layers import BUILDERS as LAYERS
from tests.properties.tflite_layers import camel, fused

WITHOUT_BUILDER = dict.fromkeys(
    ("GRU", "INSTANCE_NORM", "RMS_NORM", "ROPE"), "only Circle has it, not LiteRT"
) | dict.fromkeys(("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG"), "random graphs have no complex tensors")
WITHOUT_BUILDER |= dict.fromkeys(("DENSIFY", "SVDF"), "they are tested among the packed files")
BUILDERS = Builders(LAYERS)
builds = BUILDERS.register
_BOOL, _INT = {"types": ["bool"]}, {"types": ["int32"]}


# Elementwise.

builds("ABS CEIL ELU FLOOR HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN TANH")(
    lambda g, kind: g.op(kind, g.pick())
)
builds("COS SIN SQUARE")(lambda g, kind: g.op(kind, g.within(g.pick(), 900)))
builds("EXP")(lambda g, kind: g.op(kind, g.within(g.pick(), 13)))
builds("LOG RSQRT SQRT")(lambda g, kind: g.op(kind, g.positive(g.pick())))
builds("GELU")(lambda g, kind: g.op(kind, g.pick(), table="Gelu", approximate=g.chance()))
builds("LEAKY_RELU")(lambda g, kind: g.op(kind, g.pick(), table="LeakyRelu", alpha=g.choose(0.1, -0.5, 2.0)))
builds("ADD MUL SUB")(lambda g, kind: g.op(kind, *g.pair(), table=camel(kind), **fused(g)))
builds("MAXIMUM MINIMUM SQUARED_DIFFERENCE")(lambda g, kind: g.op(kind, *g.pair()))
builds("DIV")(lambda g, kind: g.op(kind, x := g.pick(), g.positive(g.partner(x)), table="Div", **fused(g)))
builds("FLOOR_DIV FLOOR_MOD")(
    lambda g, kind: g.op(kind, x := g.within(g.pick(), 20), g.positive(g.partner(x)) * g.choose(1.0, -1.0))
)
builds("ATAN2")(lambda g, kind: g.op(kind, x := g.pick(), g.positive(g.alike(x)) * g.choose(1.0, -1.0)))
builds("PRELU")(lambda g, kind: g.op(kind, x := g.pick(), g.weight(x.shape[-1])))
builds("POW")(lambda g, kind: g.op(kind, g.positive(x := g.pick()), g.within(g.partner(x), 2)))
builds("ADD_N")(lambda g, kind: g.op(kind, x := g.pick(), g.alike(x), g.choose(x, g.alike(x))))
builds("CAST")(lambda g, kind: g.cast(g.cast(x := g.pick(), g.choose("int32", "bool", "int16", "uint8"))) + x)
builds("ZEROS_LIKE")(lambda g, kind: g.call("Max", x := g.pick(), g.op(kind, x)))


@builds("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
def _comparison(g, kind):
    x = g.pick()
    return g.where(g.op(kind, g.op("ROUND", x), g.op("ROUND", g.partner(x)), **_BOOL), x, g.partner(x))


@builds("LOGICAL_AND LOGICAL_NOT LOGICAL_OR")
def _logic(g, kind):
    x = g.pick()
    return g.cast(g.op(kind, *(g.condition(x) for _ in range(1 + (kind != "LOGICAL_NOT"))), **_BOOL)) * x


builds("SELECT")(lambda g, kind: g.op(kind, g.condition(x := g.pick()), x, g.alike(x)))
builds("SELECT_V2")(lambda g, kind: g.where(g.condition(x := g.pick()), g.partner(x), x))

# Reductions and normalisations.


@builds("MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM")
def _reduction(g, kind):
    x = g.within(g.pick(most=24), 2) if kind == "REDUCE_PROD" else g.pick()
    axes = [axis - x.rank * g.chance() for axis in g.axes(x)]
    return g.op(kind, x, axes, table="Reducer", keepDims=len(axes) == x.rank - 1 or g.chance())


builds("REDUCE_ALL REDUCE_ANY")(
    lambda g, kind: g.where(g.reduce(kind[7:], g.condition(x := g.pick()), g.axes(x)), x, g.partner(x))
)
builds("SOFTMAX")(lambda g, kind: g.softmax(g.pick(), g.choose(1.0, 1.0, 0.5, 3.0)))
builds("LOG_SOFTMAX")(lambda g, kind: g.op(kind, g.pick()))
builds("L2_NORMALIZATION")(lambda g, kind: g.op(kind, g.pick(), table="L2Norm"))
builds("LOCAL_RESPONSE_NORMALIZATION")(
    lambda g, kind: g.op(
        kind,
        g.pick(4),
        table=camel(kind),
        radius=g.integer(0, 3),
        bias=1.5,
        alpha=0.1,
        beta=g.choose(0.5, 0.75),
    )
)
builds("CUMSUM")(
    lambda g, kind: g.op(
        kind, x := g.pick(), g.axis(x), table="Cumsum", exclusive=g.chance(), reverse=g.chance()
    )
)


@builds("ARG_MAX ARG_MIN ONE_HOT")
def _position(g, kind):
    x = g.pick()
    axis, search = g.integer(1, x.rank - 1), "ARG_MAX" if kind == "ONE_HOT" else kind
    found = g.op(search, x, axis, table=camel(search), outputType=schema.TensorType.INT32, **_INT)
    return g.op("ONE_HOT", found, x.shape[axis], 2.0, -0.5, table="OneHot", axis=axis) * x


@builds("TOPK_V2")
def _top(g, kind):
    x = g.pick()
    values, positions = g.op(kind, x, g.integer(1, min(x.shape[-1], 5)), types=["float32", "int32"])
    return values + g.cast(positions) if g.chance() else values


# Movement.

builds("RESHAPE")(lambda g, kind: g.reshape(x := g.pick(), g.factors(x.width, g.integer(1, 3))))
builds("TRANSPOSE")(lambda g, kind: g.transpose(g.pick(4), [0, *(g.random.permutation(3) + 1).tolist()]))
builds("EXPAND_DIMS")(lambda g, kind: g.op(kind, g.pick(g.choose(2, 3)), g.choose(1, 2, -1)))
builds("SQUEEZE")(
    lambda g, kind: g.op(
        kind, g.reduce("Sum", g.pick(4), [at := g.integer(1, 3)]), table="Squeeze", squeezeDims=[at]
    )
)
builds("CONCATENATION")(
    lambda g, kind: g.concat([x := g.pick(), g.alike(x), x][: g.integer(2, 3)], g.axis(x))
)
builds("PACK")(
    lambda g, kind: g.op(
        kind, x := g.pick(3), g.alike(x), table="Pack", valuesCount=2, axis=g.choose(1, 2, -1)
    )
)
builds("TILE")(lambda g, kind: g.op(kind, x := g.pick(), [1, *g.integers(1, 2, x.rank - 1).tolist()]))
builds("REVERSE_V2")(lambda g, kind: g.op(kind, x := g.pick(), [g.integer(0, x.rank - 1)]))
builds("BROADCAST_TO")(lambda g, kind: g.broadcast(g.partner(x := g.pick()), x) * x)
builds("FILL SHAPE")(lambda g, kind: g.op("FILL", g.shape_of(x := g.pick()), g.choose(0.5, -3.0)) * x)
builds("RANK")(lambda g, kind: (x := g.pick()) * g.cast(g.op(kind, x, **_INT)))
builds("RANGE")(lambda g, kind: (x := g.pick()) + g.op(kind, 1.0, 1 - x.shape[-1] / 4, -0.25))


@builds("BROADCAST_ARGS")
def _common_shape(g, kind):
    x = g.pick()
    small = g.reduce("Max", x, g.axes(x))
    return g.op("BROADCAST_TO", small, g.op(kind, g.shape_of(small), g.shape_of(x), **_INT))


@builds("MIRROR_PAD PAD PADV2")
def _pad(g, kind):
    x = g.pick()
    widths = [[0, 0], *(g.integers(0, min(size - 1, 2), 2).tolist() for size in x.shape[1:])]
    if kind == "MIRROR_PAD":
        return g.op(kind, x, widths, table="MirrorPad", mode=g.integer(0, 1))
    return g.op(kind, x, widths, *[-1.5] * (kind == "PADV2"))


@builds("SLICE")
def _slice(g, kind):
    x = g.pick()
    spans = [g.span(size) for size in x.shape[1:]]
    sizes = [g.choose(-1, stop - start) for start, stop, _ in spans]
    return g.op(kind, x, [0, *(span[0] for span in spans)], [-1, *sizes])


@builds("STRIDED_SLICE")
def _strided_slice(g, kind):
    x = g.pick()
    spans = [(0, 0, 1)]
    for size in x.shape[1:]:
        start, stop, step = g.span(size)
        spans.append(
            (start - size * g.chance(), stop, step) if g.chance(0.7) else (stop - 1, start - size - 1, -step)
        )
    masks = {name: 1 | g.integer(0, 2**x.rank - 1) * g.chance(0.3) for name in ("beginMask", "endMask")}
    shrunk = 2 * (x.rank > 2 and spans[1][2] > 0 and g.chance(0.3))
    return g.op(
        kind, x, *map(list, zip(*spans, strict=True)), table="StridedSlice", shrinkAxisMask=shrunk, **masks
    )


@builds("SPLIT SPLIT_V UNPACK")
def _split(g, kind):
    x = g.pick(g.choose(3, 4))
    axis = g.axis(x)
    size = x.shape[axis]
    number = {"SPLIT": g.divisor(size), "SPLIT_V": 2, "UNPACK": size}[kind]
    require(2 <= number <= min(size, 8))
    inputs, fields = {
        "SPLIT": ([axis, x], {"numSplits": number}),
        "SPLIT_V": ([x, [g.integer(1, size - 1), -1], axis], {"numSplits": 2}),
        "UNPACK": ([x], {"num": number, "axis": axis}),
    }[kind]
    parts = g.op(kind, *inputs, table=camel(kind), types=["float32"] * number, **fields)
    return g.choose(*parts) if g.chance() else g.concat([parts[-1], parts[0]], axis)


@builds("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def _resize(g, kind):
    x, mode = g.pick(4), g.choose({}, {"alignCorners": True}, {"halfPixelCenters": True})
    return g.op(kind, x, [g.integer(1, 2 * size) for size in x.shape[1:3]], table=camel(kind), **mode)


@builds("DEPTH_TO_SPACE SPACE_TO_DEPTH")
def _blocks(g, kind):
    x = g.op("TILE", g.pick(4, most=2400), [1, 1, 1, 4] if kind == "DEPTH_TO_SPACE" else [1, 2, 2, 1])
    return g.op(kind, x * g.weight(*x.shape[1:]), table=camel(kind), blockSize=2)


@builds("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND")
def _through_batch(g, kind):
    x, block = g.pick(4), g.integers(1, 3, 2)
    widths = [[1, int(-(size + 1) % step)] for size, step in zip(x.shape[1:3], block, strict=True)]
    return g.op("BATCH_TO_SPACE_ND", g.dense(g.op("SPACE_TO_BATCH_ND", x, block, widths), 3), block, widths)


# Lookups. Those that work along axis 0 get the batch out of the way first.


def _along_first(function):
    def build(g, kind):
        return g.transpose(function(g, kind, g.transpose(g.pick(3, most=600), [1, 0, 2])), [1, 0, 2])

    return build


builds("GATHER")(
    lambda g, kind: g.op(
        kind,
        x := g.pick(),
        g.integers(0, x.shape[axis := g.axis(x)] - 1, g.integer(1, 6)),
        table="Gather",
        axis=axis,
    )
)
builds("GATHER_ND")(_along_first(lambda g, kind, x: g.op(kind, x, g.integers(0, x.shape[0] - 1, 4, 1))))
builds("SCATTER_ND")(
    _along_first(
        lambda g, kind, x: g.op(kind, g.integers(0, x.shape[0] - 1, x.shape[0], 1), x, g.shape_of(x))
    )
)
builds("SEGMENT_SUM")(
    _along_first(lambda g, kind, x: g.op(kind, x, np.arange(x.shape[0], dtype=np.int32) // 2))
)
builds("UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM")(
    _along_first(lambda g, kind, x: g.op(kind, g.within(x, 3), g.integers(-1, 1, x.shape[0]), 2))
)


@builds("EMBEDDING_LOOKUP")
def _embedding(g, kind):
    x = g.pick(2)
    rows = g.op("ARG_MAX", x, 1, table="ArgMax", outputType=schema.TensorType.INT32, **_INT)
    return g.concat([g.op(kind, rows, g.weight(x.shape[1], 4)), x], 1)


@builds("DYNAMIC_UPDATE_SLICE")
def _update(g, kind):
    x = g.pick()
    axis = g.integer(1, x.rank - 1)
    return g.op(kind, x, g.slice(g.alike(x), axis, *g.span(x.shape[axis])), g.integers(-1, 4, x.rank))


@builds("WHERE")
def _nonzero(g, kind):
    require(g.runs == 1)
    x = g.pick()
    y = -x
    g.dynamic_outputs.append(g.op("GATHER_ND", x, g.op(kind, g.call("Greater", x, y), types=["int64"])))
    return y
