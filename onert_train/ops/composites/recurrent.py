"""Recurrent layers, and their unrolling over time. Sequences are [batch, time, features]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onert_train.ir import BOOL, Graph, TensorType
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ops.composite import Composite, parts
from onert_train.ops.composites.activations import select, sigmoid, tanh
from onert_train.ops.composites.shapes import split, stack, unstack
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.matmul import fully_connected
from onert_train.ops.value import Value

Activation: TypeAlias = Callable[[Value], Value]
# From one step's projected input and the state to the next state, whose first part is the step's output.
Cell: TypeAlias = Callable[[Value, Sequence[Value]], Sequence[Value]]

MAX_STEPS = 4096


def project(x: Value, kernel: Value, bias: Value | None = None) -> Value:
    """Applies a `kernel` of [outputs, inputs]. For the whole sequence at once, this is one large matmul."""
    y = fully_connected(x, kernel)
    return y if bias is None else y.apply(BiasAdd(), bias)


def unroll(
    cell: Cell,
    projected: Value,
    state: Sequence[Value],
    backwards: bool = False,
    is_real: Value | None = None,
) -> tuple[Value, Sequence[Value]]:
    """Returns every step's output, and the last state.

    Where the boolean [batch, time, 1] `is_real` is false, the state is kept and the output is zero.
    """
    _count_steps(projected.type)
    inputs = unstack(projected, 1)
    flags = None if is_real is None else unstack(is_real, 1)
    outputs = {}
    for time in range(len(inputs))[:: -1 if backwards else 1]:
        new = cell(inputs[time], state)
        outputs[time] = new[0] if flags is None else select(flags[time], new[0], 0)
        state = new if flags is None else [select(flags[time], a, b) for a, b in zip(new, state, strict=True)]
    return stack([outputs[time] for time in range(len(inputs))], 1), state


def _count_steps(sequence: TensorType) -> int:
    if sequence.rank != 3 or not sequence.shape[1]:
        raise ShapeError(f"a sequence must be [batch, time, features] and not empty, but is {sequence}")
    if sequence.shape[1] > MAX_STEPS:
        raise UnsupportedError(f"it has {sequence.shape[1]:,} time steps; the limit is {MAX_STEPS:,}")
    return sequence.shape[1]


def gates(x: Value, count: int) -> list[Value]:
    """Splits the last axis into equal parts."""
    return split(x, x.rank - 1, [x.shape[-1] // count] * count)


def lstm_step(
    summed: Sequence[Value | None],
    memory: Value,
    peepholes: Sequence[Value | None] = (None, None, None),
    activations: tuple[Activation, Activation, Activation] = (sigmoid, tanh, tanh),
    limit_memory: Activation | None = None,
    normalize: Callable[[int, Value], Value] | None = None,
) -> tuple[Value, Value]:
    """Emits the new output and memory: Hochreiter and Schmidhuber (1997).

    `summed` holds the input, forget, cell and output gates before their activations. If one of the first two is
    None, it is one minus the other. `peepholes` are for the input, forget and output gates. `normalize` is
    given each gate's number and its sum, peephole included.
    """
    gate, candidate, squash = activations

    def total(number: int, peephole: Value | None, seen: Value) -> Value:
        if (x := summed[number]) is None:
            raise ShapeError("the cell and output gates cannot be absent")
        x = x if peephole is None else x + peephole * seen
        return x if normalize is None else normalize(number, x)

    write, keep = (None if summed[at] is None else gate(total(at, peepholes[at], memory)) for at in (0, 1))
    write, keep = (
        write if write is not None else _complement(keep),
        keep if keep is not None else _complement(write),
    )
    memory = keep * memory + write * candidate(total(2, None, memory))
    memory = memory if limit_memory is None else limit_memory(memory)
    read = gate(total(3, peepholes[2], memory))
    return read * squash(memory), memory


def _complement(gate: Value | None) -> Value:
    if gate is None:
        raise ShapeError("the input and forget gates cannot both be absent")
    return 1 - gate


def gru_cell(
    kernel: Value,
    bias: Value | None,
    resets_after: bool,
    activations: tuple[Activation, Activation] = (sigmoid, tanh),
) -> Cell:
    """Makes the cell of Cho et al. (2014). `kernel`, `bias` and the input hold the update, reset and new gates.

    `resets_after` applies the reset gate after the matmul, as PyTorch and Keras do by default.
    """
    gate, candidate = activations
    sizes = [kernel.shape[0] // 3 * 2, kernel.shape[0] // 3]
    kernels = [kernel] if resets_after else split(kernel, 0, sizes)
    biases: Sequence[Value | None] = [bias, bias] if resets_after or bias is None else split(bias, 0, sizes)

    def cell(x: Value, state: Sequence[Value]) -> list[Value]:
        (h,), (x_update, x_reset, x_new) = state, gates(x, 3)
        recurrent = gates(project(h, kernels[0], biases[0]), 3 if resets_after else 2)
        update, reset = gate(x_update + recurrent[0]), gate(x_reset + recurrent[1])
        new = candidate(
            x_new + (reset * recurrent[2] if resets_after else project(reset * h, kernels[1], biases[1]))
        )
        return [new + update * (h - new)]

    return cell


@dataclass(frozen=True)
class Recurrent(Composite):
    """(projected sequence, recurrent kernel, *state, ...) -> (*last state, every step's output).

    The sequence has been through the input's kernel already. A last, boolean input is `unroll`'s `is_real`.
    The rules look at one step, so their cost does not grow with the sequence.
    """

    backwards: bool = False

    def sample(self, inputs: tuple[TensorType, ...]) -> Graph:
        x, *others = inputs
        steps = (each.with_shape((each.shape[0], 1, 1)) if each.dtype == BOOL else each for each in others)
        return parts(self, (x.with_shape((x.shape[0], 1, x.shape[2])), *steps))

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        steps, step = _count_steps(inputs[0]), self.sample(inputs)
        *state, y = step.types(step.outputs)
        if state[0].shape[1:] != inputs[2].shape[1:]:
            raise ShapeError(f"the state {inputs[2]} does not fit the recurrent kernel {inputs[1]}")
        return *state, y.with_shape((y.shape[0], steps, *y.shape[2:]))

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        step = self.sample(inputs)
        return inputs[0].shape[1] * sum(map(step.work, step.operations))

    def part_count(self, inputs: tuple[TensorType, ...]) -> int:
        return inputs[0].shape[1] * len(self.sample(inputs).operations)


@dataclass(frozen=True)
class LSTM(Recurrent):
    """An LSTM with sigmoid gates and tanh, whose state is its output and its memory."""

    order: str = "ifco"  # Of the input, forget, cell and output gates in the kernels.
    cell_clip: float = 0.0  # If positive, it bounds the memory.

    def decompose(
        self, x: Value, kernel: Value, h: Value, c: Value, is_real: Value | None = None
    ) -> list[Value]:
        def cell(x: Value, state: Sequence[Value]) -> Sequence[Value]:
            summed = dict(zip(self.order, gates(x + project(state[0], kernel), 4), strict=True))
            return lstm_step([summed[gate] for gate in "ifco"], state[1], limit_memory=limit(self.cell_clip))

        y, state = unroll(cell, x, [h, c], self.backwards, is_real)
        return [*state, y]


@dataclass(frozen=True)
class GRU(Recurrent):
    """A GRU with sigmoid gates and tanh, as `gru_cell` has it. The recurrent bias follows the state."""

    resets_after: bool = True
    has_bias: bool = False

    def decompose(self, x: Value, kernel: Value, h: Value, *rest: Value) -> list[Value]:
        cell = gru_cell(kernel, rest[0] if self.has_bias else None, self.resets_after)
        y, state = unroll(cell, x, [h], self.backwards, *rest[self.has_bias :])
        return [*state, y]


def limit(bound: float) -> Activation:
    """Makes the function that clips to a bound, if that is positive."""
    return lambda x: x.clip(-bound, bound) if bound > 0 else x


def run_layer(op: Recurrent, x: Value, *others: Value | None) -> tuple[Value, Sequence[Value]]:
    """Emits a layer on those of its inputs that are present, and returns what `unroll` does."""
    *state, y = x.tracer.emit(op, x, *(each for each in others if each is not None))
    return y, state
