"""Optimizers: plug-ins with explicit state, whose update emits operations."""

from onert_train.optimizers.base import Optimizer, Step
from onert_train.optimizers.rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "Step"]
