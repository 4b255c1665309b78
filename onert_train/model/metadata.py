"""What a model's file says of its use: the names of its classes, and how its inputs are made."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

from onert_train.ir.errors import FileError, OptionError
from onert_train.ir.graph import Graph

ENTRY = "onert_train.notes"  # Its name among the file's metadata.
_VERSION = 1


class Metadata(NamedTuple):
    classes: tuple[str, ...] = ()
    preprocessing: Mapping[str, Any] = {}

    def encoded(self) -> bytes:
        """Returns the entry, which is empty if there is nothing to say."""
        if not any(self):
            return b""
        preprocessing = json_object(self.preprocessing)
        return json.dumps(
            {"version": _VERSION, "classes": self.classes, "preprocessing": preprocessing}
        ).encode()

    @staticmethod
    def decode(content: bytes) -> Metadata:
        """Parses an entry. Raises a `FileError` that completes "the entry is ignored, since ..."."""
        if not content:
            return Metadata()
        with suppress(ValueError, TypeError, KeyError, RecursionError, OptionError):
            entry = json.loads(content)
            version = entry["version"]
            if type(version) is int and version > _VERSION:
                raise FileError(f"it has version {version}. Update onert-train to read it")
            if version == _VERSION and isinstance(entry["classes"], list):
                return Metadata(class_names(entry["classes"]), json_object(entry["preprocessing"]))
        raise FileError("it is damaged. Give the class names and the preprocessing again")


def class_names(given: object) -> tuple[str, ...]:
    # A set has no order, and a mapping's keys may not stand in that of its values.
    if isinstance(given, str | bytes | Set | Mapping) or not isinstance(given, Iterable):
        raise OptionError(f"class names must be a list of strings, such as ['cat', 'dog'], not {given!r}")
    names = list(given)
    for name in names:
        if not isinstance(name, str) or not name:
            raise OptionError(f"a class name must be a string that is not empty, but one is {name!r}")
    return tuple(map(str, names))


def json_object(given: object) -> dict[str, Any]:
    """Returns a copy, as it will be read back: tuples become lists."""
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise OptionError(f"preprocessing must be a dict whose keys are strings, not {given!r}")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(given), allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        raise OptionError(
            f"preprocessing cannot be saved: {error}. Use strings, finite numbers, lists and dicts"
        ) from None
    return copy


def class_counts(graph: Graph) -> set[int]:
    """Returns each number of classes that one of the outputs can stand for."""
    counts: set[int] = set()
    for output in graph.outputs:
        # An output of integers holds the number of the best class, so the scores lie behind it.
        while graph.operands[output].type.dtype.kind != "f" and (maker := graph.definition(output)):
            if not maker.inputs:
                break
            output = maker.inputs[0]
        shape = graph.operands[output].type.shape
        sizes = [size for size in shape[1:] or shape if size != 1]
        # Images may have their channels first, and one unit tells two classes apart.
        counts.update(sizes[-1:], shape[1:2] if len(shape) == 4 else ())
        if not sizes or shape[-1] == 1:
            counts.update((1, 2))
    return counts
