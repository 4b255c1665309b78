"""Readers and batching."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Dataset", "SampleView", "find_classes", "load_data", "load_inputs", "load_validation"]

if TYPE_CHECKING:
    from onert_train.data.dataset import Dataset, find_classes, load_data, load_inputs, load_validation
    from onert_train.data.view import SampleView
else:
    # Training on arrays needs none of the readers.
    def __getattr__(name: str) -> object:
        if name in __all__:
            return getattr(import_module(f"{__name__}.dataset"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
