"""Recognises the WHILE loops that Keras's LSTM, GRU and SimpleRNN become, and emits the layers instead.

The body is traced once, with a parameter for each value that it changes. A loop is replaced only if the
structure of its condition and of each such value proves it to be the layer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onert_train.formats.importing.control_flow import Rolled, Step, roll
from onert_train.formats.importing.tracing import tracer_of
from onert_train.ir import FLOAT32, INT32, Graph, Op, Operation
from onert_train.ops.comparison import And, Less, Select
from onert_train.ops.composites.recurrent import (
    GRU,
    LSTM,
    MAX_STEPS,
    RNN,
    Recurrent,
    project,
    run_layer,
    stored_state,
)
from onert_train.ops.composites.shapes import concat
from onert_train.ops.control import Deferred
from onert_train.ops.elementwise import Add, BiasAdd, Clip, Mul, Sigmoid, Sub
from onert_train.ops.indexing import Gather
from onert_train.ops.maths import Tanh
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Concat, Reshape, Slice
from onert_train.ops.value import Value

# A name for an operand; a list that a constant must hold; or an operation and its inputs. The operation is
# itself, its class, or the kind of a deferred operator. A name that stands twice is one operand.
Form: TypeAlias = str | list[int] | tuple[Any, ...]
Names: TypeAlias = dict[str, int]

_DENSE = MatMul(transpose_b=True)


class _Differs(Exception):
    """The loop is not one of these layers."""


class _Dense(NamedTuple):
    """A sum of products with kernels, and of biases."""

    kernels: dict[int, int]  # By what they multiply.
    biases: list[tuple[Op, int]]


class _Cell(NamedTuple):
    layer: Recurrent
    state: list[int]  # The parameters.
    projection: _Dense  # Of the step's input.
    kernels: list[int]
    bias: list[int]  # The recurrent one, if any.


def as_recurrent_layer(condition: Step, body: Step, initial: Sequence[Value]) -> Sequence[Value] | None:
    """Emits the layer that a loop stands for, and returns the last carried values. None for any other loop."""
    ranks = [x.rank for x in initial if x.dtype == FLOAT32 and not x.type.is_dynamic]
    if 2 in ranks and ranks.count(3) >= 2:  # A state, the sequence and the list of outputs.
        with suppress(_Differs):
            return _Loop(roll(condition, body, initial), initial).replaced()
    return None


class _Loop:
    def __init__(self, rolled: Rolled, initial: Sequence[Value]) -> None:
        self._tracer, self._initial, self._rolled = tracer_of(initial[0]), initial, rolled
        operations = (*rolled.condition.operations, *rolled.body.operations)
        self._makers = {y: each for each in operations for y in each.outputs}
        self._position = {x.index: at for at, x in rolled.parameters.items()}
        self._next = dict(zip(self._position, (y.index for y in rolled.body.results), strict=True))
        self._varying = Graph((), operations, (), ()).downstream(self._position)
        # Where its mask is false, a parameter stays as it is, and does not take its new value.
        kept = {x: self._find((Select, "mask", "new", "x"), y, x=x) or {} for x, y in self._next.items()}
        self._new = {x: kept[x].get("new", y) for x, y in self._next.items()}
        self._masks = {x: each.get("mask") for x, each in kept.items()}
        self._counters = {
            x
            for x, at in self._position.items()
            if not initial[at].rank and self._holds(initial[at].index, [0])
            if initial[at].dtype == INT32 and self._find((Add, "t", [1]), self._next[x], t=x)
        }

    def replaced(self) -> Sequence[Value]:
        tracer, cell = self._tracer, self._cell()
        ((step, kernel),), h, mask = (
            cell.projection.kernels.items(),
            cell.state[0],
            self._masks[cell.state[0]],
        )
        steps, type = self._trips(), tracer.value(h).type
        fixed = (kernel, *cell.kernels, *cell.bias, *(x for _, x in cell.projection.biases))
        _check(0 < steps <= MAX_STEPS and type.size > 0 and self._varying.isdisjoint(fixed))
        _check(all(tracer.value(x).type == type and self._masks[x] == mask for x in cell.state))
        _check(mask is None or tracer.value(mask).shape == (type.shape[0], 1))
        sequence, *masks = (self._sequence(x, steps, type.shape[0]) for x in (step, mask) if x is not None)
        # With a mask, Keras carries the last output apart from the state.
        outputs = {x for x in self._position if x == h or self._is_twin(x, h)}
        others = self._position.keys() - self._counters - outputs - set(cell.state)
        collects = {x: self._collects(x, {self._next[y] for y in outputs}, steps) for x in others}

        # What the body makes of the weights alone, as by dequantizing them, is now made once.
        tracer.operations += Graph((), self._rolled.body.operations, (), fixed).pruned().operations
        x = project(self._batch_first(sequence), tracer.value(kernel))
        for op, bias in cell.projection.biases:
            x = x.apply(op, tracer.value(bias))
        joined, state = concat(list(map(tracer.value, cell.kernels)), 0), map(self._first_state, cell.state)
        rest = *map(tracer.value, cell.bias), *map(self._batch_first, masks)
        y, last = run_layer(replace(cell.layer, repeats=True), x, joined, *state, *rest)
        final = dict.fromkeys(outputs, last[0]) | dict(zip(cell.state, last, strict=True))
        final |= dict.fromkeys(self._counters, tracer.constant(np.array(steps, INT32)))
        for each, is_all in collects.items():
            final[each] = _swapped(y) if is_all else last[0].reshape((1, *type.shape))
        changed = {self._position[each]: value for each, value in final.items()}
        return [changed.get(at, value) for at, value in enumerate(self._initial)]

    def _cell(self) -> _Cell:
        for h in self._position:
            with suppress(_Differs):
                for cell in self._cells(h):
                    _check(len(cell.projection.kernels) == 1)
                    return cell
        raise _Differs

    def _sequence(self, step: int, steps: int, rows: int) -> Value:
        """Returns the [time, batch, features] of which each trip takes the next step."""
        found = self._require((Gather(0), "sequence", "t"), step)
        x = self._tracer.value(found["sequence"])
        _check(found["t"] in self._counters and x.index not in self._varying)
        _check(x.rank == 3 and x.shape[:2] == (steps, rows))
        return x

    def _is_twin(self, x: int, h: int) -> bool:
        """Tells whether two parameters start alike, and change alike."""
        first, second = (self._initial[self._position[each]].index for each in (x, h))
        return first == second and self._new[x] == self._new[h] and self._masks[x] == self._masks[h]

    def _cells(self, h: int) -> Iterator[_Cell]:
        """Yields the cell whose output this parameter is, if there is one."""
        type, new = self._tracer.value(h).type, self._new[h]
        if type.rank != 2 or type.is_dynamic or type.dtype != FLOAT32:
            return
        rows, size = type.shape

        def gate(sums: str, at: int) -> Form:
            return Slice((range(rows), range(at * size, (at + 1) * size))), sums

        def joint(layer: Recurrent, sums: int, *memory: int) -> _Cell:
            dense = self._dense(sums, layer.gate_count * size)
            _check(h in dense.kernels)
            kernel = dense.kernels.pop(h)
            return _Cell(layer, [h, *memory], dense, [kernel], [])

        write, keep, read = ((Sigmoid, gate("sums", at)) for at in (0, 1, 3))
        if found := self._find((Mul, read, (Tanh, "memory")), new):
            memory = (Add, (Mul, keep, "c"), (Mul, write, (Tanh, gate("sums", 2))))
            c = self._require(memory, found["memory"], **found)["c"]
            if self._new.get(c) == found["memory"]:
                yield joint(LSTM(), found["sums"], c)
        for activation in (Tanh(), Clip(0.0, np.inf)):
            if found := self._find((activation, "sums"), new):
                yield joint(RNN(rectifies=isinstance(activation, Clip)), found["sums"])
        update, reset = ((Sigmoid, (Add, gate("x", at), gate("sums", at))) for at in (0, 1))
        for recurrent in ((Mul, reset, gate("sums", 2)), (_DENSE, (Mul, reset, "h"), "second")):
            mixed = (
                Add,
                (Mul, update, "h"),
                (Mul, (Sub, [1], update), (Tanh, (Add, gate("x", 2), recurrent))),
            )
            if found := self._find(mixed, new, h=h):
                second = [found["second"]] if "second" in found else []
                kernels, biases = self._dense(found["sums"], (3 - len(second)) * size)
                is_whole = all(self._tracer.value(x).shape == (size, size) for x in second)
                if is_whole and list(kernels) == [h] and len(biases) + len(second) <= 1:
                    layer = GRU(resets_after=not second, has_bias=bool(biases))
                    projection = self._dense(found["x"], 3 * size)
                    yield _Cell(layer, [h], projection, [kernels[h], *second], [x for _, x in biases])

    def _dense(self, x: int, width: int) -> _Dense:
        """Takes a sum apart. Each bias comes with the operation that added it."""
        dense, pending = _Dense({}, []), list[tuple[Op, int]]([(BiasAdd(), x)])
        while pending and len(dense.biases) <= 2:
            added_by, x = pending.pop()
            maker, shape = self._makers.get(x), self._tracer.value(x).shape
            if x not in self._varying and shape == (width,):
                dense.biases.append((added_by, x))
            elif maker and isinstance(maker.op, Add):
                pending += [(maker.op, each) for each in maker.inputs]
            elif (
                maker
                and maker.op == _DENSE
                and shape[1:] == (width,)
                and maker.inputs[0] not in dense.kernels
            ):
                dense.kernels[maker.inputs[0]] = maker.inputs[1]
            else:
                raise _Differs
        _check(not pending)
        return dense

    def _trips(self) -> int:
        """Counts the trips, given that the condition is one bound on a counter, or two."""
        condition = self._rolled.condition.results[0].index
        both = self._find((And, "a", "b"), condition)
        bounds = [self._require((Less, "t", "end"), x) for x in (both.values() if both else [condition])]
        _check(all(each["t"] in self._counters for each in bounds))
        ends = [self._tracer.known(self._tracer.value(each["end"])) for each in bounds]
        return min(0 if end is None or end.size != 1 else int(end.item()) for end in ends)

    def _collects(self, x: int, outputs: set[int], steps: int) -> bool:
        """Tells whether a parameter collects every step's output, and not only the last. It must do one of these."""
        shape = self._tracer.value(min(outputs)).shape
        step = (Reshape((1, *shape)), "y")
        if found := self._find(step, self._next[x]):
            _check(found["y"] in outputs)
            return False
        before = ("SLICE", "list", [0, 0, 0], (Concat(0), (Reshape, "t"), [-1, -1]))
        after = ("SLICE", "list", (Concat(0), (Reshape, (Add, "t", [1])), [0, 0]), [-1, -1, -1])
        found = self._require(("CONCATENATION", before, step, after), self._next[x], list=x)
        _check(found["y"] in outputs and found["t"] in self._counters)
        _check(self._initial[self._position[x]].shape == (steps, *shape))
        join = self._makers[self._next[x]].op
        assert isinstance(join, Deferred)
        # Its options show only once it is traced.
        traced = join.specialize([np.zeros((1, 1, 1), FLOAT32)] * 3).graph
        _check([each.op for each in traced.operations] == [Concat(0)])
        return True

    def _first_state(self, parameter: int) -> Value:
        value = self._initial[self._position[parameter]]
        content = self._tracer.known(value)
        return value if content is None else stored_state(self._tracer, content)

    def _batch_first(self, sequence: Value) -> Value:
        """Swaps before any reversal of time, which would hide where the samples of a larger batch lie."""
        maker = next((x for x in reversed(self._tracer.operations) if sequence.index in x.outputs), None)
        if maker and isinstance(maker.op, Slice):
            return _swapped(self._tracer.value(maker.inputs[0])).apply(maker.op.permuted((1, 0, 2)))
        return _swapped(sequence)

    def _holds(self, x: int, numbers: list[int]) -> bool:
        value = self._tracer.value(x)
        is_small = x not in self._varying and value.type.size == len(numbers) and value.rank <= 1
        content = self._tracer.known(value) if is_small else None
        return content is not None and content.ravel().tolist() == numbers

    def _require(self, form: Form, x: int, /, **names: int) -> Names:
        if (found := self._find(form, x, **names)) is None:
            raise _Differs
        return found

    def _find(self, form: Form, x: int, /, **names: int) -> Names | None:
        return next(self._matches(form, x, names), None)

    def _matches(self, form: Form, x: int, names: Names) -> Iterator[Names]:
        if isinstance(form, str):
            yield from [names | {form: x}] if names.get(form, x) == x else []
        elif isinstance(form, list):
            yield from [names] if self._holds(x, form) else []
        elif (maker := self._makers.get(x)) and _is(maker, form[0]) and len(maker.inputs) == len(form) - 1:
            for inputs in (maker.inputs, maker.inputs[::-1])[: 1 + isinstance(maker.op, Add | Mul)]:
                found = [names]
                for inner, operand in zip(form[1:], inputs, strict=True):
                    found = [more for each in found for more in self._matches(inner, operand, each)]
                yield from found


def _check(holds: bool) -> None:
    if not holds:
        raise _Differs


def _is(operation: Operation, wanted: Op | type[Op] | str) -> bool:
    op = operation.op
    if isinstance(wanted, str):
        return isinstance(op, Deferred) and op.kind == wanted
    return isinstance(op, wanted) if isinstance(wanted, type) else op == wanted


def _swapped(x: Value) -> Value:
    """Swaps the first two axes. Converters write a reshape where one of them is one, and so must this."""
    return x.reshape((x.shape[1], x.shape[0], x.shape[2])) if 1 in x.shape[:2] else x.transpose((1, 0, 2))
