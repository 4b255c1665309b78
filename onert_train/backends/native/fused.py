"""The operations that only this backend makes and runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import TypeAlias

from onert_train.ir import Op, TensorType
from onert_train.ops.step import SumLanes

Bounds: TypeAlias = tuple[float, float]
UNFUSED: Bounds = (-inf, inf)


@dataclass(frozen=True)
class Fused(Op):
    """(*the head's inputs, [bias], [addend], [y]): `head`, then BiasAdd, Add, Clip and ClipGradient."""

    head: Op
    inputs: tuple[TensorType, ...]  # The head's, before any packing.
    natural: TensorType  # The head's result.
    output: TensorType  # The same elements, after any views among the fused operations.
    packed: bool = False
    bias: bool = False
    addend: bool = False
    clip: Bounds = UNFUSED
    mask: Bounds | None = None

    @property
    def name(self) -> str:
        return self.head.name

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.output

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return self.head.multiply_adds(self.inputs, self.natural)

    def split(
        self, operands: Sequence[int]
    ) -> tuple[Sequence[int], int | None, int | None, int | None, int | None]:
        """The head's operands, then the bias, the addend, the mask and `keep`."""
        end = self.overwrites + len(self.inputs)
        rest = iter(operands[end:])
        present = (self.bias, self.addend, self.mask, self.overwrites)
        bias, addend, mask, keep = [next(rest) if there else None for there in present]
        return operands[self.overwrites : end], bias, addend, mask, keep


class Accumulated(Fused):
    """(total, *the head's inputs, keep): `head`, then Accumulate."""

    overwrites = 1


@dataclass(frozen=True)
class Pack(Op):
    """Lays out weights of [groups * columns, ...] as the panels that a product reads."""

    groups: int
    width: int

    def infer(self, w: TensorType) -> TensorType:
        panels = -(-w.shape[0] // (self.groups * self.width))
        return w.with_shape((self.groups, panels, w.size // w.shape[0], self.width))


class CheckedSumLanes(SumLanes):
    """SumLanes, then CheckFinite."""
