"""FedProx's pull towards the global weights, under any optimizer."""

from __future__ import annotations

from collections.abc import Mapping

from onert_train.ir import Array
from onert_train.optimizers.base import Optimizer, Step, Values

_ANCHOR = "proximal anchor/"


class Proximal(Optimizer):
    """Adds the gradient of mu / 2 * |w - anchor|^2 to the loss's: Li et al. (2020).

    The anchors are state, so they are the weights with which the optimizer last started afresh.
    """

    def __init__(self, inner: Optimizer, mu: float) -> None:
        super().__init__(
            0, clip_value=inner.clip_value, clip_norm=inner.clip_norm, accumulate=inner.accumulate
        )
        self._inner, self._mu = inner, mu

    def init_all(self, weights: Mapping[str, Array]) -> Mapping[str, Array]:
        return {**self._inner.init_all(weights), **{_ANCHOR + name: x for name, x in weights.items()}}

    def update_groups(
        self, weights: Values, gradients: Values, state: Values, step: Step, factors: Mapping[str, float]
    ) -> tuple[Values, Values]:
        pulled = {
            name: gradient + (weights[name] - state[_ANCHOR + name]) * self._mu
            for name, gradient in gradients.items()
        }
        own = {key: value for key, value in state.items() if not key.startswith(_ANCHOR)}
        return self._inner.update_groups(weights, pulled, own, step, factors)

    def rate_after(self, updates_done: int) -> float:
        return self._inner.rate_after(updates_done)
