"""Turns the ways in which the system and the decoders fail into errors that name the file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onert_train.ir.errors import Error, FileError


def cause(error: Exception) -> str:
    """Returns the system's words for an error, to go inside a sentence."""
    return str(getattr(error, "strerror", None) or error).lower()


@contextmanager
def reading(origin: object, fault: str = "damaged or cut short") -> Iterator[None]:
    """Blames `origin` for any failure in the block."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # zipfile, gzip, zlib and the readers of tables share no narrower base.
        if isinstance(error, OSError) and error.strerror:
            raise FileError(f"cannot read {origin}: {error.strerror}") from None
        raise FileError(
            f"{origin} is {fault} ({str(error) or type(error).__name__}). Copy or save it again."
        ) from None
