"""Fine-tune the model file you deploy, on the device that runs it.

docs/reference.md lists the whole public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from onert_train import losses, metrics, optimizers
from onert_train.adapt.selectors import list_weights
from onert_train.compiler.training.weights import Weight
from onert_train.ir.errors import BudgetError, Error, NonFiniteError, WorseModelError
from onert_train.loading import load
from onert_train.model.model import Model
from onert_train.ops.value import Value
from onert_train.runtime.session import Session
from onert_train.training.trainer import Callback, Trainer

if TYPE_CHECKING:
    from onert_train import observers, tasks
    from onert_train.adapt.heads import add_classes, add_head, replace_head
    from onert_train.adapt.lora import add_lora, load_adapter
    from onert_train.builder import Builder
    from onert_train.c_export import export_c
    from onert_train.tasks import Task
    from onert_train.tasks.evaluate import evaluate, predict
    from onert_train.tasks.finetune import finetune
    from onert_train.training.default_losses import infer_losses
    from onert_train.training.gradcheck import gradcheck
    from onert_train.training.scheduling import measure, schedule
else:
    # A plain training run needs none of these, and they would add a quarter to the time of its imports.
    _LAZY = {
        "Builder": "builder",
        "Task": "tasks",
        "add_classes": "adapt.heads",
        "add_head": "adapt.heads",
        "add_lora": "adapt.lora",
        "evaluate": "tasks.evaluate",
        "export_c": "c_export",
        "finetune": "tasks.finetune",
        "gradcheck": "training.gradcheck",
        "infer_losses": "training.default_losses",
        "load_adapter": "adapt.lora",
        "measure": "training.scheduling",
        "predict": "tasks.evaluate",
        "replace_head": "adapt.heads",
        "schedule": "training.scheduling",
    }

    def __getattr__(name: str) -> object:
        if name in ("observers", "tasks"):
            return import_module(f"{__name__}.{name}")
        if name in _LAZY:
            return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "BudgetError",
    "Builder",
    "Callback",
    "Error",
    "Model",
    "NonFiniteError",
    "Session",
    "Task",
    "Trainer",
    "Value",
    "Weight",
    "WorseModelError",
    "add_classes",
    "add_head",
    "add_lora",
    "evaluate",
    "export_c",
    "finetune",
    "gradcheck",
    "infer_losses",
    "list_weights",
    "load",
    "load_adapter",
    "losses",
    "measure",
    "metrics",
    "observers",
    "optimizers",
    "predict",
    "replace_head",
    "schedule",
    "tasks",
]
