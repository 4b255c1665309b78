"""How each operator of the file is expressed in the IR: a module per family."""

from onert_train.formats.onnx.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
