"""Optimizers: plug-ins with explicit state, whose update emits operations."""

from onert_train.ir.errors import OptionError
from onert_train.optimizers.base import Optimizer, Step
from onert_train.optimizers.rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "Step", "as_optimizer"]


def as_optimizer(given: object) -> Optimizer:
    if not isinstance(given, Optimizer):
        raise OptionError(f"{given!r} is not an optimizer; make one, such as ot.optimizers.Adam(1e-3)")
    return given
