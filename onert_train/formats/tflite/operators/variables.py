"""Traces the variables that keep their values from one run to the next.

The graph stays pure: it reads a variable's first value as a constant, and `Graph.state` names what replaces that.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from onert_train.formats.importing.tracing import FileTracer, static
from onert_train.ir import Graph, Operand, Storage, TensorType
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.ops.value import Value


class VariableTracer(FileTracer):
    def __init__(self, evaluate: HostEvaluator) -> None:
        super().__init__(evaluate)
        self._handles: dict[int, Hashable] = {}
        self._initial: dict[Hashable, Value] = {}
        # What a run starts with. Inputs while tracing, so that no importer takes them for constants.
        self._before: dict[Hashable, Value] = {}
        self._assigned: dict[Hashable, Value] = {}
        self._is_initializing = False
        self._unsupported_reason = ""

    def handle(self, variable: Hashable) -> Value:
        value = self.constant(np.zeros((), np.uint8))
        self._handles[value.index] = variable
        return value

    def variable(self, handle: Value) -> Hashable:
        """Returns the handle's variable, or None if that is known only while the model runs."""
        return self._handles.get(handle.index)

    @contextmanager
    def initializing(self) -> Iterator[None]:
        was, self._is_initializing = self._is_initializing, True
        try:
            yield
        except UnsupportedError as error:
            self._mark_unsupported(str(error))
        finally:
            self._is_initializing = was

    def read_or_zeros(self, variable: Hashable, type: TensorType) -> Value:
        if variable not in self._initial:
            type.check()
            self._initial[variable] = self.constant(np.zeros(type.shape, type.dtype))
        return self.read(variable)

    def read(self, variable: Hashable) -> Value:
        if variable in self._assigned:
            return self._assigned[variable]
        if variable not in self._initial:
            raise UnsupportedError("nothing has given its variable a value; another signature may do that")
        if self._is_initializing:
            return self._initial[variable]
        if variable not in self._before:
            self._before[variable] = self.input(self._initial[variable].type)
        return self._before[variable]

    def assign(self, variable: Hashable, value: Value) -> None:
        if len(self._scopes) > 1 + self._is_initializing:
            self._mark_unsupported("it changes a variable inside a branch or loop")
        elif variable is None:
            self._mark_unsupported("which variable it changes is known only while the model runs")
        elif not self._is_initializing:
            self._assigned[variable] = value
        elif variable not in self._before:
            self._initial[variable] = value

    def _mark_unsupported(self, reason: str) -> None:
        """Gives the model's outputs a placeholder, since an assignment has no result that could take one."""
        self._unsupported_reason = self._unsupported_reason or f"{self.origin}: {reason}"

    def finish(self, outputs: Iterable[int]) -> Graph:
        # A variable that this graph never changes is simply its first value, which may be a weight.
        fixed = {
            x.index: self._initial[at].index for at, x in self._before.items() if at not in self._assigned
        }
        state = {at: (x, self._assigned[at]) for at, x in self._before.items() if at in self._assigned}
        for variable, (before, after) in state.items():
            if after.type != before.type and not self.is_guessed(after):
                self._mark_unsupported(f"a variable changes from {before.type} to {after.type}")
            try:
                first = static(self._initial[variable], "variable's first value")
            except UnsupportedError as error:
                self._mark_unsupported(str(error))
                first = np.zeros(before.shape, before.dtype)
            self.operands[before.index] = Operand(before.type, Storage.CONSTANT, "", first)
        results = list(map(self.value, outputs))
        if self._unsupported_reason:
            results = list(
                self.placeholder(self._unsupported_reason, results, tuple([x.type for x in results]))
            )
        hidden = {x.index for x in self._before.values()}
        self.inputs = [operand for operand in self.inputs if operand not in hidden]
        for operand in fixed:
            self.operands[operand] = Operand(self.operands[operand].type)
        if fixed:
            self.operations = [
                each._replace(inputs=tuple([fixed.get(x, x) for x in each.inputs]))
                for each in self.operations
            ]
        ends = (*results, *(after for _, after in state.values()))
        graph = super().finish(fixed.get(x.index, x.index) for x in ends)
        pairs = zip(
            (before.index for before, _ in state.values()), graph.outputs[len(results) :], strict=True
        )
        self._initial, self._before, self._assigned = {}, {}, {}  # Values refer to their tracer.
        return replace(graph, outputs=graph.outputs[: len(results)], state=tuple(pairs))


def variables_of(tracer: FileTracer) -> VariableTracer:
    if not isinstance(tracer, VariableTracer):
        raise UnsupportedError("variables cannot be used with shapes that depend on data")
    return tracer
