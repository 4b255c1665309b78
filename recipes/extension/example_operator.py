"""A custom operator: its shape rule, kernel and gradient, and how a file's `Mish` becomes it."""

from typing import Any

import onert_train as ot
from onert_train import extend


class Mish(extend.Differentiable):
    """x tanh(softplus(x)): Misra (2019)."""

    def infer(self, x: extend.TensorType) -> extend.TensorType:
        if not x.is_float:
            raise extend.ShapeError(f"needs floating-point numbers, but was given {x}")
        return x

    def gradient(self, dy: ot.Value, y: ot.Value, x: ot.Value) -> tuple[ot.Value]:
        # With e = exp(x), tanh(softplus(x)) = 1 - 2 / d. Beyond 20 the slope is 1, and d * d would overflow.
        e = x.clip(high=20).exp()
        d = (1 + e) * (1 + e) + 1
        return (dy * (1 - 2 / d + 4 * x * e * (1 + e) / (d * d)),)


def mish(xp: Any, op: Mish, x: Any) -> Any:
    return x * xp.tanh(xp.logaddexp(x, 0))


extend.add_kernel(Mish, mish)


def read_mish(options: bytes, x: ot.Value) -> ot.Value:
    return x.apply(Mish())
