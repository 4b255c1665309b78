"""onert's exceptions, where it keeps them."""

from onert_train.compat.errors import (
    OnertDeprecatedApiError,
    OnertError,
    OnertInsufficientOutputError,
    OnertInvalidStateError,
    OnertOutOfMemoryError,
    OnertUnexpectedNullError,
)

__all__ = [
    "OnertDeprecatedApiError",
    "OnertError",
    "OnertInsufficientOutputError",
    "OnertInvalidStateError",
    "OnertOutOfMemoryError",
    "OnertUnexpectedNullError",
]
