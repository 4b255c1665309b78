"""Recurrent layers, their unrolling over time, and their gradients. Sequences are [batch, time, features]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np

from onert_train.ir import BOOL, Array, Graph, Op, TensorType
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ops.base import Differentiable
from onert_train.ops.composite import Composite, emit_parts, parts
from onert_train.ops.composites.activations import select, sigmoid, tanh
from onert_train.ops.composites.shapes import concat, split, stack, take_range, unstack
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.matmul import MatMul, fully_connected
from onert_train.ops.movement import Pad
from onert_train.ops.value import Tracer, Value

Activation: TypeAlias = Callable[[Value], Value]
# From one step's projected input and the state to the next state, whose first part is the step's output.
Cell: TypeAlias = Callable[[Value, Sequence[Value]], Sequence[Value]]

MAX_STEPS = 4096
_OUTLINED_STEPS = 3  # The first reads the initial state, and the last gives the final one.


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
    repeats: bool = False,
) -> tuple[Value, Sequence[Value]]:
    """Returns every step's output, and the last state.

    Where the boolean [batch, time, 1] `is_real` is false, the state is kept. The output is zero there, unless it
    `repeats`.
    """
    _count_steps(projected.type)
    inputs = unstack(projected, 1)
    flags = None if is_real is None else unstack(is_real, 1)
    outputs = {}
    for time in range(len(inputs))[:: -1 if backwards else 1]:
        new = cell(inputs[time], state)
        state = new if flags is None else [select(flags[time], a, b) for a, b in zip(new, state, strict=True)]
        outputs[time] = state[0] if flags is None or repeats else select(flags[time], new[0], 0)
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
    The rules look at a step or a few, so their cost does not grow with the sequence.
    """

    backwards: bool = False
    repeats: bool = field(default=False, kw_only=True)
    gate_count: ClassVar[int] = 1
    state_count: ClassVar[int] = 1
    # Each step reads the whole kernel again, so only more rows can pay for that.
    least_rows = 8

    def for_training(self) -> SavingRecurrent:
        return SavingRecurrent(self)

    def sample(self, inputs: tuple[TensorType, ...], steps: int = 1) -> Graph:
        x, *others = inputs
        masks = (
            each.with_shape((each.shape[0], steps, 1)) if each.dtype == BOOL else each for each in others
        )
        return parts(self, (x.with_shape((x.shape[0], steps, x.shape[2])), *masks))

    def outline(self, x: Value, *others: Value) -> list[Value]:
        steps = x.shape[1]
        taken = range(min(steps, _OUTLINED_STEPS))
        masks = (take_range(each, 1, taken) if each.dtype == BOOL else each for each in others)
        *state, y = emit_parts(self, [take_range(x, 1, taken), *masks])
        return [*state, y.apply(Pad(((0, 0), (0, steps - len(taken)), (0, 0)))) if steps > len(taken) else y]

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

    def inner_operands(self, inputs: tuple[TensorType, ...]) -> int:
        if (steps := inputs[0].shape[1]) == 1:
            return super().inner_operands(inputs)
        two, three = (self.sample(inputs, count) for count in (2, 3))
        each = len(three.operands) - len(two.operands)
        return len(two.operands) - len(two.inputs) - len(two.outputs) + (steps - 2) * each


@dataclass(frozen=True)
class RNN(Recurrent):
    """Elman's layer, with tanh or with ReLU."""

    rectifies: bool = False

    def decompose(self, x: Value, kernel: Value, h: Value, is_real: Value | None = None) -> list[Value]:
        def cell(x: Value, state: Sequence[Value]) -> Sequence[Value]:
            summed = x + project(state[0], kernel)
            return [summed.clip(0.0) if self.rectifies else tanh(summed)]

        y, state = unroll(cell, x, [h], self.backwards, is_real, self.repeats)
        return [*state, y]


@dataclass(frozen=True)
class LSTM(Recurrent):
    """An LSTM with sigmoid gates and tanh, whose state is its output and its memory."""

    order: str = "ifco"  # Of the input, forget, cell and output gates in the kernels.
    cell_clip: float = 0.0  # If positive, it bounds the memory.
    gate_count, state_count = 4, 2

    def decompose(
        self, x: Value, kernel: Value, h: Value, c: Value, is_real: Value | None = None
    ) -> list[Value]:
        def cell(x: Value, state: Sequence[Value]) -> Sequence[Value]:
            summed = dict(zip(self.order, gates(x + project(state[0], kernel), 4), strict=True))
            return lstm_step([summed[gate] for gate in "ifco"], state[1], limit_memory=limit(self.cell_clip))

        y, state = unroll(cell, x, [h, c], self.backwards, is_real, self.repeats)
        return [*state, y]


@dataclass(frozen=True)
class GRU(Recurrent):
    """A GRU with sigmoid gates and tanh, as `gru_cell` has it. The recurrent bias follows the state."""

    resets_after: bool = True
    has_bias: bool = False
    gate_count = 3

    def decompose(self, x: Value, kernel: Value, h: Value, *rest: Value) -> list[Value]:
        cell = gru_cell(kernel, rest[0] if self.has_bias else None, self.resets_after)
        is_real = rest[-1] if len(rest) > self.has_bias else None
        y, state = unroll(cell, x, [h], self.backwards, is_real, self.repeats)
        return [*state, y]


@dataclass(frozen=True)
class SavingRecurrent(Differentiable):
    """`layer`, with more outputs before its own: what its gradient needs of each step.

    They are the gates, the output of the step before, and one more value, which an RNN lacks: an LSTM's memory
    before the step, and what a GRU's reset gate multiplies or, if it comes before the kernel, that product.
    """

    layer: Recurrent

    @property
    def name(self) -> str:
        return self.layer.name

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        *state, y = self.layer.infer(*inputs)
        saved = [y] if isinstance(self.layer, RNN) else [y, y]
        return y.with_shape((*y.shape[:2], inputs[1].shape[0])), *saved, *state, y

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return output.size * inputs[1].shape[1]

    def gradient(self, *values: Any) -> list[Value | None]:
        layer, count = self.layer, self.layer.state_count
        saves = 2 if isinstance(layer, RNN) else 3
        outputs = saves + count + 1
        *dstate, dy = values[saves:outputs]
        gates, previous, *kept = values[outputs : outputs + saves]
        _, kernel, *rest = values[2 * outputs :]
        size, masks = kernel.shape[1], [each for each in rest if each.dtype == BOOL]
        seeds = [kernel.lift(np.zeros((1, size))) if each is None else each for each in dstate]
        dy = kernel.lift(np.zeros((1, 1, size))) if dy is None else dy
        resets_before = isinstance(layer, GRU) and not layer.resets_after
        saved = [previous] if resets_before else [previous, *kept] if isinstance(layer, GRU) else kept
        dx, *dstate = gates.tracer.emit(RecurrentGradient(layer), gates, kernel, dy, *seeds, *saved, *masks)
        dsums = dstate.pop() if len(dstate) > count else dx
        if resets_before:
            opening, closing = split(dsums, 2, [2 * size, size])
            dkernel = concat([_outer_sum(opening, previous), _outer_sum(closing, *kept)], 0)
        else:
            dkernel = _outer_sum(dsums, previous)
        dbias = [dsums] if isinstance(layer, GRU) and layer.has_bias else []
        return [dx, dkernel, *dstate, *dbias, *[None] * len(masks)]


@dataclass(frozen=True)
class RecurrentGradient(Op):
    """(gates, kernel, dy, *the last state's derivatives, *saved values, [is_real]) to those of x and the state.

    A GRU that resets after the kernel also gives the derivative of the kernel's product, which is not that of x.
    """

    layer: Recurrent

    def infer(self, gates: TensorType, kernel: TensorType, *others: TensorType) -> tuple[TensorType, ...]:
        state = [gates.with_shape((gates.shape[0], kernel.shape[1]))] * self.layer.state_count
        return gates, *state, *[gates] * (isinstance(self.layer, GRU) and self.layer.resets_after)

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return output.size * inputs[1].shape[1]


def _outer_sum(a: Value, b: Value) -> Value:
    """Sums the outer products of two sequences, over all samples and steps, in one matmul."""
    return a.reshape((-1, a.shape[2])).apply(MatMul(transpose_a=True), b.reshape((-1, b.shape[2])))


def limit(bound: float) -> Activation:
    """Makes the function that clips to a bound, if that is positive."""
    return lambda x: x.clip(-bound, bound) if bound > 0 else x


def stored_state(tracer: Tracer, content: Array, batch_axis: int = 0) -> Value:
    """Makes an initial state, without a name: the first step would make that a weight.

    Equal rows become one, which serves a batch of any size.
    """
    first = content[(*[slice(None)] * batch_axis, slice(1))]
    return tracer.constant(np.array(first if (content == first).all() else content, order="C"))


def run_layer(op: Recurrent, x: Value, *others: Value | None) -> tuple[Value, Sequence[Value]]:
    """Emits a layer on those of its inputs that are present, and returns what `unroll` does."""
    *state, y = x.tracer.emit(op, x, *(each for each in others if each is not None))
    return y, state
