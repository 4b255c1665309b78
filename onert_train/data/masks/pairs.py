"""Pairs images with their masks, by the names of folders and files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onert_train.data.folders.listing import Folder, split_of
from onert_train.data.images.decoding import IMAGE
from onert_train.data.naming import folded
from onert_train.data.tables.label_files import read_class_names
from onert_train.ir.errors import DataError

_MASK = "masks?|labels?|annotations?|annot|ann|gt|groundtruth|truth|trimaps?|segmentations?|segs?|targets?"
_IMAGE = "images?|imgs?|photos?|pictures?|frames?|inputs?|rgb|sat"
_MASK_FOLDER = re.compile(rf"\b(?:train|val|test)?(?:{_MASK})\b")
_IMAGE_FOLDER = re.compile(rf"\b(?:jpeg|png)?(?:{_IMAGE})\b")
_MASK_FILE = re.compile(rf"^(?:{_MASK})[\W_]+|[\W_]+(?:{_MASK}|l)$")
_IMAGE_FILE = re.compile(rf"^(?:{_IMAGE})[\W_]+|[\W_]+(?:{_IMAGE})$|\.(?:jpe?g|png|tiff?|bmp)$")
# Beside the classes, VOC and labelme keep instances and previews.
_UNUSED_FOLDER = re.compile(r"\bsegmentation object\b|\b(?:visualization|npy)\b")
_VOC_LISTS = {"train": "train.txt", "validation": "val.txt"}


class Pair(NamedTuple):
    image: str
    mask: str | None


class _File(NamedTuple):
    path: str
    folders: list[str]  # The words of each that leads to it.
    stem: str
    split: str

    @property
    def role(self) -> str:
        """Goes by the innermost folder that tells."""
        for words in reversed(self.folders):
            if _MASK_FOLDER.search(words) or _IMAGE_FOLDER.search(words):
                return "mask" if _MASK_FOLDER.search(words) else "image"
        return ""

    @property
    def place(self) -> list[str]:
        """Returns what the folders' names say besides the role."""
        return _IMAGE_FOLDER.sub("", _MASK_FOLDER.sub("", " ".join(self.folders))).split()

    @property
    def name(self) -> str:
        return _IMAGE_FILE.sub("", _MASK_FILE.sub("", self.stem))


def find_pairs(root: Path, mask_folder: Path | None) -> tuple[dict[str, list[Pair]], list[str]]:
    """Returns the pairs of each split, and the masks that have no image. There are no splits without a pair."""
    files = _files(root)
    if mask_folder:
        masks, inner = _files(mask_folder), mask_folder.resolve()
        images = [x for x in files if x.role != "mask" and not Path(x.path).resolve().is_relative_to(inner)]
    else:
        masks, images = [x for x in files if x.role == "mask"], [x for x in files if x.role != "mask"]
        if not (masks and images):
            masks = [x for x in files if _MASK_FILE.search(x.stem)]
            images = [x for x in files if not _MASK_FILE.search(x.stem)]
    images = [x for x in images if x.role == "image"] or images

    by_name, namesakes = defaultdict[str, list[_File]](list), defaultdict[str, list[_File]](list)
    for index, side in ((by_name, masks), (namesakes, images)):
        for file in side:
            index[file.name].append(file)
    if by_name.keys().isdisjoint(namesakes):
        return {}, []
    splits: dict[str, list[Pair]] = defaultdict(list)
    listed, unused = _listed(root), dict.fromkeys(mask.path for mask in masks)
    for image in images:
        mask = _mask_of(image, by_name[image.name], namesakes[image.name])
        unused.pop(mask or "", None)
        if split := listed.get(image.stem) if listed else image.split:
            splits[split].append(Pair(image.path, mask))
    return {split: pairs for split, pairs in splits.items() if any(x.mask for x in pairs)}, list(unused)


def _mask_of(image: _File, masks: Sequence[_File], namesakes: Sequence[_File]) -> str | None:
    if len(namesakes) > 1 or len(masks) > 1:
        is_shared = any(other.place != image.place for other in namesakes)
        masks = [x for x in masks if x.place == image.place] or ([] if is_shared else masks)
    if len(masks) > 1 or len(namesakes) > 1:
        masks = [x for x in masks if x.stem == image.stem] or masks
    if len(masks) > 1:
        raise DataError(
            f"{image.path} has several masks, such as {masks[0].path} and {masks[1].path}. "
            "Keep one, or give the folder of the right ones as `labels`."
        )
    return masks[0].path if masks else None


def _files(root: Path) -> list[_File]:
    found = []
    for folder in Folder.read(root, IMAGE).walk():
        parts = folder.path.relative_to(root).parts
        words = [
            " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", x).lower()))
            for x in parts
        ]
        split = next((meaning.split for part in parts if (meaning := split_of(part))), "train")
        if not any(map(_UNUSED_FOLDER.search, words)):
            found += [_File(str(folder.path / x), words, folded(Path(x).stem), split) for x in folder.samples]
    return found


def _listed(root: Path) -> dict[str, str]:
    """Reads the split of each image from Pascal VOC's lists. Most of its images have no mask, and are in none."""
    folder = next(root.glob("**/ImageSets/Segmentation/train.txt"), None)
    paths = {split: folder.with_name(name) for split, name in _VOC_LISTS.items()} if folder else {}
    filled = {split: path for split, path in paths.items() if path.is_file() and path.stat().st_size}
    return {folded(stem): split for split, path in filled.items() for stem in read_class_names(path)}
