"""A model's class names and preprocessing: in our own entry, and in the metadata that applications read."""

from __future__ import annotations

import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onert_train.ir.errors import FileError, OptionError
from onert_train.ir.graph import Graph
from onert_train.ir.types import Array

ENTRY = "onert_train.notes"  # Its name among the file's metadata.
_VERSION = 1
_SCALING = {"scale": 1.0, "offset": 0.0, "mean": 0.0, "std": 1.0}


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


class Vocabulary(NamedTuple):
    """The tokenizer that a file's metadata describes."""

    kind: str  # "wordpiece", "regex" or "sentencepiece".
    content: bytes
    pattern: str  # Of what lies between words.
    inputs: tuple[str, ...]  # What the metadata calls the model's inputs.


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


def is_background(name: str) -> bool:
    """Tells whether a label file's line stands for no object."""
    return name.strip("_ ").casefold() in ("background", "???", "unlabeled", "bg")


def without_background(names: Sequence[str], graph: Graph) -> Sequence[str]:
    """Drops a first line for the background, which an SSD's post-processing does not count among its classes."""
    if len(names) < 2 or not is_background(names[0]) or len(names) in class_counts(graph):
        return names
    makers = ((graph.definition(output), output) for output in graph.outputs)
    stated = [maker.op.classes_of(maker.outputs.index(output)) for maker, output in makers if maker]
    return names[1:] if len(names) - 1 in stated else names


def class_counts(graph: Graph) -> set[int]:
    """Returns each number of classes that one of the outputs can stand for."""
    counts: set[int] = set()
    for output in graph.outputs:
        maker = graph.definition(output)
        if maker and (stated := maker.op.classes_of(maker.outputs.index(output))) is not None:
            counts.update([stated] if stated else [])
            continue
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
        counts.update(_behind_boxes(graph, output) if len(shape) == 3 else ())
    return counts


def _behind_boxes(graph: Graph, output: int) -> list[int]:
    """Counts the scores that a YOLO detector joins to each box's four numbers."""
    while (maker := graph.definition(output)) and maker.inputs:
        whole, first, last = graph.types((output, maker.inputs[0], maker.inputs[-1]))
        if first.size != whole.size:
            return [own for own, size in zip(last.shape, whole.shape, strict=False) if own + 4 == size]
        output = maker.inputs[0]
    return []


@dataclass(frozen=True, eq=False)
class Convention(ABC):
    """The labels and the normalisation that applications read in one format."""

    graph: Graph  # With the file's own outputs.
    entries: Mapping[str, bytes]  # As in the file that was opened, whatever has become of its head.
    output: int | None = None  # The one that the model's classes belong to, if it was chosen.
    new_heads: frozenset[int] = frozenset()  # The outputs that the entries no longer describe.
    has_new_outputs: bool = False  # None of the file's former outputs is left.

    @abstractmethod
    def read(self) -> Metadata:
        """Returns what the entries state, as far as it fits the graph. Raises `FileError`."""

    @abstractmethod
    def rewritten(self, own: Metadata, suffix: str, dropped: list[str]) -> Mapping[str, bytes]:
        """Returns the entries that must change to state `own`, and lists what cannot be made true."""

    def vocabulary(self) -> Vocabulary | None:
        """Returns the tokenizer that applications use, if the entries have one. Raises `FileError`."""
        return None

    def stated(self) -> Metadata:
        with suppress(FileError):
            return self.read()
        return Metadata()

    def exported(self, own: Metadata, suffix: str) -> tuple[Mapping[str, bytes], Metadata]:
        """Returns the changed entries, and what is left for our own, so that each fact is stored once."""
        dropped: list[str] = []
        entries = self.rewritten(own, suffix, dropped)
        if dropped:
            listed = ", ".join(dict.fromkeys(dropped))
            warn(f"the export leaves out what the metadata said that is no longer true: {listed}")
        stated = replace(
            self, entries={**self.entries, **entries}, output=None, new_heads=frozenset()
        ).stated()
        if "input values" in disagreements(own, stated):
            warn(
                "the model was tuned on another scaling of its input than applications that follow its metadata "
                "use. Tune it with the file's own scaling, or apply yours in the application"
            )
        known = stated.preprocessing
        if any(own.preprocessing.get(key) != known.get(key) for key in _SCALING):
            known = _without_scaling(known)
        rest = {key: x for key, x in own.preprocessing.items() if key not in known or known[key] != x}
        return entries, Metadata(() if own.classes == stated.classes else own.classes, rest)

    def fits(self, count: int, output: int) -> bool:
        """Tells whether the output at this position can stand for so many classes."""
        return count in class_counts(replace(self.graph, outputs=(self.graph.outputs[output],)))

    @property
    def scaled_input(self) -> int | None:
        """Returns the position of the only input of floats, which is the one that a scaling applies to."""
        floats = [at for at, type in enumerate(self.graph.types(self.graph.inputs)) if type.is_float]
        return floats[0] if len(floats) == 1 else None


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)  # From one place, so that a staged export does not say it twice.


def mentions(content: bytes | str, names: Iterable[str]) -> bool:
    """Tells whether a text lists most of these class names. Numbers and letters occur anywhere."""
    text = content if isinstance(content, str) else content.decode("utf-8", "replace")
    words = {name for name in names if not re.fullmatch(r"[0-9]+|[ -~]?", name)}
    found = [name for name in words if name in text and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)]
    return 2 * len(found) > len(words)


def merged(saved: Metadata, stated: Metadata) -> Metadata:
    """Lets our own entry win, since it records how the weights were trained. A scaling is taken whole."""
    has_scaling = any(key in saved.preprocessing for key in _SCALING)
    defaults = _without_scaling(stated.preprocessing) if has_scaling else stated.preprocessing
    return Metadata(saved.classes or stated.classes, {**defaults, **saved.preprocessing})


def disagreements(own: Metadata, stated: Metadata) -> Iterator[str]:
    """Names what both state, and differently."""
    # One unit that tells two classes apart has the label of the second.
    if own.classes and stated.classes not in ((), own.classes, own.classes[1:]):
        yield "class names"
    ours, theirs = normalization(own.preprocessing), normalization(stated.preprocessing)
    if ours is not None and theirs is not None and not is_same(ours, theirs):
        yield "input values"


def normalization(preprocessing: Mapping[str, Any]) -> Array | None:
    """Returns the scaling as two rows, the mean and the std of `(x - mean) / std`. None if there is none."""
    given = {key: preprocessing[key] for key in _SCALING if preprocessing.get(key) is not None}
    with suppress(ValueError, TypeError, OverflowError), np.errstate(all="ignore"):
        scale, offset, mean, std = (np.array(x, float).reshape(-1) for x in (_SCALING | given).values())
        rows = np.array(np.broadcast_arrays((mean - offset) / scale, std / scale))
        if given and rows.size and np.isfinite(rows.astype(np.float32)).all() and rows[1].all():
            return rows
    return None


def as_preprocessing(rows: Array) -> dict[str, Any]:
    """Reverses `normalization`, with the shortest decimals that are the same float32."""
    mean, std = ([float(str(x)) for x in row.astype(np.float32)] for row in rows)
    return {"mean": mean, "std": std}


def is_same(a: Array, b: Array) -> bool:
    """Tells whether two normalisations agree to a level of 256, as 127.5 and 128 do."""
    if 1 not in (a.shape[1], b.shape[1]) and a.shape != b.shape:
        return False
    return np.allclose(a[1], b[1], 1 / 200, 0) and bool((abs(a[0] - b[0]) <= abs(b[1]) / 120).all())


def _without_scaling(preprocessing: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in preprocessing.items() if key not in _SCALING}
