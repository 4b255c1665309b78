"""Builds a graph one operation at a time, inferring types as it goes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onert_train.ir.errors import ShapeError
from onert_train.ir.graph import NO_ORIGIN, Graph, Operand, Operation, Storage
from onert_train.ir.op import Op, Phase
from onert_train.ir.types import TensorType
from onert_train.ir.verify import verify


class GraphBuilder:
    """New operations are tagged with the current `origin` and `phase`."""

    def __init__(self, base: Graph | None = None) -> None:
        """Starts empty, or as a copy of `base` with the same indices."""
        self.operands: list[Operand] = list(base.operands) if base else []
        self.operations: list[Operation] = list(base.operations) if base else []
        self.inputs: list[int] = list(base.inputs) if base else []
        self.origin = NO_ORIGIN
        self.phase = Phase.FORWARD
        # Deep models repeat their layers, so shapes are inferred once for each kind.
        self._results: dict[tuple[Op, tuple[TensorType, ...]], list[Operand]] = {}

    def add_operand(self, operand: Operand, allow_dynamic: bool = False) -> int:
        if not (allow_dynamic and operand.type.is_dynamic):
            operand.type.check()
        self.operands.append(operand)
        if operand.storage is Storage.INPUT:
            self.inputs.append(len(self.operands) - 1)
        return len(self.operands) - 1

    def add_operation(self, op: Op, inputs: Sequence[int]) -> tuple[int, ...]:
        """Appends an operation and returns its outputs."""
        types, first = tuple([self.operands[operand].type for operand in inputs]), len(self.operands)
        if (results := self._results.get((op, types))) is not None:
            self.operands += results
        else:
            try:
                for y in op.output_types(*types):
                    self.add_operand(Operand(y), op.allows_dynamic)
            except ShapeError as error:
                place = "" if self.origin is NO_ORIGIN else f" in {self.origin}"
                raise ShapeError(f"{op.name}{place}: {error}") from None
            self._results[op, types] = self.operands[first:]
        outputs = tuple(range(first, len(self.operands)))
        self.operations.append(Operation(op, tuple(inputs), outputs, self.origin, self.phase))
        return outputs

    def rename(self, operand: int, name: str) -> None:
        self.operands[operand] = self.operands[operand]._replace(name=name)

    def finish(self, outputs: Iterable[int]) -> Graph:
        graph = Graph(tuple(self.operands), tuple(self.operations), tuple(self.inputs), tuple(outputs))
        verify(graph)
        return graph
