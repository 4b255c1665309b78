"""The labels and the pixel format among an .onnx file's properties."""

from __future__ import annotations

import json
from ast import literal_eval
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onert_train.ir.convention import Convention, as_preprocessing
from onert_train.ir.notes import Notes

# The format has no entry for labels, so exporters use keys such as these.
_LABEL_KEYS = (
    "names",
    "id2label",
    "labels",
    "classes",
    "class_names",
    "class_labels",
    "categories",
    "label2id",
)
_RANGE, _FORMAT = "image.nominalpixelrange", "image.bitmappixelformat"
# Each range as a mean and a std.
_RANGES = {
    "NominalRange_0_255": np.array([[0.0], [1.0]]),
    "Normalized_0_1": np.array([[0.0], [255.0]]),
    "Normalized_1_1": np.array([[127.5], [127.5]]),
    "NominalRange_16_235": np.array([[-16 * 255 / 219], [255 / 219]]),
}


@dataclass(frozen=True, eq=False)
class Properties(Convention):
    def read(self) -> Notes:
        lists = (_labels(self._text(key))[0] for key in _LABEL_KEYS)
        outputs = range(len(self.graph.outputs))
        classes = next((x for x in lists if any(self.fits(len(x), at) for at in outputs)), ())
        # Ultralytics states no range, since all its models take the same.
        implied = "Normalized_0_1" if self._text("author") == "Ultralytics" else ""
        name = (self._text(_RANGE) or implied).lower()
        rows = next((rows for each, rows in _RANGES.items() if each.lower() == name), None)
        preprocessing = {} if rows is None or self.scaled_input is None else as_preprocessing(rows)
        if self._text(_FORMAT).lower() == "bgr8":
            preprocessing["channel_order"] = "bgr"
        return Notes(classes, preprocessing)

    def _text(self, key: str) -> str:
        found = (value for name, value in self.entries.items() if name.lower() == key)
        return next(found, b"").decode("utf-8-sig", "replace").strip()


def _labels(text: str) -> tuple[tuple[str, ...], Callable[[Sequence[str]], str]]:
    """Returns the names in a property, in their order, and what writes others in the same form."""
    if not text.startswith(("[", "{", "(")):
        separator = next((each for each in ("\n", ";", ", ") if each in text), ",")
        return _names([name.strip() for name in text.split(separator)] if text else []), separator.join
    forms: list[tuple[Callable[[str], Any], Callable[[Any], str]]] = [
        (json.loads, partial(json.dumps, ensure_ascii=False)),
        (literal_eval, repr),
    ]
    for parse, write in forms:
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            return _structured(parse(text), write)
    return (), json.dumps


def _structured(
    value: Any, write: Callable[[Any], str]
) -> tuple[tuple[str, ...], Callable[[Sequence[str]], str]]:
    if isinstance(value, list | tuple):
        return _names(value), lambda names: write(list(names))
    if not isinstance(value, dict):
        raise TypeError
    is_inverse = all(isinstance(each, int) for each in value.values())
    by_number = {x: name for name, x in value.items()} if is_inverse else {int(x): value[x] for x in value}
    return (
        _names([by_number[number] for number in range(len(value))]),
        lambda names: write({x: at for at, x in enumerate(names)} if is_inverse else dict(enumerate(names))),
    )


def _names(values: Sequence[object]) -> tuple[str, ...]:
    is_flat = all(isinstance(each, str | int) for each in values)
    return tuple(str(each) or str(number) for number, each in enumerate(values)) if is_flat else ()
