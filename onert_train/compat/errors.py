"""onert's exceptions, which are `ot.Error`s that start with its status names, and the look-ups that raise them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import TypeVar

from onert_train.ir.errors import DataError, Error, NonFiniteError, OptionError

Found = TypeVar("Found")


class OnertError(Error, RuntimeError):
    _status = "ERROR"

    def __str__(self) -> str:
        return f"NNFW_STATUS_{self._status}: {super().__str__()}"


class OnertUnexpectedNullError(OnertError):
    _status = "UNEXPECTED_NULL"


class OnertInvalidStateError(OnertError):
    _status = "INVALID_STATE"


class OnertOutOfMemoryError(OnertError):
    _status = "OUT_OF_MEMORY"


class OnertInsufficientOutputError(OnertError):
    _status = "INSUFFICIENT_OUTPUT_SIZE"


class OnertDeprecatedApiError(OnertError):
    _status = "DEPRECATED_API"


class OnertValueError(OnertError, ValueError):
    """onert raises ValueError for some bad arguments and OnertError for others, so this is both."""


class OnertNonFiniteError(OnertError, NonFiniteError):
    """A step that was not applied."""


@contextmanager
def translated() -> Iterator[None]:
    """Raises our errors as onert's. It also decorates functions."""
    try:
        yield
    except OnertError:
        raise
    except NonFiniteError as error:
        raise OnertNonFiniteError(str(error)) from None
    except (DataError, OptionError) as error:
        raise OnertValueError(str(error)) from None
    except Error as error:
        raise OnertError(str(error)) from None
    except MemoryError:
        raise OnertOutOfMemoryError("out of memory. Use a smaller batch, or train fewer operators") from None


def checked_index(role: str, index: object, count: int) -> int:
    if not isinstance(index, Integral) or not 0 <= int(index) < count:
        raise OnertValueError(f"there is no {role} {index!r}; the model's are 0 to {count - 1}")
    return int(index)


def create(role: str, name: str, classes: Mapping[str, Callable[[], Found]]) -> Found:
    if name not in classes:
        raise OnertValueError(f"there is no {role} {name!r}; choose from {', '.join(classes)}")
    return classes[name]()


def code_of(role: str, instance: object, codes: Mapping[type, Found]) -> Found:
    for kind, code in codes.items():
        if isinstance(instance, kind):
            return code
    names = " or ".join(kind.__name__ for kind in codes)
    raise OnertValueError(f"the {role} must be {names}, but is {instance!r}. ot.Trainer takes others")
