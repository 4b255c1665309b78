"""How each operator of the file is expressed in the IR: a module per family."""

from onert_train.formats.tflite.operators import detection  # noqa: F401 (a user's own importer replaces it)
from onert_train.formats.tflite.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
