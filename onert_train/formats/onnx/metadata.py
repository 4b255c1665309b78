"""The labels and the pixel format among an .onnx file's properties."""

from __future__ import annotations

import json
from ast import literal_eval
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onert_train.model.metadata import ENTRY, Convention, Metadata, as_preprocessing, mentions, normalization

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
_COUNT_KEYS = ("num_classes", "num_labels", "nc")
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
    def read(self) -> Metadata:
        lists = (_labels(self._text(key))[0] for key in _LABEL_KEYS)
        outputs = {*range(len(self.graph.outputs))} if self.output is None else {self.output}
        outputs -= self.new_heads
        classes = next((x for x in lists if any(self.fits(len(x), at) for at in outputs)), ())
        # Ultralytics states no range, since all its models take the same.
        implied = "Normalized_0_1" if self._text("author") == "Ultralytics" else ""
        name = (self._text(_RANGE) or implied).lower()
        rows = next((rows for each, rows in _RANGES.items() if each.lower() == name), None)
        preprocessing = {} if rows is None or self.scaled_input is None else as_preprocessing(rows)
        if self._text(_FORMAT).lower() == "bgr8":
            preprocessing["channel_order"] = "bgr"
        return Metadata(classes, preprocessing)

    def rewritten(self, own: Metadata, suffix: str, dropped: list[str]) -> Mapping[str, bytes]:
        changes = self._with_classes(own.classes) | self._with_pixels(own.preprocessing)
        entries = {key: changes[key.lower()].encode() for key in self.entries if key.lower() in changes}
        dropped += [repr(key) for key, value in entries.items() if not value]
        return {key: value for key, value in entries.items() if value != self.entries[key]}

    def _with_classes(self, classes: tuple[str, ...]) -> dict[str, str]:
        stated, changes, gone = self.read().classes, {}, set[str]()
        others = {*range(len(self.graph.outputs))} - self.new_heads
        for key in filter(self._text, _LABEL_KEYS):
            old, write = _labels(self._text(key))
            is_stale = self.new_heads and not any(self.fits(len(old), at) for at in others)
            if is_stale or (stated not in ((), classes) and len(old) == len(stated)):
                gone.update(set(old) - set(classes))
                text = write(classes) if _labels(write(classes))[0] == classes else json.dumps(classes)
                # A single word is more likely a count or a file's name.
                is_list = stated or len(old) > 1 or self._text(key).startswith(("[", "{"))
                changes[key] = text if classes and old and is_list else ""
        if self.new_heads:
            count = self.graph.operands[self.graph.outputs[self.output or 0]].type.shape[1:]
            changes |= dict.fromkeys(_COUNT_KEYS, str(len(classes) or (count[0] if len(count) == 1 else "")))
        rest = (key for key, value in self.entries.items() if key != ENTRY and mentions(value, gone))
        return dict.fromkeys(map(str.lower, rest), "") | changes

    def _with_pixels(self, preprocessing: Mapping[str, Any]) -> dict[str, str]:
        changes, order = {}, str(preprocessing.get("channel_order")).capitalize() + "8"
        if {order, self._text(_FORMAT).capitalize()} == {"Rgb8", "Bgr8"}:
            changes[_FORMAT] = order
        if (own := normalization(preprocessing)) is not None:
            name = next((name for name, rows in _RANGES.items() if np.allclose(own, rows, atol=1e-6)), "")
            changes |= {} if name.lower() == self._text(_RANGE).lower() else {_RANGE: name}
        return changes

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
