"""Keeps Pillow and its libraries from printing what we report ourselves, with the file's name."""

from __future__ import annotations

import ctypes
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def quiet_pillow() -> Iterator[None]:
    from PIL import _imaging

    with warnings.catch_warnings(), ExitStack() as stack:
        # Pillow warns of odd metadata and of sizes that today's cameras reach, and reads both well.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        # Without a handler, logging falls back on stderr.
        logger, handler = logging.getLogger("PIL"), logging.NullHandler()
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        # libtiff writes to stderr from C, and Pillow has no switch for that. Some builds lack or hide it.
        with suppress(OSError, AttributeError):
            set_handler = ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler
            set_handler.argtypes, set_handler.restype = [ctypes.c_void_p], ctypes.c_void_p
            stack.callback(set_handler, set_handler(None))
        yield
