"""What keeps a damaged or hostile model from taking all time or memory. docs/operators.md lists every limit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onert_train.ir.errors import OptionError, UnsupportedError

# Emitted in one trace of a file, with loops and recurrent layers unrolled.
MAX_OPERATIONS = 500_000
# Elements of a table that an importer makes from a size in the file, such as a range or a resize's positions.
MAX_TABLE = 2**24
MAX_TABLES = 2**27  # Of all in one trace.


class LimitError(UnsupportedError):
    """The whole model is beyond a limit. Unlike an operator that is not supported, this ends the import."""


def require_operations(count: int) -> None:
    if count > MAX_OPERATIONS:
        raise LimitError(
            f"the model takes over {MAX_OPERATIONS:,} operations, which is the limit. "
            "Use shorter sequences, or split the model"
        )


@contextmanager
def enough_memory(task: str) -> Iterator[None]:
    """Explains a MemoryError in work whose temporary arrays no plan counts."""
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(task, error) from None


def out_of_memory(task: str, error: MemoryError) -> OptionError:
    cause = f" ({error})" if str(error) else ""
    return OptionError(
        f"{task} needs more memory than can be had{cause}. Use smaller inputs, or check the model's shapes"
    )
