"""Gives image or sound files their splits and labels, from folders or a table."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.folders.labels import Index, Labelled, LabelTable, find_tables, is_telling, labels_found
from onert_train.data.folders.listing import Folder, Medium, are_classes, class_folders, splits
from onert_train.data.kinds import Inputs, NoLabelError, Request, Split, Splits
from onert_train.data.naming import folded, listed, require_few_bad
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.tables import is_table
from onert_train.ir import INT32, Array
from onert_train.ir.errors import DataError, Error, FileError
from onert_train.model.model import Model

_ORDER = ("train", "validation", "test")
_FAULTS_SHOWN = 10
_BOXES = (".xml", ".json", ".txt")


def open_files(request: Request, reader: type[Files]) -> Splits | None:
    """Opens one file of the reader's medium, or a folder that holds any."""
    path, labels, reading, noun = request.data, request.labels, request.reading, reader.medium.noun
    skips = bool(reading.get("skip_bad"))
    if not isinstance(path, Path):
        return None
    if path.is_file() and reader.medium.is_sample(path.name):
        if request.has_labels:
            raise NoLabelError(
                f"{path} is one {noun}. Give a folder that has a folder of {noun}s for each class."
            )
        return reader(path.name, [str(path)], skips).split(), None
    if not (path.is_dir() and (files := Folder.read(path, reader.medium)).has_samples):
        return None
    if not request.has_labels:
        return reader(_origin(files, files), files.all_samples(), skips, _strays(files)).split(), None
    folders = splits(files)
    first = next((folders[split][0] for split in _ORDER if split in folders), files).unwrapped()
    has_classes = labels is None and are_classes(first.filled)
    if has_classes and len(first.filled) > 1:
        found = _by_folder(files, folders)
        _refuse_other_labels(files, folders, found)
    else:
        found = _by_table(files, folders, labels, reading)
        found = found or (_by_folder(files, folders) if has_classes else {})
    if not found:
        example = first.path / "cat" / Path(first.all_samples()[0]).name
        has_boxes = noun == "image" and any(x.endswith(_BOXES) for each in files.walk() for x in each.strays)
        raise NoLabelError(
            f"the {noun}s in {first.path} have no classes. Put each class in a folder of its name, as in {example}, "
            "or give a table of file names and labels with `labels`."
            + " Boxes need a detector of a known family; `task='detect'` tells which those are."
            * has_boxes
        )
    chosen = [found[split] for split in _ORDER if split in found][: 2 if "train" in found else 1]
    skipped = _strays(files, {each.labels.origin for _, each in found.values()})
    skipped += _unused(files, {path for _, each in chosen for path in each.paths})
    main, *held_out = (
        reader(origin, each.paths, skips, skipped if each is chosen[0][1] else [], each).split()
        for origin, each in chosen
    )
    return main, next(iter(held_out), None)


def _origin(given: Folder, folder: Folder) -> str:
    """Names a folder without those above the given one, since reports are mailed."""
    return str(Path(given.path.name) / folder.path.relative_to(given.path))


def _by_folder(given: Folder, folders: Mapping[str, list[Folder]]) -> dict[str, tuple[str, Labelled]]:
    found: dict[str, tuple[str, Labelled]] = {}
    known: tuple[str, ...] = ()
    for split in _ORDER:
        for folder in folders.get(split, ()):
            folder = folder.unwrapped({*map(folded, known)})
            classes = class_folders(folder, known)
            # Test files without labels lie in no folder, or in one such as `unknown`.
            if split not in found and (not known or len(classes) > 1 or classes.keys() & known):
                found[split] = _origin(given, folder), _classified(folder, classes, _origin(given, folder))
                known = known or tuple(classes)
    return found


def _refuse_other_labels(
    given: Folder, folders: Mapping[str, list[Folder]], found: Mapping[str, tuple[str, Labelled]]
) -> None:
    """Refuses to take folders such as `day1` and `day2` for classes when a table with them says otherwise."""
    ours = next(iter(found.values()))[1]
    tables = [path for path in find_tables(given, []) if path.is_relative_to(given.path) and is_telling(path)]
    for table in tables:
        try:
            theirs = next(iter(LabelTable(table, Index(folders), {}).read().values()))
        except Error:
            continue
        codes = dict(zip(ours.paths, ours.labels.codes().tolist(), strict=True))
        labels = zip(theirs.paths, theirs.labels.stored[:].tolist(), strict=True)
        pairs = {(codes[path], label) for path, label in labels if path in codes}
        if len(pairs) > len(dict(pairs)):
            raise DataError(
                f"{table} gives several labels to the {given.medium.noun}s of one folder. To use its labels, add "
                f"`labels='{table}'`. If the folders are the classes, move it elsewhere."
            )


def _classified(root: Folder, classes: Mapping[str, list[Folder]], origin: str) -> Labelled:
    files = [[path for folder in each for path in folder.all_samples()] for each in classes.values()]
    paths = [path for each in files for path in each]
    codes = np.repeat(np.arange(len(files), dtype=INT32), list(map(len, files)))
    names = {id(folder): name for name, folder in root.folders.items()}
    cautions = [
        f"The folders {listed([names[id(folder)] for folder in each])} are taken as one class, {name!r}."
        for name, each in classes.items()
        if len(each) > 1
    ]
    below = {frozenset(map(folded, folder.filled)) for folder in root.filled.values()}
    if len(classes) > 1 and len(below) == 1 and len(below.pop()) > 1:
        cautions.append(
            "All classes have the same subfolders. If those are the classes, give one folder as `data`."
        )
    faults = []
    for folder in root.folders.values():
        strays = (
            [] if folder.has_samples else [each.path / name for each in folder.walk() for name in each.strays]
        )
        if unread := [
            path.name
            for path in strays
            if re.fullmatch(root.medium.unread, path.suffix.lower()) and path.name[0] != "."
        ]:
            faults.append(
                f"{folder.path}: its files, such as {unread[0]!r}, must be saved as {root.medium.formats}"
            )
    return Labelled(
        paths, Labels(origin, codes, paths.__getitem__, tuple(classes), cautions=cautions), faults
    )


def _by_table(
    given: Folder, folders: Mapping[str, list[Folder]], table: Path | None, reading: Mapping[str, Any]
) -> dict[str, tuple[str, Labelled]]:
    if table is None:
        inner = [
            folder for each in folders.values() for top in each for folder in (top, *top.filled.values())
        ]
        found = labels_found(find_tables(given, inner), Index(folders), reading)
    elif is_table(table):
        found = LabelTable(table, Index(folders), reading).read()
    else:
        raise DataError(
            f"{table} is no table. {given.medium.noun.title()}s take their labels from a CSV of file names and labels, "
            "or without `labels` from a folder for each class."
        )
    return {
        split: (_origin(given, folders.get(split, [given])[0]), each)
        for split, each in found.items()
        if split in _ORDER
    }


def _strays(root: Folder, tables: Collection[str] = ()) -> list[str]:
    strays = [name for folder in root.walk() for name in folder.strays if name not in tables]
    # Hidden files come last: a photograph in an unknown format matters more.
    examples = sorted(dict.fromkeys(strays), key=lambda name: name.startswith("."))
    lines = [f"Skipped {len(strays):,} other file(s): {listed(examples, 4)}"] if strays else []
    empty = [name for each in root.walk() for name, below in each.folders.items() if not below.has_samples]
    return lines + (
        [f"Skipped {len(empty):,} folder(s) without {root.medium.noun}s: {listed(empty)}"] if empty else []
    )


def _unused(root: Folder, used: Collection[str]) -> list[str]:
    if not (count := len(root.all_samples()) - len(used)):
        return []
    reason, names = "that have no label or are in a further split", _left_out(root, root, used)
    return [f"Left out {count:,} {root.medium.noun}(s) {reason}: {listed(names, 4)}"]


def _left_out(folder: Folder, root: Folder, used: Collection[str]) -> list[str]:
    """Names the files that are in neither split: a whole folder at a time, where it is all left out."""
    if not any(path in used for path in folder.all_samples()):
        return [f"{folder.path.relative_to(root.path)}/"]
    own = [folder.path / name for name in folder.samples if f"{folder.path}/{name}" not in used]
    names = [str(path.relative_to(root.path)) for path in own]
    return [*(name for below in folder.filled.values() for name in _left_out(below, root, used)), *names]


@dataclass
class Files(ABC):
    """One split's files. Decoding shows which are bad, and only then do their labels go."""

    medium: ClassVar[Medium]
    origin: str
    paths: list[str]
    skips_bad: bool
    skipped: Sequence[str] = ()
    labelled: Labelled | None = None
    # Each sample's file. A bad file has no samples, and a long recording has several.
    kept: Array = field(init=False)

    def __post_init__(self) -> None:
        self.kept = np.arange(len(self.paths))

    def split(self) -> Split:
        return Split("file", self.inputs, self._labels, self.medium.noun)

    def _labels(self) -> list[Labels]:
        if self.labelled is None:
            return []
        labels, kept = self.labelled.labels, self.kept
        values = None if labels.values is None else labels.values[kept]
        return [
            replace(
                labels, stored=labels.stored[kept], values=values, place=lambda row: labels.place(kept[row])
            )
        ]

    @abstractmethod
    def inputs(self, model: Model, preprocessing: Preprocessing) -> Inputs:
        """Decodes the files, and passes the bad ones to `leave_out`."""

    def leave_out(self, bad: Mapping[int, str]) -> list[str]:
        """Returns a line for each bad file, or raises them all together."""
        noun = self.medium.noun
        damaged = [f"{self.paths[number]}: {fault}" for number, fault in bad.items()]
        faults = [*(self.labelled.faults if self.labelled else ()), *damaged]
        if faults and not self.skips_bad:
            lines = [*faults[:_FAULTS_SHOWN], *(["..."] if len(faults) > _FAULTS_SHOWN else [])]
            raise FileError(
                f"{len(faults):,} of {len(self.paths) + len(faults) - len(bad):,} {noun}(s) cannot be used. "
                "Mend or remove them, or leave them out with `skip_bad=True`:"
                + "".join(f"\n  {line}" for line in lines)
            )
        self.kept = np.delete(np.arange(len(self.paths)), list(bad))
        if bad:
            require_few_bad(len(bad), len(self.paths), f"{noun}s in {self.origin}", damaged[0])
        if bad and self.labelled and (labels := self.labelled.labels).names and labels.values is None:
            for code in np.setdiff1d(labels.codes(), labels.codes()[self.kept]):
                raise FileError(
                    f"no {noun} of the class {labels.classes[code]!r} in {self.origin} can be read. "
                    "Mend them, or remove the class."
                )
        return [f"Skipped {fault}" for fault in faults]
