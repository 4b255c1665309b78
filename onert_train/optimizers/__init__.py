"""Optimizers: plug-ins with explicit state, whose update emits operations."""

from onert_train.ir.errors import OptionError
from onert_train.optimizers.base import Optimizer, Step
from onert_train.optimizers.rules import SGD, Adam, AdamW, Lion, RMSprop
from onert_train.optimizers.schedules import cosine_decay, exponential_decay, linear_decay

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Lion",
    "Optimizer",
    "RMSprop",
    "Step",
    "cosine_decay",
    "exponential_decay",
    "linear_decay",
]


def as_optimizer(given: object) -> Optimizer:
    """Returns an optimizer as it is, or wraps an optax transformation. Only the latter imports JAX."""
    if isinstance(given, Optimizer):
        return given
    if isinstance(given, type) or not all(callable(getattr(given, x, None)) for x in ("init", "update")):
        raise OptionError(
            f"{given!r} is not an optimizer; make one, such as ot.optimizers.Adam(1e-3) or optax.adam(1e-3)"
        )
    try:
        from onert_train.optimizers.from_optax import Optax
    except ModuleNotFoundError as error:
        raise OptionError(
            f"{given!r} looks like an optax transformation, which needs JAX ({error}); install that, or derive "
            "the optimizer from ot.optimizers.Optimizer"
        ) from error
    return Optax(given)
