"""Gives images their labels, from folders or a table, and fits them to a model's input."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import isqrt, prod
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.images.decoding import Decoding, is_image, read_images
from onert_train.data.images.folders import Folder, are_classes, class_folders, splits
from onert_train.data.images.labels import Index, Labelled, LabelTable, find_tables, is_telling, labels_found
from onert_train.data.kinds import Inputs, Request, Split, Splits, require_one_input
from onert_train.data.matching import sized_for, tensor_specs
from onert_train.data.naming import folded, listed, require_few_bad
from onert_train.data.preprocessing import Preprocessing, setting, several, text, whole
from onert_train.data.tables import is_table
from onert_train.data.view import ImageLayout, SampleView
from onert_train.ir import INT32, Array, Shape
from onert_train.ir.errors import DataError, Error, FileError, OptionError
from onert_train.ir.types import UNKNOWN, fits, shown
from onert_train.model.model import Model

_ORDER = ("train", "validation", "test")
# Images and videos that are not read. A folder of nothing else is a class that would be lost.
_UNREAD = re.compile(
    r"|\.(dng|cr2|cr3|nef|arw|raf|orf|rw2|raw|jxl|jp2|j2k|svg|psd|tga|ico|pcx|exr|hdr|dcm|fits|mov|mp4|avi|mkv)"
)
RESIZES = ("stretch", "crop", "pad")
CHANNEL_ORDERS = ("rgb", "bgr")
_LARGEST_SIDE = 1 << 14
_FAULTS_SHOWN = 10
_MOST_SENSOR_BITS = 14


class ImageOptions(TypedDict, total=False):
    resize: str | None
    size: int | Sequence[int] | None
    channel_order: str | None
    bit_depth: int | None


def _size(value: Any) -> tuple[int, int]:
    sides = several(partial(whole, 1, _LARGEST_SIDE), value)
    height, width = sides * 2 if len(sides) == 1 else sides
    return height, width


@dataclass(frozen=True)
class ImagePreprocessing(Preprocessing):
    resize: str | None = setting(partial(text, choices=RESIZES), f"one of {', '.join(RESIZES)}")
    size: tuple[int, int] | None = setting(
        _size, f"a side, or a height and a width, from 1 to {_LARGEST_SIDE}"
    )
    channels: int | None = setting(partial(whole, 1, _LARGEST_SIDE), "a whole number")
    channel_order: str | None = setting(partial(text, choices=CHANNEL_ORDERS), " or ".join(CHANNEL_ORDERS))
    bit_depth: int | None = setting(partial(whole, 8, 16), "a whole number from 8 to 16")  # Of 16-bit images.


def open_images(request: Request) -> Splits | None:
    """Opens one image, or a folder that holds any."""
    path, labels, reading = request.data, request.labels, request.reading
    skips = bool(reading.get("skip_bad"))
    if not isinstance(path, Path):
        return None
    if path.is_file() and is_image(path.name):
        if request.has_labels:
            raise DataError(f"{path} is one image. Give a folder that has a folder of images for each class.")
        return _Images(path.name, [str(path)], skips).split(), None
    if not (path.is_dir() and (images := Folder.read(path)).has_images):
        return None
    if not request.has_labels:
        return _Images(_origin(images, images), images.all_images(), skips, _strays(images)).split(), None
    folders = splits(images)
    first = next((folders[split][0] for split in _ORDER if split in folders), images).unwrapped()
    has_classes = labels is None and are_classes(first.filled)
    if has_classes and len(first.filled) > 1:
        found = _by_folder(images, folders)
        _refuse_other_labels(images, folders, found)
    else:
        found = _by_table(images, folders, labels, reading)
        found = found or (_by_folder(images, folders) if has_classes else {})
    if not found:
        example = first.path / "cat" / Path(first.all_images()[0]).name
        raise DataError(
            f"the images in {first.path} have no classes. Put each class in a folder of its name, as in {example}, "
            "or give a table of file names and labels with `labels`."
        )
    chosen = [found[split] for split in _ORDER if split in found][: 2 if "train" in found else 1]
    skipped = _strays(images, {each.labels.origin for _, each in found.values()})
    skipped += _unused(images, {path for _, each in chosen for path in each.paths})
    main, *held_out = (
        _Images(origin, each.paths, skips, skipped if each is chosen[0][1] else [], each).split()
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
            # Test images without labels lie in no folder, or in one such as `unknown`.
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
                f"{table} gives several labels to the images of one folder. To use its labels, add `labels='{table}'`. "
                "If the folders are the classes, move it elsewhere."
            )


def _classified(root: Folder, classes: Mapping[str, list[Folder]], origin: str) -> Labelled:
    images = [[path for folder in each for path in folder.all_images()] for each in classes.values()]
    paths = [path for each in images for path in each]
    codes = np.repeat(np.arange(len(images), dtype=INT32), list(map(len, images)))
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
        files = (
            [] if folder.has_images else [each.path / name for each in folder.walk() for name in each.strays]
        )
        if unread := [
            path.name for path in files if _UNREAD.fullmatch(path.suffix.lower()) and path.name[0] != "."
        ]:
            faults.append(f"{folder.path}: its files, such as {unread[0]!r}, must be saved as JPEG or PNG")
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
            f"{table} is no table. Images take their labels from a CSV of file names and labels, "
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
    empty = [name for each in root.walk() for name, below in each.folders.items() if not below.has_images]
    return lines + ([f"Skipped {len(empty):,} folder(s) without images: {listed(empty)}"] if empty else [])


def _unused(root: Folder, used: Collection[str]) -> list[str]:
    """Names the images that are in neither split: a whole folder at a time, where it is all left out."""

    def left_out(folder: Folder) -> list[str]:
        if not any(path in used for path in folder.all_images()):
            return [f"{folder.path.relative_to(root.path)}/"]
        own = [folder.path / name for name in folder.images if f"{folder.path}/{name}" not in used]
        names = [str(path.relative_to(root.path)) for path in own]
        return [*(name for below in folder.filled.values() for name in left_out(below)), *names]

    count = len(root.all_images()) - len(used)
    reason = "that have no label or are in a further split"
    return [f"Left out {count:,} image(s) {reason}: {listed(left_out(root), 4)}"] if count else []


@dataclass
class _Images:
    """One split's images. Decoding shows which are bad, and only then do their labels go."""

    origin: str
    paths: list[str]
    skips_bad: bool
    skipped: Sequence[str] = ()
    labelled: Labelled | None = None
    _bad: Collection[int] = field(default=(), init=False)

    def split(self) -> Split:
        return Split("file", self._inputs, self._labels)

    def _kept(self) -> Array:
        return np.delete(np.arange(len(self.paths)), list(self._bad))

    def _labels(self) -> list[Labels]:
        if self.labelled is None:
            return []
        labels, kept = self.labelled.labels, self._kept()
        values = None if labels.values is None else labels.values[kept]
        return [
            replace(
                labels, stored=labels.stored[kept], values=values, place=lambda row: labels.place(kept[row])
            )
        ]

    def _inputs(self, model: Model, preprocessing: Preprocessing) -> Inputs:
        asked = ImagePreprocessing.of(preprocessing)
        require_one_input(model, "images")
        pattern = model.input_types[0].shape[1:]
        layout = _layout(
            pattern if UNKNOWN in pattern else tensor_specs(model, "x")[0].sample_shape, asked.size
        )
        shape = (
            layout.shape if fits(layout.shape, pattern) else tuple(size for size in layout.shape if size != 1)
        )
        [tensor] = tensor_specs(sized_for(model, [(len(self.paths), *shape)]), "x")
        resize, order = asked.resize or "stretch", asked.channel_order if layout.channels == 3 else None
        used = replace(
            asked, resize=resize, size=layout[:2], channels=layout.channels, channel_order=order, others={}
        )
        quantization = tensor.quantization
        if (
            quantization
            and quantization.dtype.itemsize == quantization.scale.size == 1
            and not asked.has_scaling
        ):
            # The converter spread the input's 256 levels over the range that it saw, as the pixels are.
            scale, lowest = quantization.scale.item(), np.iinfo(quantization.dtype).min
            used = replace(used, scale=scale, offset=(lowest - quantization.zero_point.item()) * scale)
        keeps_values = not asked.bit_depth and _is_for_16_bits(asked)
        decoding = Decoding(
            layout, resize, order == "bgr", asked.bit_depth, keeps_values, tensor.dtype.kind == "f"
        )
        stored, found = read_images(self.paths, decoding, self.origin)
        skipped = [*self.skipped, *self._left_out(found.faults)]
        if found.peak is not None and not (used.bit_depth or keeps_values):
            used = replace(used, bit_depth=_bit_depth(found.peak, self.origin))
        x = SampleView(stored, self.origin, tensor.dtype, tensor.sample_shape)
        if tensor.dtype == np.int8:
            x = replace(x, offset=-128)
        kept, labelled = self._kept(), self.labelled
        on_black = f"{found.on_black:,} image(s) are white on a transparent ground, and so are laid on black."
        return Inputs(
            [x],
            used,
            lambda row: self.paths[kept[row]],
            f"{len(x):,} {'16-bit ' * (found.peak is not None)}image{'s' * (len(x) != 1)}",
            [on_black] if found.on_black else [],
            skipped,
            groups=None if labelled is None or labelled.groups is None else labelled.groups[kept],
        )

    def _left_out(self, bad: Mapping[int, str]) -> list[str]:
        """Returns a line for each bad file, or raises them all together."""
        damaged = [f"{self.paths[number]}: {fault}" for number, fault in bad.items()]
        faults = [*(self.labelled.faults if self.labelled else ()), *damaged]
        if faults and not self.skips_bad:
            lines = [*faults[:_FAULTS_SHOWN], *(["..."] if len(faults) > _FAULTS_SHOWN else [])]
            raise FileError(
                f"{len(faults):,} of {len(self.paths) + len(faults) - len(bad):,} image(s) cannot be used. Mend or "
                "remove them, or leave them out with `skip_bad=True`:"
                + "".join(f"\n  {line}" for line in lines)
            )
        self._bad = bad.keys()
        if bad:
            require_few_bad(len(bad), len(self.paths), f"images in {self.origin}", damaged[0])
        if bad and self.labelled and (labels := self.labelled.labels).names and labels.values is None:
            for code in np.setdiff1d(labels.codes(), labels.codes()[self._kept()]):
                raise FileError(
                    f"no image of the class {labels.classes[code]!r} in {self.origin} can be read. "
                    "Mend them, or remove the class."
                )
        return [f"Skipped {fault}" for fault in faults]


def _is_for_16_bits(asked: Preprocessing) -> bool:
    """Tells whether the scaling is written for a sensor's own values: it takes one far above 255 to give 1."""
    top = (max(asked.std or [1]) + max(asked.mean or [0]) - (asked.offset or 0)) / (asked.scale or 1)
    return top > 2 * 255


def _bit_depth(peak: int, origin: str) -> int:
    if (bits := peak.bit_length()) <= _MOST_SENSOR_BITS:
        raise DataError(
            f"the 16-bit images in {origin} reach only {peak:,} of 65,535, and do not say which value is white. "
            f"Give the camera's depth, such as `bit_depth={max(8, bits + bits % 2)}`, "
            "or `bit_depth=16` if they are just dark."
        )
    return 16


def _layout(sample: Shape, size: tuple[int, int] | None) -> ImageLayout:
    if len(sample) == 1 and sample[0] != UNKNOWN:
        height, width = size or (isqrt(sample[0]),) * 2
        if height * width != prod(sample):
            raise DataError(
                f"the model takes a flat row of {sample[0]:,} values, which is no grey image of {height}x{width}. "
                "Give a grey one's `size`. For colour, the order of the values is unknown: save an .npz."
            )
        return ImageLayout(height, width, 1)
    layout = ImageLayout.of(sample)
    if layout is None:
        raise DataError(
            f"the model takes samples of shape {shown(sample)}, which are not images with 1 or 3 channels. "
            "Save arrays of that shape in an .npz."
        )
    if size is None and UNKNOWN in layout[:2]:
        raise OptionError("the model leaves the size of its images open. Give one, as in `size=224`.")
    if size is not None and not fits(size, layout[:2]):
        raise OptionError(
            f"the model takes images of height and width {shown(layout[:2])}, not {shown(size)}. "
            "Leave out `size`, or give that size."
        )
    return layout._replace(height=size[0], width=size[1]) if size else layout
