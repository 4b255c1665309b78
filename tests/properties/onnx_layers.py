"""Builders for ONNX's layers, quantization and control flow."""

from math import prod

import numpy as np

from tests.properties.graphs import Builders, require

BUILDERS = Builders()
builds = BUILDERS.register


def flag(g):
    return g.integer(0, 1)


def since(g, opset, **attributes):
    return attributes if g.opset >= opset else {}


def lengths(g, x):
    """Returns a length for each sequence, which depends on its data."""
    return g.op("ArgMax", g.reduce("Sum", x, [2], keep=False), axis=1, keepdims=0) + 1


def _window(g, x, dilates=True):
    taps = [g.integer(1, min(size, 3)) for size in x.shape[2:]]
    window = {"kernel_shape": taps, "strides": [g.choose(1, 1, 2) for _ in taps]}
    if g.chance(0.25) and all(map(int.__ge__, taps, window["strides"])):
        return window | {"auto_pad": g.choose("SAME_UPPER", "SAME_LOWER", "VALID")}
    if (
        dilates
        and g.chance(0.3)
        and all(2 * tap - 1 <= size for tap, size in zip(taps, x.shape[2:], strict=True))
    ):
        window["dilations"] = [g.choose(1, 2) for _ in taps]
    return window | {"pads": [g.integer(0, tap - 1) for tap in taps * 2]}


@builds("Conv ConvTranspose")
def _convolution(g, kind):
    x = g.pick(g.choose(3, 4, 4, 5))
    window = _window(g, x) if g.chance(0.8) else {"kernel_shape": [1] * (x.rank - 2)}
    channels, taps = x.shape[1], window["kernel_shape"]
    groups = g.choose(1, 1, channels, g.divisor(channels))
    units = groups * (g.choose(1, 3, 8, 17) if groups == 1 else g.choose(1, 1, 2))
    sides = (units, channels // groups) if kind == "Conv" else (channels, units // groups)
    kernel = g.weight(*sides, *taps, fan_in=prod(taps) * channels // groups)
    y = g.op(kind, x, kernel, *[g.weight(units)] * g.chance(0.7), group=groups, **window)
    return g.op("Relu", y) if g.chance() else y


@builds("AveragePool LpPool MaxPool")
def _pool(g, kind):
    x = g.pick(g.choose(3, 4, 4, 5))
    window = _window(g, x, dilates=kind == "MaxPool" and g.opset > 9)
    own = {"AveragePool": {"count_include_pad": flag(g)}, "LpPool": {"p": g.choose(1, 2, 3)}}.get(kind, {})
    return g.op(kind, x, **window, **own, **since(g, 22, ceil_mode=flag(g) * ("pads" in window)))


builds("GlobalAveragePool GlobalLpPool GlobalMaxPool")(lambda g, kind: g.op(kind, g.pick(g.choose(3, 4))))


@builds("Gemm")
def _gemm(g, kind):
    x, units, is_transposed = g.pick(2), g.choose(1, 4, 19), flag(g)
    kernel = g.weight(*(units, x.width)[:: 1 if is_transposed else -1], fan_in=x.width)
    factors = g.choose({}, {"alpha": 0.5, "beta": -2.0})
    return g.op(kind, x, kernel, g.weight(*g.choose([units], [1, units])), transB=is_transposed, **factors)


builds("MatMul")(
    lambda g, kind: g.op(kind, g.weight(5, (x := g.pick(g.choose(3, 4))).shape[-2], fan_in=x.shape[-2]), x)
)


@builds("Einsum")
def _einsum(g, kind):
    x = g.pick(3, most=600)
    if g.chance():
        return g.op(kind, x, g.weight(4, x.shape[2]), equation=g.choose("bij,kj->bki", "...j,kj->...k"))
    return g.op(kind, x, g.alike(x), equation=g.choose("bij,bkj->bik", "bij,bij->bj", "bij,bik->bkj"))


@builds("Attention")
def _attention(g, kind):
    x, shared = g.within(g.pick(3, most=600), 4), g.choose(1, 2)
    require(x.shape[1] <= 40)
    mask = [g.normal(x.shape[1], x.shape[1])] * g.chance()
    heads = {"q_num_heads": 2, "kv_num_heads": shared, "is_causal": flag(g), "softcap": g.choose(0.0, 2.0)}
    return g.op(kind, g.dense(x, 8), g.dense(x, 4 * shared), g.dense(x, 3 * shared), *mask, **heads)


@builds("RotaryEmbedding")
def _rotary(g, kind):
    x, width = g.dense(g.pick(3), 12), g.choose(4, 6)
    angles = g.normal(x.shape[1] + 2, width // 2)
    positions = g.op("Expand", np.arange(x.shape[1])[None], g.sizes(x, x.shape[1:2]))
    heads = {"num_heads": 2, "rotary_embedding_dim": width, "interleaved": flag(g)}
    return g.op(kind, x, np.cos(angles), np.sin(angles), positions, **heads)


@builds("QuantizeLinear")
def _rounded(g, kind):
    x, level = g.pick(), g.integer(-20, 20)
    parameters = max(x.peak, 1e-4) / g.choose(100, 200), g.choose(np.int8(level), np.uint8(128 + level))
    return g.op("DequantizeLinear", g.op(kind, x, *parameters), *parameters)


@builds("DequantizeLinear")
def _stored_kernel(g, kind):
    x, units = g.pick(), g.integer(2, 6)
    real = g.normal(x.shape[-1], units) * x.shape[-1] ** -0.5
    scales = np.abs(real).max(g.choose(None, 0)) / np.float32(127)
    stored = np.rint(real / scales).astype(np.int8)
    return g.dense(x, units, g.op(kind, stored, scales, np.zeros(scales.shape, np.int8)))


# Recurrent layers and control flow.


@builds("GRU LSTM RNN")
def _recurrent(g, kind):
    x, units = g.slice(g.within(g.pick(3), 5), 1, 0, 3), g.integer(2, 5)
    direction = g.choose("forward", "reverse", "bidirectional")
    sides, rows = 1 + (direction == "bidirectional"), units * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    weights = [g.weight(sides, rows, depth, fan_in=depth) for depth in (x.shape[2], units)]
    inputs = [
        *weights,
        g.weight(sides, 2 * rows),
        *([g.cast(lengths(g, x), "int32")] if g.chance(0.3) else []),
    ]
    own = {"linear_before_reset": flag(g)} if kind == "GRU" else {}
    y, last = g.op(
        kind, g.transpose(x, [1, 0, 2]), *inputs, hidden_size=units, direction=direction, count=2, **own
    )
    return g.transpose(y, [2, 0, 1, 3]) if g.chance() else g.transpose(last, [1, 0, 2])


def _layer(g, x):
    return g.op("Tanh", x * g.weight(x.shape[-1], centre=1) + g.weight(x.shape[-1]))


def _is_positive(g, x):
    return g.op("Greater", g.reduce("Mean", x, list(range(x.rank)), keep=False), 0.0)


@builds("If")
def _branch(g, kind):
    x = g.pick()
    then, otherwise = g.body(lambda: [_layer(g, x)]), g.body(lambda: [x * g.weight(x.shape[-1])])
    return g.op(kind, _is_positive(g, x), then_branch=then, else_branch=otherwise)


@builds("Loop")
def _loop(g, kind):
    x = g.pick()
    trips = g.cast(_is_positive(g, x), "int64") + 2 if g.chance() else 2
    body = g.body(lambda trip, goes_on, y: [g.op("Identity", goes_on), _layer(g, y) + x], 0, True, x)
    return g.op(kind, trips, True, x, body=body)


@builds("Scan")
def _scan(g, kind):
    x = g.slice(g.pick(3), 1, 0, 3)
    start = g.reduce("Mean", x, [1], keep=False)
    body = g.body(lambda state, row: [y := _layer(g, state + row), y * row], start, start)
    axes = {"scan_input_axes": [1], "scan_output_axes": [1], "scan_input_directions": [flag(g)]}
    return g.choose(*g.op(kind, start, x, body=body, num_scan_inputs=1, count=2, **axes))
