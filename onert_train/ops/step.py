"""Operations that sum over the micro-batches of a batch and update variables in place."""

from __future__ import annotations

from dataclasses import dataclass

from onert_train.ir import Op, Stage, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_float, require_type


def _require_scalars(*scalars: TensorType) -> None:
    for scalar in scalars:
        if scalar.size != 1 or not scalar.is_float:
            raise ShapeError(f"expected a single floating-point number, but was given {scalar}")


def _require_alike(first: TensorType, *rest: TensorType) -> None:
    require_float(first)
    for x in rest:
        require_type(x, first, "operand")


class Accumulate(Op):
    """(total, x, keep): total + x, or just x where the scalar `keep` is zero, whatever total holds.

    `keep` is zero in each replica's first micro-batch, which saves a pass that would clear the totals.
    """

    overwrites = 1

    def infer(self, total: TensorType, x: TensorType, keep: TensorType) -> TensorType:
        _require_alike(total, x)
        _require_scalars(keep)
        return total


class SumReplicas(Op):
    """Adds the other replicas' accumulators to the first one's, in order. With one replica, nothing changes."""

    overwrites = 1
    earliest_stage = Stage.EPILOGUE

    def infer(self, total: TensorType) -> TensorType:
        require_float(total)
        return total


class CheckFinite(Op):
    """Raises `NonFiniteError`, before the update stage starts, if an element's square is infinite or NaN.

    The square, because an optimizer that kept it would turn the next, sound gradient into NaN.
    """

    earliest_stage = Stage.EPILOGUE

    def infer(self, x: TensorType) -> tuple[()]:
        require_float(x)
        return ()


class Assign(Op):
    """(variable, value)."""

    overwrites = 1

    def infer(self, variable: TensorType, value: TensorType) -> TensorType:
        require_type(value, variable, "new value")
        return variable


class SgdUpdate(Op):
    """(w, g, rate): w -= rate g."""

    overwrites = 1

    def infer(self, w: TensorType, g: TensorType, rate: TensorType) -> TensorType:
        _require_alike(w, g)
        _require_scalars(rate)
        return w


@dataclass(frozen=True)
class MomentumUpdate(Op):
    """(w, v, g, rate): v = momentum v + g, then w -= rate v, or rate (g + momentum v) with `nesterov`."""

    momentum: float
    nesterov: bool
    overwrites = 2

    def infer(self, w: TensorType, v: TensorType, g: TensorType, rate: TensorType) -> tuple[TensorType, ...]:
        _require_alike(w, v, g)
        _require_scalars(rate)
        return w, v


@dataclass(frozen=True)
class AdamUpdate(Op):
    """(w, m, v, g, rate, t), where t is 1 on the first update.

    m += (1 - beta1) (g - m) and v += (1 - beta2) (g g - v); then
    w -= rate decay w + rate sqrt(1 - beta2^t) / (1 - beta1^t) m / (sqrt(v) + epsilon).
    Epsilon stands where Keras has it: Kingma and Ba (2015), the end of section 2.
    """

    beta1: float
    beta2: float
    epsilon: float
    decay: float = 0.0
    overwrites = 3

    def infer(
        self, w: TensorType, m: TensorType, v: TensorType, g: TensorType, rate: TensorType, t: TensorType
    ) -> tuple[TensorType, ...]:
        _require_alike(w, m, v, g)
        _require_scalars(rate, t)
        return w, m, v


@dataclass(frozen=True)
class RmsPropUpdate(Op):
    """(w, v, g, rate): v += (1 - rho) (g g - v), then w -= rate g / sqrt(v + epsilon)."""

    rho: float
    epsilon: float
    overwrites = 2

    def infer(self, w: TensorType, v: TensorType, g: TensorType, rate: TensorType) -> tuple[TensorType, ...]:
        _require_alike(w, v, g)
        _require_scalars(rate)
        return w, v


@dataclass(frozen=True)
class LionUpdate(Op):
    """(w, m, g, rate): w -= rate (decay w + sign(beta1 m + (1 - beta1) g)), then m += (1 - beta2) (g - m)."""

    beta1: float
    beta2: float
    decay: float = 0.0
    overwrites = 2

    def infer(self, w: TensorType, m: TensorType, g: TensorType, rate: TensorType) -> tuple[TensorType, ...]:
        _require_alike(w, m, g)
        _require_scalars(rate)
        return w, m
