"""RNN, GRU and LSTM. Their weights reach the cells through slices, so they train and export as stored."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import Shape
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ops.base import require_rank
from onert_train.ops.comparison import Less
from onert_train.ops.composites import activations
from onert_train.ops.composites.recurrent import (
    GRU,
    LSTM,
    RNN,
    Activation,
    Cell,
    gates,
    gru_cell,
    lstm_step,
    project,
    run_layer,
    stored_state,
    unroll,
)
from onert_train.ops.composites.shapes import stack, unstack
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.value import Value

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
# Each function of (x, alpha, beta), with the defaults of those that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda x: x.clip(0.0), ()),
    "tanh": (activations.tanh, ()),
    "sigmoid": (activations.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "thresholdedrelu": (activations.threshold, (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), (1.0, 1.0)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "elu": (activations.elu, (1.0,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: x.clip(0.0) + (1 + (-abs(x)).exp()).log(), ()),
}

# Every step's output, and the last state.
_Results: TypeAlias = tuple[Value, Sequence[Value]]


class _Direction(NamedTuple):
    """One direction's share of a layer."""

    position: int
    projected: Value  # The input's part of each gate, for all steps.
    kernel: Value  # The recurrent one.
    bias: Value | None
    activations: Sequence[Activation]
    names: list[str]  # Of the activations.
    backwards: bool
    state: Sequence[Value]
    is_real: Value | None

    def with_both_biases(self) -> Value:
        """Adds each to an activation, and not one to the other, so that both are seen to be weights."""
        return self.projected if self.bias is None else self.projected.apply(BiasAdd(), self.bias)

    def unrolled(self, cell: Cell, sequence: Value) -> _Results:
        return unroll(cell, sequence, self.state, self.backwards, self.is_real)


class _Inputs(NamedTuple):
    x: Value
    kernel: Value
    recurrent_kernel: Value
    bias: Value | None
    lengths: Value | None
    initial: Sequence[Value | None]


@operator("RNN")
def rnn(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
) -> list[Value]:
    def build(part: _Direction) -> _Results:
        if not node.has("clip") and part.names in (["Tanh"], ["Relu"]):
            op = RNN(part.backwards, rectifies=part.names == ["Relu"])
            return run_layer(op, part.with_both_biases(), part.kernel, *part.state, part.is_real)
        activate = _clipped(node, part.activations[0])
        return part.unrolled(lambda x, h: [activate(x + project(h[0], part.kernel))], part.with_both_biases())

    return _layer(node, _Inputs(x, w, r, b, lengths, [h]), 1, ["Tanh"], build)


@operator("GRU")
def gru(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
) -> list[Value]:
    def build(part: _Direction) -> _Results:
        gate, candidate = (_clipped(node, each) for each in part.activations)
        resets_after = bool(node.int("linear_before_reset", 0))
        if node.has("clip") or part.names != ["Sigmoid", "Tanh"]:
            return part.unrolled(
                gru_cell(part.kernel, part.bias, resets_after, (gate, candidate)), part.projected
            )
        op = GRU(part.backwards, resets_after, has_bias=part.bias is not None)
        return run_layer(op, part.projected, part.kernel, *part.state, part.bias, part.is_real)

    return _layer(node, _Inputs(x, w, r, b, lengths, [h]), 3, ["Sigmoid", "Tanh"], build)


@operator("LSTM")
def lstm(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    p: Value | None = None,
) -> list[Value]:
    def build(part: _Direction) -> _Results:
        gate, candidate, squash = part.activations
        functions = _clipped(node, gate), _clipped(node, candidate), squash
        is_coupled = node.int("input_forget", 0)
        if part.names == ["Sigmoid", "Tanh", "Tanh"] and p is None and not (is_coupled or node.has("clip")):
            op = LSTM(part.backwards, order="iofc")
            return run_layer(op, part.with_both_biases(), part.kernel, *part.state, part.is_real)
        peepholes: Sequence[Value | None] = (None, None, None)
        if p is not None:
            _require_shape(p, (r.shape[0], 3 * r.shape[2]), "peepholes")
            write, read, keep = gates(unstack(p, 0)[part.position], 3)
            peepholes = write, keep, read

        def cell(x: Value, state: Sequence[Value]) -> Sequence[Value]:
            write, read, keep, new = gates(x + project(state[0], part.kernel), 4)
            return lstm_step([write, None if is_coupled else keep, new, read], state[1], peepholes, functions)

        return part.unrolled(cell, part.with_both_biases())

    return _layer(node, _Inputs(x, w, r, b, lengths, [h, c]), 4, ["Sigmoid", "Tanh", "Tanh"], build)


def _layer(
    node: Node,
    inputs: _Inputs,
    gate_count: int,
    defaults: list[str],
    build: Callable[[_Direction], _Results],
) -> list[Value]:
    """Returns every step's output, and each part of the last state. `build` emits one direction."""
    if (direction := node.string("direction", "forward")) not in _DIRECTIONS:
        raise FileError(f"there is no direction {direction!r}")
    directions, is_batch_first = _DIRECTIONS[direction], bool(node.int("layout", 0))
    require_rank(inputs.x.type, 3, "input")
    require_rank(inputs.recurrent_kernel.type, 3, "recurrent kernel")
    x = inputs.x if is_batch_first else inputs.x.transpose((1, 0, 2))
    count, (batch, _, features) = len(directions), x.shape
    hidden = node.int("hidden_size", inputs.recurrent_kernel.shape[2])
    _require_shape(inputs.kernel, (count, gate_count * hidden, features), "kernel")
    _require_shape(inputs.recurrent_kernel, (count, gate_count * hidden, hidden), "recurrent kernel")
    _require_shape(inputs.bias, (count, 2 * gate_count * hidden), "bias")
    state_axis = int(is_batch_first)  # Of the directions.
    for given in inputs.initial:
        _require_shape(
            given, (batch, count, hidden) if is_batch_first else (count, batch, hidden), "initial state"
        )
    zeros = x.lift(0).broadcast_to((1, hidden))
    initial = [[zeros] * count if h is None else _initial(node, h, state_axis) for h in inputs.initial]
    functions = list(_activations(node, defaults * count))
    is_real = _real_steps(node, inputs.lengths, x)
    kernels, recurrent_kernels = unstack(inputs.kernel, 0), unstack(inputs.recurrent_kernel, 0)
    names = [name.title() for name in node.strings("activations", defaults * count)]
    results = []
    for at, backwards in enumerate(directions):
        biases = (None, None) if inputs.bias is None else gates(unstack(inputs.bias, 0)[at], 2)
        own = slice(at * len(defaults), (at + 1) * len(defaults))
        projected = project(x, kernels[at], biases[0])
        rest = names[own], backwards, [each[at] for each in initial], is_real
        results.append(
            build(_Direction(at, projected, recurrent_kernels[at], biases[1], functions[own], *rest))
        )
    y = stack([outputs for outputs, _ in results], 2)
    states = [stack(parts, 1) for parts in zip(*(state for _, state in results), strict=True)]
    if is_batch_first:
        return [y, *states]
    # Even in a batch of one, a transpose says where the samples of a larger batch go.
    node.tracer.unsalted += len(states)
    return [y.transpose((1, 2, 0, 3)), *(each.transpose((1, 0, 2)) for each in states)]


def _require_shape(x: Value | None, shape: Shape, role: str) -> None:
    if x is not None and x.shape != shape:
        raise ShapeError(f"the {role} must have the shape {list(shape)}, but is {x.type}")


def _initial(node: Node, state: Value, axis: int) -> list[Value]:
    """Returns each direction's initial state."""
    content = node.tracer.known(state)
    return unstack(state if content is None else stored_state(node.tracer, content, 1 - axis), axis)


def _real_steps(node: Node, lengths: Value | None, x: Value) -> Value | None:
    """Returns [batch, time, 1], false where a sequence has ended. None if all are whole."""
    batch, time, _ = x.shape
    _require_shape(lengths, (batch,), "sequence lengths")
    if lengths is None or ((known := node.tracer.known(lengths)) is not None and (known == time).all()):
        return None
    return lengths.lift(x.tracer.counting(time).reshape(time, 1)).apply(
        Less(), lengths.reshape((batch, 1, 1))
    )


def _activations(node: Node, defaults: list[str]) -> Iterator[Activation]:
    names = node.strings("activations", defaults)
    # RNN's default names two even for one direction, and some files spell that out.
    if len(names) < len(defaults):
        raise FileError(f"it names {len(names)} activation(s), where {len(defaults)} are expected")
    given = iter(node.floats("activation_alpha", ())), iter(node.floats("activation_beta", ()))
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, parameters = _ACTIVATIONS[name.lower()]
        yield partial(_activate, function, list(map(next, given, parameters)))


def _activate(function: Callable[..., Value], parameters: Sequence[float], x: Value) -> Value:
    return function(x, *parameters)


def _clipped(node: Node, activate: Activation) -> Activation:
    limit = node.float("clip", None)
    return activate if limit is None else lambda x: activate(x.clip(-limit, limit))
