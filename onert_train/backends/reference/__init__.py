"""The `reference` backend: every operation in readable NumPy, in any element type."""

from onert_train.backends.reference.backend import ReferenceBackend
from onert_train.backends.reference.registry import evaluate

__all__ = ["ReferenceBackend", "evaluate"]
