"""The interface that every optimizer implements."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from operator import add
from typing import NamedTuple, TypeAlias, TypedDict

import numpy as np

from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.ops.low_precision import INT8, UINT8
from onert_train.ops.value import Value
from onert_train.optimizers.schedules import Schedule
from onert_train.optimizers.settings import count, number, positive

Values: TypeAlias = Mapping[str, Value]


class Step(NamedTuple):
    """Scalar tensors, so that a change of one recompiles nothing."""

    learning_rate: Value
    number: Value  # 1 on the first update.
    loss: Value  # Of the latest batch.


class Common(TypedDict, total=False):
    """The keywords that every optimizer takes."""

    clip_value: float | None
    clip_norm: float | None
    accumulate: int


class Optimizer:
    """An optimizer holds settings only; the trainer holds its state, so one may serve several trainers.

    A subclass defines `init` and `update` for one weight, or `init_all` and `update_all` for all at once.
    `learning_rate` may be changed between steps. Other settings are read once, when a trainer is made.
    """

    clip_value: float | None = None
    clip_norm: float | None = None
    accumulate = 1

    def __init__(
        self,
        learning_rate: float | Schedule,
        *,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        self.learning_rate = (
            learning_rate if callable(learning_rate) else number("learning_rate", learning_rate)
        )
        self.clip_value = None if clip_value is None else positive("clip_value", clip_value)
        self.clip_norm = None if clip_norm is None else positive("clip_norm", clip_norm)
        self.accumulate = count("accumulate", accumulate, 1)

    def init(self, weight: Array) -> Mapping[str, Array]:
        """Returns one weight's starting state, by slot. It takes the weight's type, unless it is int8 or uint8."""
        return {}

    def update(self, weight: Value, gradient: Value, state: Values, step: Step) -> tuple[Value, Values]:
        """Emits one weight's update, and returns its new value and state. Called once, to compile the step."""
        raise OptionError(f"{type(self).__name__} must define `update` or `update_all`")

    def init_all(self, weights: Mapping[str, Array]) -> Mapping[str, Array]:
        """Returns the whole starting state, by the keys that it has in a checkpoint."""
        state = {}
        for name, weight in weights.items():
            for slot, start in self.init(weight).items():
                if not isinstance(slot, str) or "/" in slot:
                    raise OptionError(f"{type(self).__name__}.init made the slot {slot!r}; use a plain name")
                is_code = getattr(start, "dtype", None) in (INT8, UINT8)
                state[f"{slot}/{name}"] = start if is_code else np.asarray(start, weight.dtype)
        return state

    def update_all(
        self, weights: Values, gradients: Values, state: Values, step: Step
    ) -> tuple[Values, Values]:
        """Emits the whole update, and returns the weights and state that change.

        `gradients` lacks the weights on which the loss does not depend.
        """
        return self._update_each(weights, gradients, state, step, {})

    def update_groups(
        self, weights: Values, gradients: Values, state: Values, step: Step, factors: Mapping[str, float]
    ) -> tuple[Values, Values]:
        """Emits the update, with some weights' learning rates multiplied by a factor."""
        if type(self).update_all is Optimizer.update_all:
            return self._update_each(weights, gradients, state, step, factors)
        result = self.update_all(dict(weights), gradients, dict(state), step)
        if not (
            isinstance(result, tuple)
            and len(result) == 2
            and all(
                isinstance(new, Mapping) and new.keys() <= old.keys()
                for new, old in zip(result, (weights, state), strict=True)
            )
        ):
            raise OptionError(
                f"{type(self).__name__}.update_all must return the new weights and the new state, "
                "under the keys that it was given"
            )
        # Such an optimizer has one rate for all, so the change that it makes is scaled instead.
        scaled = {
            name: weights[name] + (new - weights[name]) * factors[name]
            for name, new in result[0].items()
            if name in factors
        }
        return {**result[0], **scaled}, result[1]

    def _update_each(
        self, weights: Values, gradients: Values, state: Values, step: Step, factors: Mapping[str, float]
    ) -> tuple[Values, Values]:
        slots: dict[str, dict[str, Value]] = {name: {} for name in weights}
        for key, value in state.items():
            slot, _, name = key.partition("/")
            slots[name][slot] = value
        tracer = step.number.tracer
        layers = {x: operation.origin for operation in reversed(tracer.operations) for x in operation.inputs}
        steps = {x: step._replace(learning_rate=step.learning_rate * x) for x in sorted({*factors.values()})}
        new_weights, new_state = {}, {}
        for name, gradient in gradients.items():
            # So that the update is placed, and timed, with the weight's first layer.
            tracer.origin = layers[weights[name].index]
            result = self.update(
                weights[name], gradient, dict(slots[name]), steps.get(factors.get(name, 1), step)
            )
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
                raise OptionError(
                    f"{type(self).__name__}.update must return the new weight and the new state"
                )
            if result[1].keys() != slots[name].keys():
                raise OptionError(
                    f"{type(self).__name__}.update returned the slots {list(result[1])}, "
                    f"but init made {list(slots[name])}"
                )
            new_weights[name] = result[0]
            new_state.update({f"{slot}/{name}": value for slot, value in result[1].items()})
        return new_weights, new_state

    def rate_after(self, updates_done: int) -> float:
        given = getattr(self, "learning_rate", None)
        if callable(given):
            return number(f"the schedule's learning rate after {updates_done} updates", given(updates_done))
        return number("learning_rate", given)

    def state_identity(self, weights: Mapping[str, Array]) -> str:
        """Names the kind of state. A checkpoint's is given only to an optimizer with the same identity."""
        return type(self).__name__


def clipped(gradients: Values, by_value: float | None, by_norm: float | None) -> Values:
    """Limits each element, and then the length of all gradients together: Pascanu et al. (2013)."""
    if by_value is not None:
        gradients = {name: gradient.clip(-by_value, by_value) for name, gradient in gradients.items()}
    if by_norm is not None and gradients:
        norm = reduce(add, [(gradient * gradient).sum() for gradient in gradients.values()]).sqrt()
        scale = by_norm / norm.clip(low=by_norm)
        gradients = {name: gradient * scale for name, gradient in gradients.items()}
    return gradients
