"""Recurrent layers, unrolled over time. Sequences are [batch, time, features]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onert_train.ir.errors import ShapeError, UnsupportedError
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
    """`kernel` is [outputs, inputs]. Done for the whole sequence at once, this is one large product."""
    y = fully_connected(x, kernel)
    return y if bias is None else y.apply(BiasAdd(), bias)


def unroll(
    cell: Cell,
    projected: Value,
    state: Sequence[Value],
    backwards: bool = False,
    is_real: Value | None = None,
) -> tuple[Value, Sequence[Value]]:
    """Every step's output, and the last state.

    Where the boolean [batch, time, 1] `is_real` is false, the state is kept and the output is zero.
    """
    if projected.rank != 3 or not projected.shape[1]:
        raise ShapeError(f"a sequence must be [batch, time, features] and not empty, but is {projected.type}")
    if projected.shape[1] > MAX_STEPS:
        raise UnsupportedError(f"it has {projected.shape[1]:,} time steps; the limit is {MAX_STEPS:,}")
    inputs = unstack(projected, 1)
    flags = None if is_real is None else unstack(is_real, 1)
    outputs = {}
    for time in range(len(inputs))[:: -1 if backwards else 1]:
        new = cell(inputs[time], state)
        outputs[time] = new[0] if flags is None else select(flags[time], new[0], 0)
        state = new if flags is None else [select(flags[time], a, b) for a, b in zip(new, state, strict=True)]
    return stack([outputs[time] for time in range(len(inputs))], 1), state


def gates(x: Value, count: int) -> list[Value]:
    """Equal parts of the last axis."""
    return split(x, x.rank - 1, [x.shape[-1] // count] * count)


def lstm_step(
    summed: Sequence[Value | None],
    memory: Value,
    peepholes: Sequence[Value | None] = (None, None, None),
    activations: tuple[Activation, Activation, Activation] = (sigmoid, tanh, tanh),
    limit_memory: Activation | None = None,
    normalize: Callable[[int, Value], Value] | None = None,
) -> tuple[Value, Value]:
    """The new output and memory: Hochreiter and Schmidhuber (1997).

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
    """Cho et al. (2014). The recurrent `kernel`, its `bias` and the input hold the update, reset and new gates.

    `resets_after` applies the reset gate after the product, as PyTorch and Keras do by default.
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
