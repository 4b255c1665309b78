"""Fine-tune the model file you deploy, on the device that runs it.

docs/reference.md lists the whole public interface.
"""

from onert_train import losses, observers, optimizers
from onert_train.compiler.weights import Weight
from onert_train.ir.errors import BudgetError, Error, NonFiniteError
from onert_train.ir.model import Model
from onert_train.ops.value import Value
from onert_train.training.builder import Builder
from onert_train.training.defaults import infer_losses
from onert_train.training.gradcheck import gradcheck
from onert_train.training.loading import load
from onert_train.training.scheduling import measure, schedule
from onert_train.training.selection import list_weights
from onert_train.training.session import Session
from onert_train.training.trainer import Trainer

__all__ = [
    "BudgetError",
    "Builder",
    "Error",
    "Model",
    "NonFiniteError",
    "Session",
    "Trainer",
    "Value",
    "Weight",
    "gradcheck",
    "infer_losses",
    "list_weights",
    "load",
    "losses",
    "measure",
    "observers",
    "optimizers",
    "schedule",
]
