"""The interface that every optimizer implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.ops.value import Value

# The names of variables that are not weights. No file gives a tensor a name with a NUL in it.
RATE = "\0learning rate"
STEP = "\0step"

_HUGE = 1e30  # Well inside float32.


def slot_variable(slot: str, weight: str) -> str:
    return f"\0{slot}\0{weight}"


class Step(NamedTuple):
    """Scalar tensors, so that a change of either recompiles nothing."""

    learning_rate: Value
    number: Value  # 1 on the first update.


class Optimizer(ABC):
    """An optimizer holds settings only; the trainer holds its state, so one may serve several trainers.

    `learning_rate` may be changed between steps. Other settings are read once, when a trainer is made.
    """

    def __init__(self, learning_rate: float) -> None:
        self.learning_rate = number("learning_rate", learning_rate)

    def init(self, weight: Array) -> Mapping[str, Array]:
        """The starting state for one weight, by slot."""
        return {}

    @abstractmethod
    def update(
        self, weight: Value, gradient: Value, state: Mapping[str, Value], step: Step
    ) -> tuple[Value, Mapping[str, Value]]:
        """Emits one weight's update, and returns its new value and state. Called once, to compile the step."""

    def checked_update(
        self, weight: Value, gradient: Value, state: Mapping[str, Value], step: Step
    ) -> tuple[Value, Mapping[str, Value]]:
        result = self.update(weight, gradient, dict(state), step)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise OptionError(f"{type(self).__name__}.update must return the new weight and the new state")
        if result[1].keys() != state.keys():
            raise OptionError(
                f"{type(self).__name__}.update returned the slots {list(result[1])}, but init made {list(state)}"
            )
        return weight.lift(result[0]), {slot: state[slot].lift(value) for slot, value in result[1].items()}


def number(name: str, value: object, below: float = _HUGE) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = "" if below == _HUGE else f" and below {below:g}"
        raise OptionError(f"{name} must be a number of at least 0{limit}, but is {value!r}")
    return float(value)
