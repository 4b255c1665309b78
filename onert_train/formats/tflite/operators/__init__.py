"""How each operator of the file is expressed in the IR: a module per family."""

from onert_train.formats.tflite.operators import (  # noqa: F401 (they register)
    arithmetic,
    circle,
    control,
    detection,
    fourier,
    functions,
    images,
    layers,
    lookups,
    movement,
    quantization,
    recurrent,
    reductions,
    shapes,
    state,
    volumes,
)
from onert_train.formats.tflite.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
