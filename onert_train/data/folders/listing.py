"""Lists a folder of images or sounds, and tells which of its subfolders are splits and which are classes."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from onert_train.data.naming import SPLITS, folded, listed, natural_order
from onert_train.files.failures import reading
from onert_train.ir.errors import DataError, FileError

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__", "lost+found", "$RECYCLE.BIN")
_MAX_DEPTH = 64
_MAX_VISITS = 100  # Links among folders multiply the ways to reach one.
_SPLITS: dict[str, str] = {
    **SPLITS,
    **dict.fromkeys(("trainval", "trn"), "train"),
    **dict.fromkeys(("dev", "eval", "evaluation", "holdout", "heldout", "validate"), "validation"),
    "tests": "test",
    **dict.fromkeys(("pred", "predict", "prediction", "predictions", "inference"), "unlabelled"),
    **dict.fromkeys(("unlabelled", "unlabeled"), "unlabelled"),
}
_FILLERS = r"(?:set|data|dataset|images?|imgs?|audio|wavs?|dir|folder|split)"
_NO_CLASS = re.compile(r"(?:(?:jpeg)?images|imgs|audio|wavs?|clips|recordings)(?:part)?")


class Medium(NamedTuple):
    """The files that are samples."""

    noun: str
    is_sample: Callable[[str], bool]  # By its name.
    unread: str  # A pattern of the suffixes that are not read. A folder of nothing else is a class that would be lost.
    formats: str  # To save those in.


@dataclass
class Folder:
    """The files of one medium in a folder and below it, in natural order."""

    path: Path
    medium: Medium
    samples: list[str] = field(default_factory=list)
    folders: dict[str, Folder] = field(default_factory=dict)
    strays: list[str] = field(default_factory=list)

    @staticmethod
    def read(path: Path, medium: Medium) -> Folder:
        return Folder._read(path, (path.resolve(),), Counter(), medium)

    @staticmethod
    def _read(path: Path, trail: tuple[Path, ...], visits: Counter[Path], medium: Medium) -> Folder:
        """Lists a folder. `trail` has the real paths of the folders that lead here, and this one's last."""
        visits[trail[-1]] += 1
        if visits[trail[-1]] > _MAX_VISITS:
            raise FileError(f"links lead to {trail[-1]} in more than {_MAX_VISITS} ways. Remove those links.")
        if len(trail) > _MAX_DEPTH:
            raise FileError(f"{path} lies more than {_MAX_DEPTH} folders deep. Move its files further up.")
        folder = Folder(path, medium)
        with reading(path), os.scandir(path) as listing:
            entries = [(entry.name, *_kind(entry)) for entry in listing]
        for name, is_folder, is_file in sorted(entries, key=lambda entry: natural_order(entry[0])):
            is_wanted = not name.startswith(".") and name not in _SYSTEM_FOLDERS
            real = (path / name).resolve() if is_wanted and is_folder else None
            if real and not any(above.is_relative_to(real) for above in trail):
                folder.folders[name] = Folder._read(path / name, (*trail, real), visits, medium)
            elif is_wanted and medium.is_sample(name) and (is_file or not os.path.exists(path / name)):  # noqa: PTH110
                folder.samples.append(name)
            else:
                folder.strays.append(name)
        return folder

    @property
    def has_samples(self) -> bool:
        return bool(self.samples or self.filled)

    @cached_property
    def filled(self) -> dict[str, Folder]:
        return {name: folder for name, folder in self.folders.items() if folder.has_samples}

    def walk(self) -> list[Folder]:
        return [self, *(below for folder in self.folders.values() for below in folder.walk())]

    def all_samples(self) -> list[str]:
        return [f"{folder.path}{os.sep}{name}" for folder in self.walk() for name in folder.samples]

    def unwrapped(self, classes: Collection[str] = ()) -> Folder:
        """Steps into lone folders, such as unzipping adds, down to one with several. A known class is not lone."""
        folder, above = self, self
        while len(folder.filled) == 1:
            [(name, below)] = folder.filled.items()
            if folded(name) in classes:
                return folder
            # Where the lone folders end in one class, its split is the place to stop.
            above = below if below.filled and split_of(name) else above
            folder = below
        return folder if folder.filled else above


def _kind(entry: os.DirEntry[str]) -> tuple[bool, bool]:
    """Tells whether it is a folder, and whether a regular file. A link to itself is neither."""
    try:
        return entry.is_dir(), entry.is_file()
    except OSError:
        return False, False


class SplitFolder(NamedTuple):
    split: str  # "train", "validation", "test" or "unlabelled".
    family: str  # The other words, which pair `seg_train` with `seg_test` and not `freight_train` with `test_tube`.


def split_of(name: str) -> SplitFolder | None:
    words = re.findall(r"t10k|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    words = [stem for word in words if (stem := re.sub(f"{_FILLERS}$", "", word))]
    splits = [_SPLITS[word] for word in words if word in _SPLITS]
    family = " ".join(word for word in words if word not in _SPLITS)
    return SplitFolder(splits[0], family) if splits else None


def splits(root: Folder) -> dict[str, list[Folder]]:
    """Returns the folders of each split, from the outermost that has several. Without splits, it is all "train"."""
    root = root.unwrapped()
    root = _splits_first(root) or root
    named = {name: meaning for name in root.filled if (meaning := split_of(name))}
    others = [name for name in root.filled if name not in named]
    families = Counter(family for _, family in set(named.values()))
    paired = {name: meaning for name, meaning in named.items() if families[meaning.family] > 1}
    trains = [name for name, meaning in named.items() if meaning.split == "train"]
    if not paired:
        # Beside "bus" and "car", "train" is a class. So is "freight_train" beside "bullet_train".
        if len(trains) != 1 or not _classes_of(root.filled[trains[0]]):
            return _with_nested_split(root)
        if others and folded(trains[0]) == "train":
            _refuse_twin(root, trains[0], others)
            return _with_nested_split(root)
        if others and named[trains[0]].family:
            return _with_nested_split(root)
    # Beside flat folders of other names, flat "training" and "testing" may as well be classes.
    elif len(others) > len(named) and not any(root.filled[name].filled for name in named):
        return {"train": [root]}
    found: dict[str, list[Folder]] = {}
    for name, (split, _) in sorted(named.items(), key=lambda item: (item[0] not in paired, item[1].family)):
        found.setdefault(split, []).append(root.filled[name])
    if len(rivals := [name for name in trains if name in paired]) > 1:
        raise DataError(
            f"{root.path} has several folders to train on, {listed(rivals)}. Give one of them as `data`, "
            f"or gather their {root.medium.noun}s in one, with a folder for each class."
        )
    return found


def _classes_of(folder: Folder) -> set[str]:
    return set(map(folded, folder.unwrapped().filled))


def _splits_first(root: Folder) -> Folder | None:
    """Rearranges `cat/train` and `cat/test` as `train/cat` and `test/cat`."""
    turned: dict[str, dict[str, Folder]] = {}
    for name, folder in root.filled.items():
        meanings = [split_of(below) for below in folder.filled]
        kinds = [meaning.split for meaning in meanings if meaning]
        if folder.samples or len(set(kinds)) < len(meanings) or "train" not in kinds:
            return None
        for kind, below in zip(kinds, folder.filled.values(), strict=True):
            turned.setdefault(kind, {})[name] = below
    if len(turned) < 2 or len(root.filled) < 2:
        return None
    turned["train"] |= {name: folder for name, folder in root.folders.items() if not folder.has_samples}
    parts = {
        kind: Folder(root.path / "*" / kind, folders=classes, medium=root.medium)
        for kind, classes in turned.items()
    }
    return Folder(root.path, folders=parts, medium=root.medium)


def _refuse_twin(root: Folder, train: str, others: Iterable[str]) -> None:
    classes = _classes_of(root.filled[train])
    for name in others:
        if len(classes & _classes_of(root.filled[name])) > 1:
            raise DataError(
                f"{root.path / train} and {root.path / name} have the same subfolders. If those are the classes, "
                f"give `data='{root.path / train}'` and `validation='{root.path / name}'`. If {train!r} is a class, "
                "rename its folder, as to 'trains'."
            )


def _with_nested_split(root: Folder) -> dict[str, list[Folder]]:
    """Sets apart a folder that holds its siblings' classes again: held-out files, or an archive's second copy."""
    keys = set(map(folded, root.filled))
    nested = {
        name: folder
        for name, folder in root.filled.items()
        if len((keys - {folded(name)}) & _classes_of(folder)) > (0 if split_of(name) else 1)
    }
    if not nested or len(root.filled) - len(nested) < 2:
        return {"train": [root]}
    rest = {name: folder for name, folder in root.folders.items() if name not in nested}
    found = {"train": [Folder(root.path, root.medium, root.samples, rest, root.strays)]}
    for name, folder in nested.items():
        found.setdefault(meaning.split if (meaning := split_of(name)) else "unlabelled", []).append(folder)
    return found


def are_classes(names: Collection[str]) -> bool:
    """Tells whether folders of these names can be classes. `images` beside `masks`, or `images_part_1`, is none."""
    return bool(names) and not any(
        _NO_CLASS.fullmatch(re.sub(r"[\W\d_]", "", name.lower())) for name in names
    )


def class_folders(root: Folder, known: Iterable[str] = ()) -> dict[str, list[Folder]]:
    """Groups the subfolders by class, under the `known` spelling or else the one that has the most files."""
    spellings = {folded(name): name for name in known}
    groups: dict[str, list[Folder]] = {}
    for name, folder in sorted(root.filled.items(), key=lambda item: -len(item[1].all_samples())):
        # macOS spells é as two characters, and a class must keep its name from machine to machine.
        spelling = spellings.setdefault(folded(name), unicodedata.normalize("NFC", name))
        groups.setdefault(spelling, []).append(folder)
    return {name: groups[name] for name in sorted(groups, key=natural_order)}
