"""The dictionary that Ultralytics zips behind a model, as JSON or as Python's own text."""

from __future__ import annotations

import json
from ast import literal_eval
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from onert_train.formats.tflite.metadata.archive import ARCHIVE, unzipped, zipped
from onert_train.ir.errors import FileError


class Description(NamedTuple):
    files: Mapping[str, bytes]  # All that the zip holds.
    name: str
    fields: Mapping[str, Any]
    is_json: bool

    @staticmethod
    def of(entries: Mapping[str, bytes]) -> Description | None:
        with suppress(FileError):
            files = unzipped(entries.get(ARCHIVE, b""))
            for name, content in files.items():
                for parse in (json.loads, literal_eval) if b"Ultralytics" in content else ():
                    with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
                        fields = parse(content.decode())
                        if fields["task"] == "detect" and isinstance(fields["names"], dict):
                            return Description(files, name, fields, parse is json.loads)
        return None

    @property
    def classes(self) -> tuple[str, ...]:
        names = {str(number): str(name) for number, name in self.fields["names"].items()}
        return tuple(names.get(str(number)) or str(number) for number in range(len(names)))

    def with_classes(self, classes: Sequence[str]) -> dict[str, bytes]:
        """Returns the entry that states these classes."""
        fields = {**self.fields, "names": dict(enumerate(classes))}
        text = json.dumps(fields, indent=2) if self.is_json else repr(fields)
        return {ARCHIVE: zipped({**self.files, self.name: text.encode()})}
