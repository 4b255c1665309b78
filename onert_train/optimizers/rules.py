"""The optimizers that ship with the package. Each update is one operation, and so one pass over memory."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Unpack

import numpy as np

from onert_train.ir import Array, DType, Shape
from onert_train.ir.errors import OptionError
from onert_train.ir.types import ceil_div
from onert_train.ops.low_precision import BLOCK, INT8, UINT8, Adam8BitUpdate
from onert_train.ops.step import AdamUpdate, LionUpdate, MomentumUpdate, RmsPropUpdate, SgdUpdate
from onert_train.ops.value import Value
from onert_train.optimizers.base import Common, Optimizer, Step, Values
from onert_train.optimizers.schedules import Schedule
from onert_train.optimizers.settings import number

# Smaller tensors, which are mostly biases and scales, keep float32 moments: there is little to save.
_LEAST_NARROWED = 1024


class SGD(Optimizer):
    """Gradient descent, with momentum as in PyTorch and optax."""

    def __init__(
        self,
        learning_rate: float | Schedule = 0.01,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(learning_rate, **common)
        self.momentum = number("momentum", momentum, below=1)
        self.nesterov = nesterov
        if nesterov and not momentum:
            raise OptionError("nesterov=True needs a momentum above 0, such as 0.9")

    def init(self, weight: Array) -> Mapping[str, Array]:
        return {"velocity": _zeros(weight)} if self.momentum else {}

    def update(self, weight: Value, gradient: Value, state: Values, step: Step) -> tuple[Value, Values]:
        if not state:
            return weight.apply(SgdUpdate(), gradient, step.learning_rate), {}
        op = MomentumUpdate(self.momentum, self.nesterov)
        weight, velocity = weight.tracer.emit(op, weight, state["velocity"], gradient, step.learning_rate)
        return weight, {"velocity": velocity}


class Adam(Optimizer):
    """Kingma and Ba (2015), with epsilon where Keras and onert have it.

    With `state_bits=8`, the moments of all but small weights take a byte each.
    """

    weight_decay = 0.0
    state_bits = 32

    def __init__(
        self,
        learning_rate: float | Schedule = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        state_bits: int = 32,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(learning_rate, **common)
        if not isinstance(state_bits, Integral) or state_bits not in (8, 32):
            raise OptionError(f"state_bits must be 8 or 32, but is {state_bits!r}")
        self.state_bits = int(state_bits)
        self.beta1: float = number("beta1", beta1, below=1)
        self.beta2: float = number("beta2", beta2, below=1)
        self.epsilon: float = _epsilon(epsilon)

    def init(self, weight: Array) -> Mapping[str, Array]:
        if self.state_bits == 32 or weight.size < _LEAST_NARROWED:
            return {"m": _zeros(weight), "v": _zeros(weight)}
        scales = _zeros(weight, shape=(ceil_div(weight.size, BLOCK), 2))
        return {"m": _zeros(weight, INT8), "v": _zeros(weight, UINT8), "scales": scales}

    def update(self, weight: Value, gradient: Value, state: Values, step: Step) -> tuple[Value, Values]:
        op = AdamUpdate(self.beta1, self.beta2, self.epsilon, self.weight_decay)
        if "scales" in state:
            moments = state["m"], state["v"], state["scales"]
            weight, m, v, scales = weight.tracer.emit(
                Adam8BitUpdate(op), weight, *moments, gradient, step.learning_rate, step.number
            )
            return weight, {"m": m, "v": v, "scales": scales}
        weight, m, v = weight.tracer.emit(
            op, weight, state["m"], state["v"], gradient, step.learning_rate, step.number
        )
        return weight, {"m": m, "v": v}

    def state_identity(self, weights: Mapping[str, Array]) -> str:
        return super().state_identity(weights) + ("(state_bits=8)" if self.state_bits == 8 else "")


class AdamW(Adam):
    """Adam with decoupled weight decay: Loshchilov and Hutter (2019)."""

    def __init__(
        self,
        learning_rate: float | Schedule = 1e-3,
        *,
        weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        state_bits: int = 32,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon, state_bits=state_bits, **common
        )
        self.weight_decay = number("weight_decay", weight_decay)


class RMSprop(Optimizer):
    """Tieleman and Hinton (2012), with epsilon under the root, as in Keras and optax."""

    def __init__(
        self,
        learning_rate: float | Schedule = 1e-3,
        *,
        rho: float = 0.9,
        epsilon: float = 1e-7,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(learning_rate, **common)
        self.rho = number("rho", rho, below=1)
        self.epsilon = _epsilon(epsilon)

    def init(self, weight: Array) -> Mapping[str, Array]:
        return {"v": _zeros(weight)}

    def update(self, weight: Value, gradient: Value, state: Values, step: Step) -> tuple[Value, Values]:
        op = RmsPropUpdate(self.rho, self.epsilon)
        weight, v = weight.tracer.emit(op, weight, state["v"], gradient, step.learning_rate)
        return weight, {"v": v}


class Lion(Optimizer):
    """Chen et al. (2023). Every element moves by the whole learning rate, so it wants a smaller one than Adam."""

    def __init__(
        self,
        learning_rate: float | Schedule = 1e-4,
        *,
        beta1: float = 0.9,
        beta2: float = 0.99,
        weight_decay: float = 0.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(learning_rate, **common)
        self.beta1 = number("beta1", beta1, below=1)
        self.beta2 = number("beta2", beta2, below=1)
        self.weight_decay = number("weight_decay", weight_decay)

    def init(self, weight: Array) -> Mapping[str, Array]:
        return {"m": _zeros(weight)}

    def update(self, weight: Value, gradient: Value, state: Values, step: Step) -> tuple[Value, Values]:
        op = LionUpdate(self.beta1, self.beta2, self.weight_decay)
        weight, m = weight.tracer.emit(op, weight, state["m"], gradient, step.learning_rate)
        return weight, {"m": m}


def _epsilon(given: float) -> float:
    epsilon = number("epsilon", given)
    if epsilon < np.finfo(np.float32).tiny:
        raise OptionError(f"epsilon {given!r} would make a zero gradient 0/0; the default is 1e-7")
    return epsilon


def _zeros(weight: Array, dtype: DType | None = None, shape: Shape | None = None) -> Array:
    """Takes no memory: the trainer makes its own copy."""
    return np.broadcast_to(np.zeros((), weight.dtype if dtype is None else dtype), shape or weight.shape)
