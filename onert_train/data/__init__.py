"""Readers and batching."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onert_train.data.dataset import Dataset, find_classes, load_data, load_inputs, load_validation
    from onert_train.data.view import SampleView
else:
    # Every trainer imports this package for its batching, and one that is given arrays needs no reader.
    def __getattr__(name: str) -> object:
        if name in __all__:
            return getattr(import_module(f"{__name__}.{'view' if name == 'SampleView' else 'dataset'}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = ["Dataset", "SampleView", "find_classes", "load_data", "load_inputs", "load_validation"]
