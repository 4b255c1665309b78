"""Accumulation, the finite check and the optimizers' updates."""

from __future__ import annotations

from math import log
from typing import Any

from onert_train.backends.reference.registry import ArrayLibrary, kernel, kernels
from onert_train.ir import Array
from onert_train.ir.errors import NonFiniteError
from onert_train.ops import step

kernels(
    {
        step.Accumulate: lambda xp, op, total, x, keep: xp.where(keep.reshape(()) != 0, total + x, x),
        # Only a backend that runs the micro-batches itself is ever given more than one replica.
        step.SumReplicas: lambda xp, op, total: total,
        step.Assign: lambda xp, op, variable, value: value,
        step.SgdUpdate: lambda xp, op, w, g, rate: w - rate.reshape(()) * g,
    }
)


@kernel(step.CheckFinite, numpy_only=True)
def check_finite(xp: ArrayLibrary, op: step.CheckFinite, x: Array) -> tuple[()]:
    if not xp.isfinite(x * x).all():
        raise NonFiniteError
    return ()


@kernel(step.MomentumUpdate)
def momentum(xp: ArrayLibrary, op: step.MomentumUpdate, w: Array, v: Array, g: Array, rate: Array) -> Any:
    v = op.momentum * v + g
    return w - rate.reshape(()) * (g + op.momentum * v if op.nesterov else v), v


@kernel(step.AdamUpdate)
def adam(
    xp: ArrayLibrary, op: step.AdamUpdate, w: Array, m: Array, v: Array, g: Array, rate: Array, t: Array
) -> Any:
    def correction(beta: float) -> Any:
        # 1 - beta^t, without the cancellation that float32 would suffer in the first steps.
        return -xp.expm1(t * log(beta)) if beta else 1

    rate, t = rate.reshape(()), t.reshape(())
    m = m + (1 - op.beta1) * (g - m)
    v = v + (1 - op.beta2) * (g * g - v)
    step_size = rate * xp.sqrt(correction(op.beta2)) / correction(op.beta1)
    return w - rate * op.decay * w - step_size * m / (xp.sqrt(v) + op.epsilon), m, v


@kernel(step.RmsPropUpdate)
def rmsprop(xp: ArrayLibrary, op: step.RmsPropUpdate, w: Array, v: Array, g: Array, rate: Array) -> Any:
    v = v + (1 - op.rho) * (g * g - v)
    return w - rate.reshape(()) * g / xp.sqrt(v + op.epsilon), v


@kernel(step.LionUpdate)
def lion(xp: ArrayLibrary, op: step.LionUpdate, w: Array, m: Array, g: Array, rate: Array) -> Any:
    direction = xp.sign(op.beta1 * m + (1 - op.beta1) * g)
    return w - rate.reshape(()) * (direction + op.decay * w), m + (1 - op.beta2) * (g - m)
