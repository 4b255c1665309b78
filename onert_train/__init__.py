"""Fine-tune the model file you deploy, on the device that runs it.

docs/reference.md lists the whole public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from onert_train import losses, optimizers
from onert_train.compiler.weights import Weight
from onert_train.ir.errors import BudgetError, Error, NonFiniteError, WorseModelError
from onert_train.ir.model import Model
from onert_train.ops.value import Value
from onert_train.training.loading import load
from onert_train.training.loop import Callback
from onert_train.training.selection import list_weights
from onert_train.training.session import Session
from onert_train.training.trainer import Trainer

if TYPE_CHECKING:
    from onert_train import observers
    from onert_train.c_export import export_c
    from onert_train.training.builder import Builder
    from onert_train.training.defaults import infer_losses
    from onert_train.training.gradcheck import gradcheck
    from onert_train.training.heads import add_classes, add_head, replace_head
    from onert_train.training.lora import add_lora, load_adapter
    from onert_train.training.scheduling import measure, schedule
else:
    # A plain training run needs none of these, and they would add a quarter to the time of its imports.
    _LAZY = {
        "Builder": "builder",
        "add_classes": "heads",
        "add_head": "heads",
        "add_lora": "lora",
        "gradcheck": "gradcheck",
        "infer_losses": "defaults",
        "load_adapter": "lora",
        "measure": "scheduling",
        "replace_head": "heads",
        "schedule": "scheduling",
    }

    def __getattr__(name: str) -> object:
        if name == "observers":
            return import_module(f"{__name__}.observers")
        if name == "export_c":
            return import_module(f"{__name__}.c_export").export_c
        if name in _LAZY:
            return getattr(import_module(f"{__name__}.training.{_LAZY[name]}"), name)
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
    "Trainer",
    "Value",
    "Weight",
    "WorseModelError",
    "add_classes",
    "add_head",
    "add_lora",
    "export_c",
    "gradcheck",
    "infer_losses",
    "list_weights",
    "load",
    "load_adapter",
    "losses",
    "measure",
    "observers",
    "optimizers",
    "replace_head",
    "schedule",
]
