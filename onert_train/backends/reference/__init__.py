"""The `reference` backend: every operation in readable NumPy, in any element type."""

from onert_train.backends.reference import (  # noqa: F401
    arithmetic,
    comparison,
    detection,
    indexing,
    integer,
    low_precision,
    maths,
    movement,
    normalization,
    quantization,
    step,
    windows,
)
from onert_train.backends.reference.backend import ReferenceBackend
from onert_train.backends.reference.registry import evaluate

__all__ = ["ReferenceBackend", "evaluate"]
