"""Custom operators, which are known by a name and carry their options as bytes."""

from __future__ import annotations

import struct
from typing import Any

from onert_train.formats.tflite.operators.registry import OPERATORS, Importer, Operator
from onert_train.formats.tflite.parsing.schema import Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir.errors import FileError, UnsupportedError

ENTRY_POINTS = "onert_train.operators"
PREFIX = "CUSTOM:"


class _CustomOptions(Options):
    def of(self, operator: Table) -> Any:
        if operator["large_custom_options_size"]:
            raise UnsupportedError("its options are stored outside the FlatBuffer")
        span = operator["custom_options"]
        return bytes(operator.document.memory[span.start : span.stop])


def flex_options(options: bytes) -> dict[str, Any]:
    """Parses options that are a FlexBuffers map."""
    from flatbuffers import flexbuffers

    try:
        return dict(flexbuffers.Loads(options))
    except (ValueError, TypeError, LookupError, RecursionError, struct.error):
        raise FileError("its options are no FlexBuffers map") from None


def register(code: str, importer: Importer) -> None:
    OPERATORS[PREFIX + code] = Operator(_CustomOptions("CustomOptions", 0), importer)


def is_supported(kind: str) -> bool:
    """Looks among the installed packages for a custom operator that nobody has registered."""
    if kind not in OPERATORS and kind.startswith(PREFIX):
        from importlib.metadata import entry_points

        for entry in entry_points(group=ENTRY_POINTS, name=kind.removeprefix(PREFIX)):
            try:
                register(entry.name, entry.load())
            except (ImportError, AttributeError) as error:
                raise UnsupportedError(f"the package that provides it cannot be loaded ({error})") from error
    return kind in OPERATORS
