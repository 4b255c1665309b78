"""The fused recurrent layers. After its outputs, each importer gives the new values of its state inputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from onert_train.formats.tflite.operators.registry import activate, operator
from onert_train.formats.tflite.parsing.schema import Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ops.base import require_rank
from onert_train.ops.composites import recurrent as layers
from onert_train.ops.composites.activations import sigmoid
from onert_train.ops.composites.recurrent import gates, limit, lstm_step, project, run_layer, unroll
from onert_train.ops.composites.shapes import concat, never_trained, take_range
from onert_train.ops.composites.statistics import normalize
from onert_train.ops.convolution import DepthwiseConv2D
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.value import Value
from onert_train.ops.window import Window

Optionals: TypeAlias = Sequence[Value | None]

_CLIPS = {"fused_activation_function": "b", "cell_clip": "f", "proj_clip": "f"}
LSTM = Options("LSTMOptions", 14, **_CLIPS, kernel_type="b")
SEQUENCE_LSTM = Options(
    "UnidirectionalSequenceLSTMOptions",
    71,
    **_CLIPS,
    time_major="?",
    asymmetric_quantize_inputs="?",
    diagonal_recurrent_tensors="?",
)
BIDIRECTIONAL_LSTM = Options(
    "BidirectionalSequenceLSTMOptions", 69, **_CLIPS, merge_outputs="?", time_major=("?", 1)
)
RNN = Options("RNNOptions", 7, fused_activation_function="b")
SEQUENCE_RNN = Options("SequenceRNNOptions", 31, time_major="?", fused_activation_function="b")
BIDIRECTIONAL_RNN = Options(
    "BidirectionalSequenceRNNOptions", 70, time_major="?", fused_activation_function="b", merge_outputs="?"
)
SVDF = Options("SVDFOptions", 6, rank="i", fused_activation_function="b", asymmetric_quantize_inputs="?")
_LAYER_NORM_EPSILON = 1e-8
_RELU, _TANH = 1, 4  # Fused activation functions.


@operator("LSTM", LSTM, states=(18, 19), optional=range(1, 48))
def lstm(options: Table, x: Value, *rest: Value | None) -> Sequence[Value]:
    if options["kernel_type"]:
        raise UnsupportedError("the BASIC kernel is not supported")
    given = _padded(rest, 19, 23)
    y, *state = _lstm(options, _one_step(x), given[:17], given[17:19], given[19:])
    return y.reshape((x.shape[0], -1)), *state


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", SEQUENCE_LSTM, states=(18, 19), optional=range(1, 48))
def sequence_lstm(options: Table, x: Value, *rest: Value | None) -> Sequence[Value]:
    if options["diagonal_recurrent_tensors"]:
        raise UnsupportedError("diagonal recurrent weights are not supported")
    given = _padded(rest, 19, 23)
    y, *state = _lstm(options, _reordered(options, x), given[:17], given[17:19], given[19:])
    return _reordered(options, y), *state


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", BIDIRECTIONAL_LSTM, states=(35, 36, 37, 38), optional=range(1, 48))
def bidirectional_lstm(options: Table, x: Value, *rest: Value | None) -> Sequence[Value]:
    given = _padded(rest, 38, 47)
    first, second = _inputs_by_direction(options, x, given[38], given[39:])
    forward = _lstm(options, first, given[:17], given[34:36])
    backward = _lstm(options, second, given[17:34], given[36:38], backwards=True)
    return *_merged(options, forward[0], backward[0]), *forward[1:], *backward[1:]


@operator("RNN", RNN, states=(4,))
def rnn(options: Table, x: Value, *rest: Value) -> Sequence[Value]:
    y, state = _rnn(options, _one_step(x), _padded(rest, 4, 4))
    return y.reshape(state.shape), state


@operator("UNIDIRECTIONAL_SEQUENCE_RNN", SEQUENCE_RNN, states=(4,))
def sequence_rnn(options: Table, x: Value, *rest: Value) -> Sequence[Value]:
    y, state = _rnn(options, _reordered(options, x), _padded(rest, 4, 4))
    return _reordered(options, y), state


@operator("BIDIRECTIONAL_SEQUENCE_RNN", BIDIRECTIONAL_RNN, states=(4, 8), optional=range(1, 48))
def bidirectional_rnn(options: Table, x: Value, *rest: Value | None) -> Sequence[Value]:
    given = _padded(rest, 8, 11)
    first, second = _inputs_by_direction(options, x, given[8], given[9:])
    forward, backward = _rnn(options, first, given[:4]), _rnn(options, second, given[4:8], backwards=True)
    return *_merged(options, forward[0], backward[0]), forward[1], backward[1]


@operator("SVDF", SVDF, states=(4,), optional=(3,))
def svdf(
    options: Table, x: Value, features: Value, taps: Value, bias: Value | None, state: Value
) -> Sequence[Value]:
    """Filters the recent values of each feature in time, and sums `rank` of them for each unit."""
    require_rank(x.type, 2, "input")
    require_rank(taps.type, 2, "time weights")
    (filters, length), rank, batch = taps.shape, options["rank"], x.shape[0]
    if rank < 1 or filters % rank or not taps.type.size:
        raise ShapeError(f"its time weights {taps.type} do not make units of rank {rank}")
    old = _initial(x, [state])[0].reshape((batch, filters, length))
    new = concat([take_range(old, 2, range(1, length)), project(x, features).reshape((batch, filters, 1))], 2)
    image = new.transpose((0, 2, 1)).reshape((batch, 1, length, filters))
    y = image.apply(
        DepthwiseConv2D(Window((1, length))), taps.transpose((1, 0)).reshape((1, 1, length, filters))
    )
    y = y.reshape((batch, -1, rank)).sum(2)
    return activate(options, y if bias is None else y.apply(BiasAdd(), bias)), new.reshape(state.shape)


def _lstm(
    options: Table,
    x: Value,
    weights: Optionals,
    state: Optionals,
    norms: Optionals = (None,) * 4,
    backwards: bool = False,
) -> Sequence[Value]:
    """Emits one direction. Weights come for the input gate, if any, then the forget, cell and output gates."""
    absent = int(weights[0] is None)
    kernels, recurrent, biases = (_required(weights[at + absent : at + 4]) for at in (0, 4, 11))
    peepholes, (projection, projection_bias) = weights[8:11], weights[15:]
    scales = [] if norms[1] is None else _required(norms[absent:])
    joined, squash = concat(recurrent, 0), partial(activate, options)

    def normalized(gate: int, y: Value) -> Value:
        y = normalize(y, [-1], _LAYER_NORM_EPSILON) * scales[gate - absent]
        return y.apply(BiasAdd(), biases[gate - absent])

    def cell(projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        summed = [*[None] * absent, *gates(projected + project(state[0], joined), 4 - absent)]
        y, memory = lstm_step(
            summed,
            state[1],
            peepholes,
            (sigmoid, squash, squash),
            limit(options["cell_clip"]),
            normalized if scales else None,
        )
        if projection is not None:
            y = limit(options["proj_clip"])(project(y, projection, projection_bias))
        return y, memory

    projected = project(x, concat(kernels, 0), None if scales else concat(biases, 0))
    has_extras = absent or scales or any(each is not None for each in (*peepholes, projection))
    if has_extras or options["fused_activation_function"] != _TANH:
        y, last = unroll(cell, projected, _initial(x, state), backwards)
    else:
        op = layers.LSTM(backwards, cell_clip=options["cell_clip"])
        y, last = run_layer(op, projected, joined, *_initial(x, state))
    return y, *last


def _rnn(options: Table, x: Value, given: Optionals, backwards: bool = False) -> Sequence[Value]:
    kernel, recurrent, bias = _required(given[:3])

    def cell(projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        return [activate(options, projected + project(state[0], recurrent))]

    projected, state = project(x, kernel, bias), _initial(x, given[3:])
    if (code := options["fused_activation_function"]) in (_RELU, _TANH):
        y, last = run_layer(layers.RNN(backwards, rectifies=code == _RELU), projected, recurrent, *state)
    else:
        y, last = unroll(cell, projected, state, backwards)
    return y, *last


def _padded(inputs: Optionals, least: int, most: int) -> Optionals:
    if not least <= len(inputs) <= most:
        raise FileError(f"it has {1 + len(inputs)} input(s), where {1 + most} are expected")
    return [*inputs, *[None] * (most - len(inputs))]


def _required(inputs: Optionals) -> list[Value]:
    present = [x for x in inputs if x is not None]
    if len(present) < len(inputs):
        raise FileError("a weight or state that it needs is absent")
    return present


def _initial(x: Value, state: Optionals) -> list[Value]:
    parts = _required(state)
    if any(part.rank != 2 or part.shape[0] != x.shape[0] for part in parts):
        raise ShapeError(f"its state {parts[0].type} is not for a batch of {x.shape[0]}")
    return list(map(never_trained, parts))


def _one_step(x: Value) -> Value:
    require_rank(x.type, 2, "input")
    return x.reshape((x.shape[0], 1, x.shape[1]))


def _reordered(options: Table, x: Value) -> Value:
    """Converts between the file's order of axes and [batch, time, features], either way."""
    require_rank(x.type, 3, "sequence")
    return x.transpose((1, 0, 2)) if options["time_major"] else x


def _inputs_by_direction(
    options: Table, x: Value, other: Value | None, weights: Optionals
) -> Sequence[Value]:
    """Returns each direction's input. The backward one reads an auxiliary input that has no weights of its own."""
    if any(weight is not None and weight.type.size for weight in weights):
        raise UnsupportedError("auxiliary input weights are not supported")
    return _reordered(options, x), _reordered(options, x if other is None else other)


def _merged(options: Table, forward: Value, backward: Value) -> Sequence[Value]:
    outputs = [concat([forward, backward], 2)] if options["merge_outputs"] else [forward, backward]
    return [_reordered(options, y) for y in outputs]
