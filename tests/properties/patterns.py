"""Builders of several operators, for both formats: what the compiler's passes look for, and near misses of it."""

from math import pi, sqrt

from tests.properties.graphs import require


def first_layer(g, x):
    """Puts a weight before everything else, mostly in a way that keeps the input's range."""
    if g.chance(0.25):
        return g.dense(x, g.choose(3, 8, 17))
    return x * g.weight(x.shape[-1], centre=1) + g.weight(x.shape[-1])


def _extreme(g, bound):
    """Draws a tensor, and often moves it to where a near miss shows."""
    x = g.pick()
    moves = (lambda: g.within(x, 3) - 18.0, lambda: x * 1e-4, lambda: x * (bound / (x.peak + 1e-3)))
    return g.within(g.choose(*moves)() if g.chance() else x, bound)


def _nearly(g, value):
    return value if g.chance(0.8) else value * g.choose(1.001, 0.9, -1.0)


def _axes(g, x):
    return [x.rank - 1] if g.chance(0.8) else g.axes(x)


def _divided(g, a, b):
    return a / b if g.chance(0.7) else a * (1.0 / b)


def _capped(g, y):
    """Now and then adds a limit that shows only far from zero."""
    cap = g.choose(50.0, 1e4)
    return g.choose(*[lambda: y] * 4, lambda: g.call("Tanh", y / cap) * cap, lambda: g.call("Min", y, cap))()


def softmax(g):
    is_shifted = g.chance(0.4)
    x = _extreme(g, 1e4 if is_shifted else 30)
    axes = _axes(g, x)
    x = x - g.reduce("Max", x, _axes(g, x)) if is_shifted else x
    powers = g.call("Exp", x)
    total = g.reduce(g.choose("Sum", "Sum", "Sum", "Mean"), powers, axes)
    total = total + g.choose(1.0, 1e-4, 1e-7, 1e-9) if g.chance() else total
    require(min(run.min() for run in total.runs) > 1e-15)
    return x - g.call("Log", total) if g.chance(0.2) else _divided(g, powers, total)


def norm(g):
    x = _extreme(g, 1e5)
    axes, epsilon = _axes(g, x), g.choose(1e-5, 1e-6, 1e-3, 1e-12)
    centred = x - g.reduce("Mean", x, axes) if g.chance(0.7) else x
    spread = centred if g.chance(0.85) else x
    squares = spread * spread if g.chance() else g.call("Pow", spread, 2.0)
    variance = g.reduce("Mean", squares, axes if g.chance(0.85) else g.axes(x))
    deviation = g.choose(
        *[lambda: g.call("Sqrt", variance + epsilon)] * 3,
        lambda: g.call("Pow", variance + epsilon, 0.5),
        lambda: g.call("Sqrt", variance + 1e-12) + epsilon,
        lambda: g.call("Sqrt", g.call("Max", variance, epsilon)),
        lambda: g.call("Sqrt", variance * 1.001 + epsilon),
    )()
    y = _divided(g, centred, deviation)
    return y * g.weight(x.shape[-1], centre=1) + g.weight(x.shape[-1]) if g.chance() else y


def gelu(g):
    x = _extreme(g, 1e5)
    if g.suffix == ".onnx" and g.chance():
        gate = g.call("Erf", x / _nearly(g, sqrt(2)))
    else:
        cube = x * x * x if g.chance() else g.call("Pow", x, 3.0)
        gate = g.call("Tanh", (x + cube * _nearly(g, 0.044715)) * _nearly(g, sqrt(2 / pi)))
    half, gate = _nearly(g, 0.5), gate + _nearly(g, 1.0)
    return _capped(g, g.choose(lambda: x * half * gate, lambda: x * (gate * half), lambda: x * gate * half)())


def sigmoid(g):
    x = _extreme(g, 40)
    y = g.choose(
        lambda: _nearly(g, 1.0) / (g.call("Exp", -x) + _nearly(g, 1.0)),
        lambda: (powers := g.call("Exp", x)) / (powers + _nearly(g, 1.0)),
        lambda: g.call("Tanh", x * _nearly(g, 0.5)) * 0.5 + 0.5,
        lambda: g.call("Sigmoid", x * 1.702 if g.chance() else x),
    )()
    return _capped(g, x * y) if g.chance() else y


def _cut(g, x):
    axis = g.integer(1, x.rank - 1)
    return g.slice(x, axis, *g.span(x.shape[axis]))


def _shuffled(g, x):
    return g.transpose(x, [0, *(g.random.permutation(x.rank - 1) + 1).tolist()])


def moved_broadcast(g):
    """Moves a broadcast about, as the gradient of a reduction also does."""
    x = g.pick()
    y = g.broadcast(g.reduce("Mean", x, g.axes(x)), x) if g.chance() else x + g.partner(x)
    for _ in range(g.integer(1, 3)):
        y = g.choose(_cut, _cut, _shuffled, lambda g, y: g.reshape(y, g.factors(y.width, 2)))(g, y)
    return y


def reduced_parts(g):
    x = g.pick()
    axis = g.integer(1, x.rank - 1)
    parts = [x, g.alike(x), g.slice(x, axis, *g.span(x.shape[axis]))]
    y = g.concat([g.choose(*parts) for _ in range(g.integer(2, 3))], axis)
    y = _shuffled(g, y) if g.chance(0.3) else y
    return g.reduce(g.choose("Sum", "Mean"), y, g.axes(y))


def between_transposes(g):
    x = g.pick(g.choose(3, 4))
    order = [0, *(g.random.permutation(x.rank - 1) + 1).tolist()]
    y = g.transpose(x, order)
    y = g.choose(
        lambda: y * g.partner(y),
        lambda: _cut(g, y),
        lambda: g.softmax(y),
        lambda: g.reduce("Max", y, g.axes(y)),
        lambda: g.concat([y, g.alike(y)], g.axis(y)),
    )()
    return g.transpose(y, sorted(range(x.rank), key=order.__getitem__))


def residual(g):
    """Saves large activations for the backward pass, which gives budgets and 16 bits something to do."""
    x = g.pick(g.choose(2, 3, 4))
    for _ in range(g.integer(1, 2)):
        hidden = g.dense(x, g.choose(4, 24) if x.shape[-1] > 64 else g.choose(16, 70))
        x = x + g.dense(g.call(g.choose("Relu", "Tanh", "Sigmoid"), hidden), x.shape[-1])
    return x


def attention(g):
    x = g.pick(3)
    require(x.shape[1] <= 64)
    queries, keys = g.dense(g.within(x, 4), 8), g.dense(g.within(x, 4), 8)
    return g.call("MatMul", g.softmax(g.call("MatMul", queries, g.transpose(keys, [0, 2, 1])) * 0.35), x)


def across_samples(g):
    """Mixes the samples of a run, which forbids slicing the batch."""
    x = g.pick()
    return x - g.reduce(g.choose("Mean", "Max"), g.alike(x), [0, *g.axes(x)[: g.integer(0, 1)]])


def dense(g):
    x = g.pick()
    return g.dense(x, g.choose(1, 5, 16, 33, 1030 if x.width < 64 else 7))


PATTERNS = [softmax, softmax, norm, gelu, sigmoid, moved_broadcast, reduced_parts, between_transposes]
PATTERNS += [residual, residual, attention, across_samples, dense]
