"""Finds images and their classes in folders, and fits them to a model's input."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import isqrt, prod
from pathlib import Path
from typing import Any

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.images import is_image, read_images
from onert_train.data.layout import Layout
from onert_train.data.matching import ports, sized_for
from onert_train.data.naming import PARTS, listed, natural_order
from onert_train.data.part import Inputs, Part, require_one_input
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.view import SampleView
from onert_train.ir import INT32, Shape
from onert_train.ir.errors import DataError, FileError, OptionError
from onert_train.ir.model import Model
from onert_train.ir.types import UNKNOWN, fits, shown

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__", "lost+found")
_MAX_DEPTH = 64
_MAX_VISITS = 100  # Links among folders multiply the ways to reach one.


@dataclass
class Folder:
    """The images in a folder and below it, in natural order."""

    path: Path
    images: list[str] = field(default_factory=list)
    folders: dict[str, Folder] = field(default_factory=dict)
    strays: list[str] = field(default_factory=list)

    @staticmethod
    def read(path: Path) -> Folder:
        return Folder._read(path, (path.resolve(),), Counter())

    @staticmethod
    def _read(path: Path, trail: tuple[Path, ...], visits: Counter[Path]) -> Folder:
        """`trail` has the real paths of the folders that lead here, and this one's last."""
        import unicodedata

        visits[trail[-1]] += 1
        if visits[trail[-1]] > _MAX_VISITS:
            raise FileError(f"links lead to {trail[-1]} in more than {_MAX_VISITS} ways. Remove those links.")
        if len(trail) > _MAX_DEPTH:
            raise FileError(f"{path} lies more than {_MAX_DEPTH} folders deep. Move its images further up.")
        folder = Folder(path)
        try:
            with os.scandir(path) as listing:
                entries = [(entry.name, *_kind(entry)) for entry in listing]
        except OSError as error:
            raise FileError(f"cannot list {path}: {error.strerror}") from None
        for name, is_folder, is_file in sorted(entries, key=lambda entry: natural_order(entry[0])):
            is_wanted = not name.startswith(".") and name not in _SYSTEM_FOLDERS
            real = (path / name).resolve() if is_wanted and is_folder else None
            if real and not any(above.is_relative_to(real) for above in trail):
                # macOS spells é as two characters, and a class must keep its name from machine to machine.
                plain = unicodedata.normalize("NFC", name)
                below = Folder._read(path / name, (*trail, real), visits)
                folder.folders[name if plain in folder.folders else plain] = below
            elif is_wanted and is_image(name) and (is_file or not os.path.exists(path / name)):  # noqa: PTH110
                folder.images.append(name)
            else:
                folder.strays.append(name)
        return folder

    @property
    def has_images(self) -> bool:
        return bool(self.images or self.filled)

    @property
    def filled(self) -> dict[str, Folder]:
        return {name: folder for name, folder in self.folders.items() if folder.has_images}

    def walk(self) -> list[Folder]:
        return [self, *(below for folder in self.folders.values() for below in folder.walk())]

    def all_images(self) -> list[str]:
        return [f"{folder.path}{os.sep}{name}" for folder in self.walk() for name in folder.images]


def _kind(entry: os.DirEntry[str]) -> tuple[bool, bool]:
    """Whether it is a folder, and whether a regular file. A link to itself is neither."""
    try:
        return entry.is_dir(), entry.is_file()
    except OSError:
        return False, False


def find(path: Path) -> Folder | Path | None:
    """The image at `path`, or the folder if it holds any."""
    if not path.is_dir():
        return path if is_image(path.name) and path.is_file() else None
    folder = Folder.read(path)
    return folder if folder.has_images else None


def parts(
    images: Folder | Path, labels: Path | None, has_labels: bool, reading: Mapping[str, Any]
) -> tuple[Part, Part | None]:
    """The training images, and the held-out ones that come with them."""
    if not has_labels:
        return unlabelled_part(images), None
    if labels is not None or isinstance(images, Path):
        raise DataError(
            "images take their classes from folders: put each class in a folder of its name, "
            "and give the folder above those, without --labels."
        )
    return labelled_parts(images)


def labelled_parts(root: Folder) -> tuple[Part, Part | None]:
    """The part to train on, and the one to measure on."""
    named = [(PARTS.get(name.lower()), folder) for name, folder in root.filled.items()]
    parts = {part: folder for part, folder in reversed(named) if part and folder.filled}
    # Beside "bus" and "car", "train" is a class.
    if not parts or sum(bool(part) for part, _ in named) < min(2, len(named)):
        return _by_class(root), None
    first, *others = [parts[part] for part in ("train", "validation", "test") if part in parts]
    return _by_class(first), _by_class(others[0]) if others and "train" in parts else None


def unlabelled_part(root: Folder | Path) -> Part:
    """One image, or all those in a folder and below it."""
    if isinstance(root, Path):
        return Part("file", partial(_inputs, root, [str(root)], []), list)
    return Part("file", partial(_inputs, root.path, root.all_images(), _skipped(root)), list)


def _by_class(root: Folder) -> Part:
    images = {name: folder.all_images() for name, folder in root.filled.items()}
    if not images:
        raise DataError(
            f"the images in {root.path} have no classes. Put each class in a folder of its name, "
            f"as in {root.path / 'cat' / root.images[0]}."
        )
    paths = [path for each in images.values() for path in each]
    cautions = _skipped(root)
    if root.images:
        cautions.append(
            f"Skipped {len(root.images):,} image(s) in no class's folder: {listed(root.images, 3)}"
        )
    if empty := [name for name in root.folders if name not in images]:
        cautions.append(f"Skipped {len(empty):,} folder(s) without images: {listed(empty)}")
    labels = Labels(str(root.path), _codes(images), paths.__getitem__, tuple(images))
    return Part("file", partial(_inputs, root.path, paths, cautions), lambda: [labels])


def _codes(images: Mapping[str, list[str]]) -> np.typing.NDArray[np.int32]:
    return np.repeat(np.arange(len(images), dtype=INT32), [len(each) for each in images.values()])


def _skipped(root: Folder) -> list[str]:
    strays = [name for folder in root.walk() for name in folder.strays]
    # Hidden files come last: a photograph in an unknown format matters more.
    examples = sorted(dict.fromkeys(strays), key=lambda name: name.startswith("."))
    return [f"Skipped {len(strays):,} other file(s): {listed(examples, 4)}"] if strays else []


def _inputs(root: Path, paths: list[str], cautions: list[str], model: Model, asked: Preprocessing) -> Inputs:
    require_one_input(model, "images")
    pattern = model.input_types[0].shape[1:]
    layout = _layout(pattern if UNKNOWN in pattern else ports(model, "x")[0].sample_shape, asked.size)
    shape = layout.shape if fits(layout.shape, pattern) else tuple(size for size in layout.shape if size != 1)
    [tensor] = ports(sized_for(model, [(len(paths), *shape)]), "x")
    used = Preprocessing(
        asked.resize or "stretch",
        layout[:2],
        layout.channels,
        asked.channel_order,
        asked.scale,
        asked.offset,
        asked.mean,
        asked.std,
    )
    quantization = tensor.quantization
    if quantization and quantization.dtype.itemsize == quantization.scale.size == 1 and not asked.has_scaling:
        # The converter spread the input's 256 levels over the range that it saw, as the pixels are.
        scale, lowest = quantization.scale.item(), np.iinfo(quantization.dtype).min
        used = replace(used, scale=scale, offset=(lowest - quantization.zero_point.item()) * scale)
    stored = read_images(paths, layout, used.resize or "stretch", str(root))
    x = SampleView(stored, str(root), tensor.dtype, tensor.sample_shape)
    if tensor.dtype == np.int8:
        x = replace(x, offset=-128)
    return Inputs([x], used, paths.__getitem__, f"{len(paths):,} image{'s' * (len(paths) != 1)}", cautions)


def _layout(sample: Shape, size: tuple[int, int] | None) -> Layout:
    if len(sample) == 1 and sample[0] != UNKNOWN:
        height, width = size or (isqrt(sample[0]),) * 2
        if height * width != prod(sample):
            raise DataError(
                f"the model takes a flat row of {sample[0]:,} values, which is no grey picture of {height}x{width}. "
                "Give a grey one's --image-size. For colour, the order of the values is unknown: save an .npz."
            )
        return Layout(height, width, 1)
    layout = Layout.of(sample)
    if layout is None:
        raise DataError(
            f"the model takes samples of shape {shown(sample)}, which are not pictures with 1 or 3 channels. "
            "Save arrays of that shape in an .npz."
        )
    if size is None and UNKNOWN in layout[:2]:
        raise OptionError(
            "the model leaves the size of its pictures open. Give one, as in --image-size 224x224."
        )
    if size is not None and not fits(size, layout[:2]):
        raise OptionError(
            f"the model takes pictures of height and width {shown(layout[:2])}, not {shown(size)}. "
            "Leave out --image-size, or give that size."
        )
    return layout._replace(height=size[0], width=size[1]) if size else layout
