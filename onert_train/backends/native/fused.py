"""The operations that only this backend makes and runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import TypeAlias

from onert_train.ir import Op, Stage, TensorType
from onert_train.ir.types import ceil_div
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Transpose
from onert_train.ops.normalization import Normalize, NormalizeGradient
from onert_train.ops.step import SumReplicas

Bounds: TypeAlias = tuple[float, float]
Order: TypeAlias = tuple[int, ...] | None
UNFUSED: Bounds = (-inf, inf)
SUMMED_ROWS = 16  # As in rows.h.
FACTOR: Bounds = (inf, -inf)  # Of a mask that multiplies the result.


@dataclass(frozen=True)
class Fused(Op):
    """(*the head's inputs, [bias], [addend], [mask]): `head`, then BiasAdd, Add, Clip, and ClipGradient or Mul."""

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

    def streamed(self, inputs: Sequence[int]) -> Sequence[int]:
        return self.head.streamed(self.split(inputs)[0])

    def split(
        self, operands: Sequence[int]
    ) -> tuple[Sequence[int], int | None, int | None, int | None, int | None]:
        """Returns the head's operands, then the bias, the addend, the mask and `keep`."""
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
    """Lays out weights of [groups * columns, ...] as the panels that a GEMM reads."""

    groups: int
    width: int

    def infer(self, w: TensorType) -> TensorType:
        panels = ceil_div(w.shape[0], self.groups * self.width)
        return w.with_shape((self.groups, panels, w.size // w.shape[0], self.width))


class LatePack(Pack):
    """Packs for each micro-batch, into memory that the next layer reuses."""

    earliest_stage = Stage.BODY


class CheckedSumReplicas(SumReplicas):
    """SumReplicas, then CheckFinite."""


class OnRows(Op):
    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x


@dataclass(frozen=True)
class Affine(OnRows):
    """(x, scale, [offset]): `first`, then a scale and an offset for each channel."""

    first: Normalize

    @property
    def name(self) -> str:
        return self.first.name


@dataclass(frozen=True)
class ScaledNormalizeGradient(Op):
    """(dy, x, scale, [addend]): `gradient` of dy times a scale for each channel, plus the addend.

    Further outputs hold sums over each SUMMED_ROWS rows: of dy times the normalised x, and then of dy.
    """

    gradient: NormalizeGradient
    sums: int = 0

    def infer(self, dy: TensorType, *others: TensorType) -> tuple[TensorType, ...]:
        width = dy.shape[-1]
        return (dy, *[dy.with_shape((ceil_div(dy.size // width, SUMMED_ROWS), width))] * self.sums)

    @property
    def name(self) -> str:
        return self.gradient.name


class SoftmaxGradient(OnRows):
    """(dy, y): y (dy - sum(dy y)) along the last axis."""


@dataclass(frozen=True)
class StridedMatMul(Op):
    """A matmul whose factors and result are each transposed by their order, if they have one."""

    matmul: MatMul
    a_order: Order
    b_order: Order
    out_order: Order

    @property
    def name(self) -> str:
        return self.matmul.name

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return _transposed(
            self.matmul.infer(_transposed(a, self.a_order), _transposed(b, self.b_order)), self.out_order
        )

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return self.matmul.multiply_adds((_transposed(inputs[0], self.a_order),), output)


def _transposed(x: TensorType, order: Order) -> TensorType:
    return Transpose(order).infer(x) if order else x
