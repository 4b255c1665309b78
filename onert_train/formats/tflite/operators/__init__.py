"""How each operator of the file is expressed in the IR: a module per family."""

from onert_train.formats.tflite.operators import arithmetic, control, layers, movement  # noqa: F401 (they register)
from onert_train.formats.tflite.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
