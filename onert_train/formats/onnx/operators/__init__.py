"""How each operator of the file is expressed in the IR: a module per family."""

from importlib import import_module
from pkgutil import iter_modules

from onert_train.formats.onnx.operators.registry import OPERATORS

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")

__all__ = ["OPERATORS"]
