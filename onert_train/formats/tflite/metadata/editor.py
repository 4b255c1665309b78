"""Opens TFLITE_METADATA together with its zipped files, and changes both."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count

import numpy as np

from onert_train.formats.tflite.metadata import schema
from onert_train.formats.tflite.metadata.archive import ARCHIVE, unzipped, zipped
from onert_train.formats.tflite.metadata.detector import recount
from onert_train.formats.wire.flatbuffer import Document, Record, UnknownFieldError, serialize, unpacked
from onert_train.ir import Array
from onert_train.ir.errors import FileError
from onert_train.model.metadata import mentions, warn

_LABELS = (schema.AXIS_LABELS, schema.VALUE_LABELS)
_SCORE_UNITS = {schema.CALIBRATION: "the score calibration", schema.THRESHOLD: "the score threshold"}


class MetadataEditor:
    def __init__(self, entries: Mapping[str, bytes], subgraph: int, dropped: list[str] | None = None) -> None:
        """Raises `FileError`. What is removed with nothing in its place is listed in `dropped`."""
        self._entries, self._dropped = entries, [] if dropped is None else dropped
        self._gone: set[str] = set()  # The former classes.
        self.model, self._files = _opened(entries), unzipped(entries.get(ARCHIVE, b""))
        self._old_files = dict(self._files)
        self.main: Record = next(iter(self.model["subgraphs"][subgraph:]), Record(schema.SUBGRAPH))

    def content(self, file: Record) -> bytes:
        return self._old_files.get(file["name"], b"")

    def lines(self, file: Record) -> list[str]:
        text = self.content(file).decode("utf-8-sig", "replace").removesuffix("\n")
        return [line.strip() for line in text.split("\n")] if text else []

    def describe_image_model(self, channels: int, kind: str) -> None:
        colors = schema.RGB if channels == 3 else schema.GRAYSCALE
        content = schema.tagged(schema.CONTENT, "content_properties", schema.IMAGE, color_space=colors)
        self._describe("image", content, "1.0.0", kind)

    def describe_sound_classifier(self) -> None:
        content = schema.tagged(schema.CONTENT, "content_properties", schema.AUDIO, channels=1)
        self._describe("audio", content, "1.3.0")

    def _describe(self, name: str, content: Record, version: str, kind: str = "classifier") -> None:
        self.main["inputs"] = [Record(schema.TENSOR, name=name, content=content)]
        self.model.update(name=f"{name.title()} {kind}", subgraphs=[self.main], min_parser_version=version)
        self.replace_outputs()

    def describe_detector(self, order: Sequence[int]) -> None:
        """`order` tells, for each output, which result of the post-processing it is."""
        tagged = partial(schema.tagged, schema.CONTENT, "content_properties")
        self._describe("image", tagged(schema.IMAGE, color_space=schema.RGB), "1.0.0")
        names = ("location", "category", "score", "number of detections")
        outputs = [Record(schema.TENSOR, name=name, content=tagged(schema.FEATURES)) for name in names]
        outputs[0]["content"] = tagged(schema.BOXES, index=[1, 0, 3, 2], type=schema.BOUNDARIES)
        outputs[1]["associated_files"] = [Record(schema.FILE, name="labels.txt", type=schema.VALUE_LABELS)]
        self.model["name"], self.main["outputs"] = "Object detector", [outputs[at] for at in order]

    def replace_outputs(self) -> None:
        for tensor in self.main["outputs"]:
            self.forget_scores(tensor)
            self._gone.update(name for file in label_files(tensor)[:1] for name in self.lines(file))
            for file in tensor["associated_files"]:
                self._files.pop(file["name"], None)
        self._dropped += [repr(each["name"]) for each in self.main["custom_metadata"]]
        content = schema.tagged(schema.CONTENT, "content_properties", schema.FEATURES)
        self.main["outputs"] = [Record(schema.TENSOR, name="scores", content=content)]
        for name in ("output_groups", "output_process_units", "custom_metadata"):
            self.main.pop(name, None)

    def drop_all(self) -> None:
        self._dropped.append(schema.ENTRY)
        self.model.clear()

    def forget_scores(self, tensor: Record, shape: tuple[int, ...] = ()) -> None:
        """Removes what was fitted to an output's former classes, or said of them. `shape` is its new one."""
        for owner, name in ((tensor, "process_units"), (self.main, "output_process_units")):
            stale = _remove(owner, name, lambda x: x["options_type"] in _SCORE_UNITS)
            self._dropped += [_SCORE_UNITS[x["options_type"]] for x in stale]
        _remove(tensor, "associated_files", lambda x: x["type"] == schema.CALIBRATION_FILE)
        if tensor["stats"] and max(map(len, tensor["stats"].values())) > 1:
            del tensor["stats"]
        # A segmenter's entry names only its activation, while a detector's counts the classes.
        stale = _remove(
            self.main,
            "custom_metadata",
            lambda x: not (x["name"] == "SEGMENTER_METADATA" or recount(x, shape)),
        )
        self._dropped += [repr(x["name"]) for x in stale]
        for owner in (tensor, self.main, self.model):
            owner.pop("description", None)

    def set_labels(self, tensor: Record, names: Sequence[str]) -> None:
        """Writes the names in the default file. Other locales keep their words for the classes that stay."""
        old = _remove(tensor, "associated_files", lambda x: x["type"] in _LABELS)
        files = old or [Record(schema.FILE, name="labels.txt", type=schema.AXIS_LABELS)]
        former, kept = self.lines(files[0]) if old else [], list[Record]()
        self._gone.update(former)
        for file in files:
            pairs = list(zip(former, self.lines(file), strict=False))
            words = dict(pairs)
            if not (names if file is files[0] else words.keys() & set(names)):
                self._dropped += [f"the former labels in {file['name']}"] * bool(old)
                continue
            if file is not files[0] and set(names) - words.keys():
                warn(f"the new classes have no translations in {file['name']}, which repeats their names")
            # By position first, since a repeated name may have two translations.
            lines = [
                pairs[at][1] if former[at : at + 1] == [x] and at < len(pairs) else words.get(x, x)
                for at, x in enumerate(names)
            ]
            taken = {each["name"] for each in (*_files_in(self.model), *kept)}
            name = next(x for n in count() if (x := f"{n}_" * bool(n) + str(file["name"])) not in taken)
            self._files[name] = "".join(" ".join(line.splitlines()) + "\n" for line in lines).encode(
                errors="replace"
            )
            kept.append(Record(schema.FILE, **{**file, "name": name, "description": None}))
        tensor["associated_files"] = [*kept, *tensor["associated_files"]]

    def forget_colors(self, tensor: Record) -> None:
        """Removes the claim that the input is RGB. The schema has no word for BGR."""
        properties = tensor["content"]["content_properties"]
        if properties and properties["color_space"] == schema.RGB:
            del properties["color_space"]
            self._dropped.append("the colour space RGB")

    def set_normalization(self, tensor: Record, rows: Array | None) -> None:
        old = _remove(tensor, "process_units", lambda x: x["options_type"] == schema.NORMALIZATION)
        has_stats = bool(tensor.pop("stats", None))
        tensor.pop("description", None)  # It usually spells out the range.
        if rows is None:
            self._dropped += ["the input's normalisation"] * bool(old)
            return
        rows = rows[:, :1] if np.ptp(rows, axis=1).max() == 0 else rows
        mean, std = rows.tolist()
        unit = schema.tagged(schema.UNIT, "options", schema.NORMALIZATION, mean=mean, std=std)
        tensor["process_units"] = [unit, *tensor["process_units"]]
        if has_stats and tensor["content"] and tensor["content"]["content_properties_type"] == schema.IMAGE:
            low, high = np.sort((np.array([[0], [255]]) - rows[0]) / rows[1], axis=0).tolist()
            tensor["stats"] = Record(schema.STATS, min=low, max=high)

    def finish(self, classes: Sequence[str], has_new_head: bool) -> dict[str, bytes]:
        """Returns the entries that changed, with nothing of the former classes left in them."""
        gone, old_model = self._gone - set(classes), _opened(self._entries)
        for owner in (self.model, self.main, *self.main["outputs"]):
            for name in ("name", "description"):
                if mentions(str(owner[name]), gone):
                    owner[name] = "Tuned model" if name == "name" and owner is self.model else None

        def is_stale(file: Record) -> bool:
            is_of_head = has_new_head and file["type"] in (*_LABELS, schema.CALIBRATION_FILE)
            return is_of_head or mentions(self._files.get(file["name"], b""), gone)

        for owner in (self.model, self.main):
            self._dropped += [f"the former {x['name']}" for x in _remove(owner, "associated_files", is_stale)]
        named, were_named = ({file["name"] for file in _files_in(x)} for x in (self.model, old_model))
        for name in sorted(self._files.keys() - named):
            # Nothing says what a file is that the metadata never named, and some tools keep the labels in one.
            if name in were_named or has_new_head or mentions(self._files[name], gone):
                self._dropped += [name] * (name not in were_named)
                del self._files[name]
        changes = {} if self._files == self._old_files else {ARCHIVE: zipped(self._files)}
        if self.model != old_model:
            changes[schema.ENTRY] = serialize(self.model, schema.IDENTIFIER) if self.model else b""
        return changes


def label_files(tensor: Record) -> list[Record]:
    return [file for file in tensor["associated_files"] if file["type"] in _LABELS]


def units(tensor: Record, tag: int) -> list[Record]:
    return [unit for unit in tensor["process_units"] if unit["options_type"] == tag]


def _opened(entries: Mapping[str, bytes]) -> Record:
    if not (content := entries.get(schema.ENTRY)):
        return Record(schema.MODEL)
    if content[4:8] != schema.IDENTIFIER:
        raise FileError(f"{schema.ENTRY} does not have the identifier {schema.IDENTIFIER.decode()}")
    try:
        return unpacked(Document(np.frombuffer(content, np.uint8)).root(schema.MODEL), schema.union)
    except UnknownFieldError:
        raise FileError(f"{schema.ENTRY} has fields from a newer schema") from None


def _remove(owner: Record, name: str, is_stale: Callable[[Record], object]) -> list[Record]:
    """Takes items out of a list field, and returns them."""
    if stale := list(filter(is_stale, owner[name])):
        owner[name] = [item for item in owner[name] if not is_stale(item)]
    return stale


def _files_in(value: object) -> Iterator[Record]:
    if isinstance(value, Record) and value.layout is schema.FILE:
        yield value
    for each in value.values() if isinstance(value, Record) else value if isinstance(value, list) else ():
        yield from _files_in(each)
