"""The optimizers that ship with the package. Each update is one operation, and so one pass over memory."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.ops.step import AdamUpdate, MomentumUpdate, SgdUpdate
from onert_train.ops.value import Value
from onert_train.optimizers.base import Optimizer, Step, number


class SGD(Optimizer):
    """Gradient descent, with momentum as in PyTorch and optax."""

    def __init__(self, learning_rate: float = 0.01, *, momentum: float = 0.0, nesterov: bool = False) -> None:
        super().__init__(learning_rate)
        self.momentum = number("momentum", momentum, below=1)
        self.nesterov = nesterov
        if nesterov and not momentum:
            raise OptionError("nesterov=True needs a momentum above 0, such as 0.9")

    def init(self, weight: Array) -> Mapping[str, Array]:
        return {"velocity": np.zeros_like(weight)} if self.momentum else {}

    def update(
        self, weight: Value, gradient: Value, state: Mapping[str, Value], step: Step
    ) -> tuple[Value, Mapping[str, Value]]:
        if not state:
            return weight.apply(SgdUpdate(), gradient, step.learning_rate), {}
        op = MomentumUpdate(self.momentum, self.nesterov)
        weight, velocity = weight.tracer.emit(op, weight, state["velocity"], gradient, step.learning_rate)
        return weight, {"velocity": velocity}


class Adam(Optimizer):
    """Kingma and Ba (2015), with epsilon where Keras and onert have it."""

    weight_decay = 0.0

    def __init__(
        self, learning_rate: float = 1e-3, *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-7
    ) -> None:
        super().__init__(learning_rate)
        self.beta1 = number("beta1", beta1, below=1)
        self.beta2 = number("beta2", beta2, below=1)
        self.epsilon = number("epsilon", epsilon)
        if self.epsilon < np.finfo(np.float32).tiny:
            raise OptionError(f"epsilon {epsilon!r} would make a zero gradient 0/0; the default is 1e-7")

    def init(self, weight: Array) -> Mapping[str, Array]:
        return {"m": np.zeros_like(weight), "v": np.zeros_like(weight)}

    def update(
        self, weight: Value, gradient: Value, state: Mapping[str, Value], step: Step
    ) -> tuple[Value, Mapping[str, Value]]:
        op = AdamUpdate(self.beta1, self.beta2, self.epsilon, self.weight_decay)
        weight, m, v = weight.tracer.emit(op, weight, state["m"], state["v"], gradient, *step)
        return weight, {"m": m, "v": v}


class AdamW(Adam):
    """Adam with decoupled weight decay: Loshchilov and Hutter (2019)."""

    def __init__(
        self,
        learning_rate: float = 1e-3,
        *,
        weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
    ) -> None:
        super().__init__(learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon)
        self.weight_decay = number("weight_decay", weight_decay)
