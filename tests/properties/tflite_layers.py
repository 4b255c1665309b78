"""Builders for TFLite's layers, quantization and control flow."""

import struct
from math import prod

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.formats.tflite_files import filled
from tests.properties.graphs import Body, Builders, Node, require
from tests.properties.tflite_graph import CUSTOM

BUILDERS = Builders()
builds = BUILDERS.register


def fused(g):
    return {"fusedActivationFunction": g.choose(0, 0, 1, 2, 3)}


def camel(kind):
    return kind.title().replace("_", "")


def _window(g):
    return {"padding": g.integer(0, 1), "strideH": g.choose(1, 1, 2), "strideW": g.choose(1, 1, 2, 3)}


@builds("CONV_2D DEPTHWISE_CONV_2D")
def _convolution(g, kind):
    x, window = g.pick(4), _window(g)
    taps = [min(g.choose(1, 2, 3, 3), size) for size in x.shape[1:3]] if g.chance(0.7) else [1, 1]
    if all(2 * tap - 1 <= size for tap, size in zip(taps, x.shape[1:3], strict=True)):
        window |= {"dilationHFactor": g.choose(1, 1, 2), "dilationWFactor": g.choose(1, 1, 2)}
    if kind == "CONV_2D":
        groups = 2 if x.shape[3] % 2 == 0 and g.chance(0.2) else 1
        units, table = groups * g.choose(1, 3, 8, 17), "Conv2D"
        kernel = g.weight(units, *taps, x.shape[3] // groups, fan_in=taps[0] * taps[1] * x.shape[3])
    else:
        window["depthMultiplier"] = g.choose(1, 1, 2)
        units, table = x.shape[3] * window["depthMultiplier"], "DepthwiseConv2D"
        kernel = g.weight(1, *taps, units, fan_in=4)
    return g.op(kind, x, kernel, g.weight(units), table=table, **window, **fused(g))


@builds("TRANSPOSE_CONV")
def _transposed(g, kind):
    x, window, taps, units = g.pick(4), _window(g), (g.integer(1, 3), g.integer(1, 3)), g.integer(1, 5)
    along = zip(x.shape[1:3], taps, (window["strideH"], window["strideW"]), strict=True)
    image = [(size - 1) * stride + (tap if window["padding"] else stride) for size, tap, stride in along]
    kernel, bias = g.weight(units, *taps, x.shape[3], fan_in=x.shape[3]), [g.weight(units)] * g.chance()
    return g.op(kind, g.sizes(x, [*image, units]), kernel, x, *bias, table="TransposeConv", **window)


@builds("CONV_3D CONV_3D_TRANSPOSE")
def _volume(g, kind):
    x, window, units = g.pick(5), _window(g) | {"strideD": g.choose(1, 1, 2)}, g.choose(1, 3, 8)
    taps, bias = [g.integer(1, min(size, 3)) for size in x.shape[1:4]], [g.weight(units)] * g.chance()
    if kind == "CONV_3D":
        kernel = g.weight(*taps, x.shape[4], units, fan_in=prod(taps) * x.shape[4])
        return g.op(kind, x, kernel, *bias, table="Conv3D", **window, **fused(g))
    along = zip(x.shape[1:4], taps, (window[f"stride{axis}"] for axis in "DHW"), strict=True)
    sizes = [(size - 1) * stride + (tap if window["padding"] else stride) for size, tap, stride in along]
    kernel = g.weight(*taps, units, x.shape[4], fan_in=x.shape[4])
    return g.op(kind, g.sizes(x, [*sizes, units]), kernel, x, *bias, table="Conv3D", **window)


@builds(f"CUSTOM:{CUSTOM}")
def _mediapipe(g, kind):
    x, units = g.pick(4), g.integer(1, 4)
    declared = {"shape": (g.batch, 2 * x.shape[1], 2 * x.shape[2], units)}
    weights = g.weight(units, 2, 2, x.shape[3], fan_in=x.shape[3]), g.weight(units)
    padding = 2 if x.shape[1] % 2 or x.shape[2] % 2 else g.choose(1, 2)  # SAME doubles only even sizes.
    return g.op("CUSTOM", x, *weights, like=declared, content=list(struct.pack("<3i", padding, 2, 2)))


@builds("AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D")
def _pool(g, kind):
    x = g.pick(4)
    height, width = (g.integer(1, min(size, 3)) for size in x.shape[1:3])
    return g.op(kind, x, table="Pool2D", filterHeight=height, filterWidth=width, **_window(g), **fused(g))


builds("FULLY_CONNECTED")(lambda g, kind: g.dense(g.pick(), g.choose(1, 4, 19), **fused(g)))


@builds("BATCH_MATMUL")
def _product(g, kind):
    x, left, right = g.pick(g.choose(3, 4)), g.chance(), g.chance()
    depth, units = x.shape[-2 if left else -1], g.integer(1, 9)
    if left != right and g.chance():
        require(x.width // depth <= 100)
        y = g.alike(x)
    else:
        y = g.weight(
            *x.shape[1:-2] * g.chance(), *((units, depth) if right else (depth, units)), fan_in=depth
        )
    return g.op(kind, x, y, table="BatchMatMul", adjX=left, adjY=right)


def _quantization(scales, zero_point):
    scales = np.maximum(np.ravel(scales), 1e-6).tolist()
    table = filled(schema.QuantizationParametersT(), scale=scales, zeroPoint=[zero_point] * len(scales))
    return {"quantization": table}


@builds("QUANTIZE")
def _rounded(g, kind):
    x, dtype = g.pick(), g.choose("int8", "uint8")
    declared = _quantization(x.peak / g.choose(100, 200), g.integer(-20, 20) + 128 * (dtype == "uint8"))
    return g.op("DEQUANTIZE", g.op(kind, x, types=[dtype], like=declared))


@builds("DEQUANTIZE")
def _stored_kernel(g, kind):
    x, units = g.pick(), g.integer(2, 6)
    real = g.normal(units, x.shape[-1]) * x.shape[-1] ** -0.5
    scales = np.abs(real).max(g.choose(None, 1), keepdims=True) / 127
    if g.chance():
        return g.dense(x, units, g.op(kind, g.constant(real, "float16")))
    return g.dense(
        x, units, g.op(kind, g.constant(np.rint(real / scales), "int8", **_quantization(scales, 0)))
    )


# Recurrent layers, control flow and state.


def _state(g, units):
    return g.constant(np.zeros((g.batch, units), np.float32), isVariable=True)


def _lstm_weights(g, depth, units):
    is_coupled, peeps, projects = g.chance(0.3), g.chance(0.3), g.chance(0.3)

    def gates(number, *shape):
        return [None if is_coupled and not at else g.weight(*shape, fan_in=shape[-1]) for at in range(number)]

    peepholes = gates(3, units) if peeps else [None] * 3
    projection = [g.weight(units, units), g.weight(units)] if projects else [None] * 2
    return [*gates(4, units, depth), *gates(4, units, units), *peepholes, *gates(4, units), *projection]


@builds(
    "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM "
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN"
)
def _recurrent(g, kind):
    require(not g.is_open)  # The state has the file's batch size.
    x, units, sides = g.pick(3 if "SEQUENCE" in kind else 2), g.integer(2, 5), 1 + kind.startswith("BI")
    x, fields = g.within(x, 5), {"fusedActivationFunction": schema.ActivationFunctionType.TANH}
    if x.rank == 3:
        x, fields["timeMajor"] = g.slice(x, 1, 0, 3), g.chance()
        x = g.transpose(x, [1, 0, 2]) if fields["timeMajor"] else x
    inputs, depth = [], x.shape[-1]
    if kind.endswith("LSTM"):
        fields |= {"cellClip": g.choose(0.0, 0.5), "projClip": g.choose(0.0, 0.7)}
        inputs += [each for _ in range(sides) for each in _lstm_weights(g, depth, units)]
        inputs += [_state(g, units) for _ in range(2 * sides)] + [None] * (9 if sides == 2 else 4)
    else:
        for _ in range(sides):
            inputs += [
                g.weight(units, depth, fan_in=depth),
                g.weight(units, units),
                g.weight(units),
                _state(g, units),
            ]
        inputs += [None] * 3 * (sides - 1)
    table = (
        camel(kind)
        .replace("Lstm", "LSTM")
        .replace("Rnn", "RNN")
        .replace("UnidirectionalSequenceR", "SequenceR")
    )
    if sides == 1:
        y = g.op(kind, x, *inputs, table=table, **fields)
    elif (
        g.batch == 1 or fields["timeMajor"]
    ):  # Otherwise LiteRT's merged LSTM outputs are not its separate ones.
        y = g.op(kind, x, *inputs, table=table, mergeOutputs=True, **fields)
    else:
        y = g.concat(g.op(kind, x, *inputs, table=table, types=["float32"] * 2, **fields), 2)
    return g.transpose(y, [1, 0, 2]) if fields.get("timeMajor") else y


def _layer(g, x):
    return g.call("Tanh", x * g.weight(x.shape[-1], centre=1) + g.weight(x.shape[-1]))


def _is_positive(g, x):
    return g.call("Greater", g.reduce("Mean", x, list(range(x.rank)), keep=False), 0.0)


@builds("IF")
def _branch(g, kind):
    x = g.pick()
    then, otherwise = g.body(lambda x: [_layer(g, x)], x), g.body(lambda x: [x * g.weight(x.shape[-1])], x)
    return g.op(kind, _is_positive(g, x), x, table="If", thenSubgraphIndex=then, elseSubgraphIndex=otherwise)


@builds("WHILE")
def _loop(g, kind):
    x = g.pick()
    start = g.cast(_is_positive(g, x)) if g.chance() else g.constant(0.0)
    condition = g.body(lambda trip, x: [g.call("Less", trip, 2.5)], start, x)
    body = g.body(lambda trip, x: [trip + 1.0, _layer(g, x)], start, x)
    fields = {"condSubgraphIndex": condition, "bodySubgraphIndex": body, "types": ["float32"] * 2}
    return g.op(kind, start, x, table="While", **fields)[1]


@builds("STABLEHLO_COMPOSITE")
def _composite(g, kind):
    x = g.pick()
    fields = {"decompositionSubgraphIndex": g.body(lambda x: [_layer(g, x)], x), "like": {"shape": x.shape}}
    return g.op(kind, x, table="StableHLOComposite", compositeAttributes=[0, 0, 0, 1, 0, 36, 1], **fields)


@builds("ASSIGN_VARIABLE CALL_ONCE READ_VARIABLE VAR_HANDLE")
def _variable(g, kind):
    """These cannot run one by one, so the nodes are listed with their values."""
    require(not g.is_open and not any(node.kind == "CALL_ONCE" for node in g.nodes))
    x = g.pick()
    first, named = g.constant(g.normal(*x.shape)), {"table": "VarHandle", "sharedName": "state"}
    inner, handle = (g.tensor([np.zeros((), np.int32)], type=schema.TensorType.RESOURCE) for _ in range(2))
    start = [Node("VAR_HANDLE", [], [inner], named), Node("ASSIGN_VARIABLE", [inner, first], [], {})]
    g.nodes.insert(
        0, Node("CALL_ONCE", [], [], {"table": "CallOnce", "initSubgraphIndex": Body(start, [], [])})
    )
    past = g.tensor(first.runs)
    g.nodes += [Node("VAR_HANDLE", [], [handle], named), Node("READ_VARIABLE", [handle], [past], {})]
    y = g.call("Max", past, x)
    g.nodes.append(Node("ASSIGN_VARIABLE", [handle, y], [], {}))
    return -y
