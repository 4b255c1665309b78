"""Finds the annotations in a folder, the image that each describes, and the split that it belongs to."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from onert_train.data.annotations import formats
from onert_train.data.annotations.formats import Annotation
from onert_train.data.folders.listing import Folder, split_of
from onert_train.data.images.decoding import IMAGE, is_image
from onert_train.data.naming import listed
from onert_train.files.failures import reading
from onert_train.ir.errors import DataError
from onert_train.ir.progress import tracked

FORMATS = ("voc", "coco", "yolo")
_NAME_FILES = ("classes.txt", "*.names", "_darknet.labels", "labels.txt", "predefined_classes.txt")
_YAML = (".yaml", ".yml")
_LONGEST_LINE = 256
_LEVELS_UP = 2  # From images/train to the data set's own folder.


class Found(NamedTuple):
    splits: dict[str, dict[Path, Annotation]]  # By "train", "validation" or "test", and then by image.
    format: str
    names: Sequence[str]  # The classes in the order that the files number them, if they do.
    missing: Sequence[str]  # A line for each annotation without an image.
    remarks: Sequence[str]


def find_annotations(data: Path, labels: Path | None, format: str) -> Found:
    """Reads a folder, a data.yaml or one file of annotations. `labels` says where else the annotations are."""
    root = _root(data)
    folder = Folder.read(root, IMAGE)
    images = _Images(root, list(map(Path, folder.all_samples())))
    if not images.paths:
        raise DataError(f"{root} holds no images. Give the folder that has both images and annotations.")
    given = labels or (data if data.is_file() and data.suffix.lower() not in _YAML else None)
    files = (
        _files(folder) if given is None else _files(Folder.read(given, IMAGE)) if given.is_dir() else [given]
    )
    # Ultralytics keeps labels/train apart from images/train.
    if given is None and "images" in root.absolute().parts[-_LEVELS_UP:]:
        twin = Path("labels".join(str(root.absolute()).rsplit("images", 1)))
        files += _files(Folder.read(twin, IMAGE)) if twin.is_dir() else []
    config: dict[str, Any] = {}
    names: Sequence[str] = ()
    for name in FORMATS if format == "auto" else (format,):
        if name == "yolo":
            texts = [each for each in files if _is_yolo(each, images)]
            config = _config(data, [*files, *_files(folder)], root) if texts else {}
            names = config.get("names") or (_names(texts, files, root) if texts else ())
            annotations = [formats.read_yolo(each, names) for each in _tracked(texts)]
        else:
            suffix, read = (".xml", formats.read_xml) if name == "voc" else (".json", formats.read_coco)
            chosen = [each for each in files if each.suffix.lower() == suffix]
            # COCO's own folder repeats the people's boxes in person_keypoints_*.json.
            chosen = [each for each in chosen if each.name.startswith("instances_")] or chosen
            annotations = [found for each in _tracked(chosen) for found in read(each)]
        if annotations:
            break
    else:
        raise DataError(
            f"{given or root} holds no boxes as Pascal VOC XML, COCO JSON or YOLO text. Give the folder that has "
            "both images and annotations, or say where the annotations are with `labels`."
        )
    paired, missing = images.pair(annotations)
    remarks = _add_backgrounds(paired, images.paths, name == "yolo")
    members = _listed_in_config(config, root, images) or _listed(files, images)
    splits: dict[str, dict[Path, Annotation]] = defaultdict(dict)
    for image in images.paths:
        if each := paired.get(image):
            split = (
                members.get(image, "") if members else images.split(each) or images.split_at(image) or "train"
            )
            splits[split][image] = each
    if unlisted := splits.pop("", None):
        remarks.append(f"Left out {len(unlisted):,} image(s) that are in no split's list: {_some(unlisted)}")
    return Found(dict(splits), name, names, missing, remarks)


def _tracked(files: Sequence[Path]) -> Iterable[Path]:
    return tracked(files, "reading annotations", len(files))


def _root(data: Path) -> Path:
    if data.is_dir():
        return data
    if is_image(data.name):
        raise DataError(f"{data} is one image. Give the folder that has both images and annotations.")
    stated = formats.read_yaml(data).get("path") if data.suffix.lower() in _YAML else None
    root = data.parent / stated if stated and (data.parent / stated).is_dir() else data.parent
    return (
        root if Folder.read(root, IMAGE).has_samples else root.resolve().parent
    )  # From annotations/ to beside it.


def _files(folder: Folder) -> list[Path]:
    paths = (each.path / name for each in folder.walk() for name in each.strays if not name.startswith("."))
    return [path for path in paths if path.is_file()]


def _some(paths: Iterable[Path]) -> str:
    return listed([path.name for path in paths], 4)


def _key(name: str) -> str:
    name = PurePosixPath(name.replace("\\", "/")).name
    return unicodedata.normalize("NFC", name.rpartition(".")[0] if is_image(name) else name).casefold()


class _Images:
    """Finds images by name. Of several with one name, the best is that whose path is most like the annotation's."""

    def __init__(self, root: Path, paths: list[Path]) -> None:
        self.root, self.paths = root, paths
        self.named: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            self.named[_key(path.name)].append(path)

    def split_at(self, path: Path, *more: str) -> str:
        parts = path.parent.relative_to(self.root).parts if path.is_relative_to(self.root) else ()
        return next((found.split for part in (*more, *parts[::-1]) if (found := split_of(part))), "")

    def split(self, annotation: Annotation) -> str:
        return self.split_at(annotation.file, *([annotation.file.stem] if annotation.is_shared else []))

    def best(self, key: str, name: str, file: Path, split: str) -> list[Path]:
        wanted = name.replace("\\", "/").casefold().split("/")[::-1]

        def likeness(path: Path) -> tuple[int, ...]:
            shared = len(os.path.commonprefix([wanted, [part.casefold() for part in path.parts[::-1]]]))  # noqa: RUF071
            near = len({*path.parent.parts} & {*file.parent.parts})
            is_photo = any("image" in part.lower() for part in path.parts[-3:-1])  # Not a mask of that name.
            return (
                shared if shared > 1 else 0,
                self.split_at(path) == split,
                shared,
                near,
                is_photo,
                -len(path.parts),
            )

        paths = self.named.get(key, [])
        if len(paths) < 2:
            return paths
        most = max(map(likeness, paths))
        return [path for path in paths if likeness(path) == most]

    def pair(self, annotations: Iterable[Annotation]) -> tuple[dict[Path, Annotation], list[str]]:
        paired: dict[Path, Annotation] = {}
        missing = []
        for each in annotations:
            # Files get renamed in pairs, while the name inside stays.
            keys = [_key(each.image)] if each.is_shared else [_key(each.file.stem), _key(each.image)]
            key, split = next((key for key in keys if key in self.named), ""), self.split(each)
            paths = self.best(key, each.image, each.file, split)
            if len(paths) > 1:
                raise DataError(
                    f"{each.place} could describe {paths[0]} or {paths[1]}. Rename or remove one."
                )
            other = paired.get(paths[0]) if paths else None
            if not paths or (key != keys[0] and other):
                missing.append(f"{each.place}: its image is not in {self.root}")
            elif other and not (other.classes == each.classes and np.array_equal(other.boxes, each.boxes)):
                raise DataError(
                    f"{other.place} and {each.place} both describe {paths[0]}. Remove one, add the image that it "
                    "is meant for, or choose the annotations with `labels`."
                )
            elif not other or not self.split(
                other
            ):  # A file of all images may lie beside one for each split.
                paired[paths[0]] = each
        return paired, missing


def _is_yolo(path: Path, images: _Images) -> bool:
    """Tells a file of boxes, whose image may be missing, from lists and notes."""
    if path.suffix.lower() != ".txt" or path.name.lower() in _NAME_FILES:
        return False
    if _key(path.stem) in images.named:
        return True
    with reading(path), path.open("rb") as file:
        words = file.readline(_LONGEST_LINE).split()
    return len(words) == 5 and all(word.replace(b".", b"", 1).isdigit() for word in words)


def _above(root: Path) -> list[Path]:
    """Returns the folders in which a data set's own files are, if `root` is only a split of it."""
    root, found = root.absolute(), list[Path]()
    while len(found) < _LEVELS_UP and (split_of(root.name) or root.name == "images"):
        found.append(root := root.parent)
    return found


def _config(data: Path, files: Sequence[Path], root: Path) -> dict[str, Any]:
    inside = [each for each in (data, *files) if each.suffix.lower() in _YAML]
    for path in [*inside, *(each for folder in _above(root) for each in sorted(folder.glob("*.y*ml")))]:
        if config := formats.read_yaml(path):
            return config if path in inside else {"names": config["names"]}
    return {}


def _names(texts: Sequence[Path], files: Sequence[Path], root: Path) -> list[str]:
    folders = dict.fromkeys([*(each.parent for each in (*texts, *files)), root, *_above(root)])
    for pattern in _NAME_FILES:
        lists = {path: formats.read_lines(path) for folder in folders for path in folder.glob(pattern)}
        if lists:
            longest = max(lists, key=lambda path: len(lists[path]))
            for path, names in lists.items():
                if names != lists[longest][: len(names)]:
                    raise DataError(f"{path} and {longest} number the classes differently. Label all alike.")
            return lists[longest]
    return []


def _add_backgrounds(paired: dict[Path, Annotation], images: Sequence[Path], is_yolo: bool) -> list[str]:
    """Follows YOLO's rule that an image without a file has no objects, except in a folder mostly unlabelled."""
    bare, labelled = [path for path in images if path not in paired], Counter(path.parent for path in paired)
    lacking = Counter(path.parent for path in bare)
    empty = [path for path in bare if is_yolo and lacking[path.parent] <= labelled[path.parent]]
    paired |= {path: Annotation(path, "", None, (), np.empty((0, 4))) for path in empty}
    rest = [path for path in bare if path not in paired]
    lines = (
        [f"Took {len(empty):,} image(s) without a .txt to show no objects: {_some(empty)}"] if empty else []
    )
    return lines + ([f"Left out {len(rest):,} image(s) without annotations: {_some(rest)}"] if rest else [])


def _in_list(path: Path, split: str, images: _Images) -> list[Path]:
    return [
        found for line in formats.read_lines(path) for found in images.best(_key(line), line, path, split)
    ]


def _listed(files: Sequence[Path], images: _Images) -> dict[Path, str]:
    """Reads lists such as ImageSets/Main/train.txt. A list for each class, as in cat_train.txt, is not one."""
    lists = [
        (path, found.split)
        for path in files
        if path.suffix == ".txt" and (found := split_of(path.stem)) and not found.family
        if _key(path.stem) not in images.named
    ]
    lists = [each for each in lists if each[0].parent.name == "Main"] or lists
    # trainval.txt holds the validation images too, so the held-out lists have the last word.
    lists.sort(key=lambda each: ("train", "unlabelled", "test", "validation").index(each[1]))
    members = {image: split for path, split in lists for image in _in_list(path, split, images)}
    return members if len(set(members.values())) > 1 else {}


def _listed_in_config(config: dict[str, Any], root: Path, images: _Images) -> dict[Path, str]:
    members: dict[Path, str] = {}
    # Where `val` repeats `train`, as in small examples, nothing is held out.
    for key, split in (("test", "test"), ("val", "validation"), ("train", "train")):
        entries = config.get(key) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            # The start of the path is often another machine's, or Roboflow's stray "../".
            parts = PurePosixPath(str(entry).replace("\\", "/").lstrip("/")).parts
            ends = (root.joinpath(*parts[at:]) for at in range(len(parts)) if ".." not in parts[at:])
            if path := next((each for each in ends if each.exists()), None):
                inside = (each for each in images.paths if each.is_relative_to(path))
                members |= dict.fromkeys(inside if path.is_dir() else _in_list(path, split, images), split)
    return members if "train" in members.values() else {}
