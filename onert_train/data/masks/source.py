"""Gives a segmenter its images, and their masks at the size of its output."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.folders.labels import Labelled
from onert_train.data.images.augmentation import move_mask
from onert_train.data.images.decoding import Room
from onert_train.data.images.file import open_image, without_pillow_warnings
from onert_train.data.images.source import ImagePreprocessing, Images
from onert_train.data.kinds import Inputs, Request, Split, Splits
from onert_train.data.masks.decoding import COLOUR, Coding, Mask, Survey, require_same_shape, spelled
from onert_train.data.masks.maps import ScoreMap
from onert_train.data.masks.names import channel_values, find_names_file, value_names
from onert_train.data.masks.pairs import Pair, find_pairs
from onert_train.data.matching import sized_for
from onert_train.data.naming import listed, require_few_bad
from onert_train.data.preprocessing import Preprocessing, setting, several, whole
from onert_train.data.rows import FileRows
from onert_train.data.view import SampleView
from onert_train.files.scratch import ScratchFile
from onert_train.ir import INT32
from onert_train.ir.errors import DataError, UnsupportedError
from onert_train.ir.progress import tracked
from onert_train.model.model import Model

_ORDER = ("train", "validation", "test")


def _mask_value(value: Any) -> int | str | None:
    is_colour = isinstance(value, str) and re.fullmatch("#[0-9a-f]{6}", value)
    return value if value is None or is_colour else whole(0, 0xFFFF, value)


@dataclass(frozen=True)
class MaskPreprocessing(ImagePreprocessing):
    mask_values: tuple[int | str | None, ...] | None = setting(
        partial(several, _mask_value), "a number or a colour such as #ff8800 for each class"
    )


class MaskLabels(Labels):
    """Only names the classes. The masks themselves are a target of the inputs."""


def open_masks(request: Request) -> Splits | None:
    """Opens a folder of images and masks, if the model scores each pixel."""
    root, labels, model = request.data, request.labels, request.model
    if not (isinstance(root, Path) and root.is_dir() and model and ScoreMap.of(model)):
        return None
    if not (labels is None or (isinstance(labels, Path) and labels.is_dir())):
        return None
    splits, lone = find_pairs(root, labels)
    if not (found := [splits[split] for split in _ORDER if split in splits]):
        return None
    skips = bool(request.reading.get("skip_bad"))
    if not request.has_labels:
        return Images(root.name, [pair.image for pairs in found for pair in pairs], skips).split(), None
    first = next(Path(pair.mask) for pair in found[0] if pair.mask)
    folders = [x for x in first.parents if x.is_relative_to(labels or root)]
    names = find_names_file([*folders, root])
    skipped = [f"Skipped {len(lone):,} mask(s) without an image: {listed(lone, 3)}"] if lone else []
    main, *others = (
        _Masks(
            root.name, pairs, names, skips, [] if at else skipped, bool(at) or request.prefers_held_out
        ).split()
        for at, pairs in enumerate(found[: 2 if "train" in splits else 1])
    )
    return main, next(iter(others), None)


@dataclass
class _Masks:
    origin: str
    pairs: list[Pair]
    names_file: Path | None
    skips_bad: bool
    skipped: list[str]
    is_held_out: bool

    def split(self) -> Split:
        return Split("file", self._inputs, lambda: [self._surveyed[2].labels])

    @cached_property
    def _surveyed(self) -> tuple[Survey, list[str], Labelled]:
        """Reads every mask once. Returns the good ones too, and their images."""
        survey, images, masks, faults = Survey(), [], [], []
        room = Room()
        for image, path in tracked(self.pairs, "checking masks", len(self.pairs)):
            if path is None:
                faults.append(f"{image}: it has no mask of the same name")
                continue
            try:
                with without_pillow_warnings(), open_image(path) as file:
                    if not room.admits(file.peak_bytes(), path):
                        continue
                    mask = Mask.read(file)
                require_same_shape(mask, image)
                survey.add(mask, path)
            except UnsupportedError:
                raise
            except Exception as error:  # Each decoder fails in its own ways.
                faults.append(f"{path}: {getattr(error, 'strerror', None) or error}")
            else:
                images.append(image)
                masks.append(path)
        room.postpone_any_refusal()
        if faults:
            Images(self.origin, images, self.skips_bad, (), self._labelled(images, (), faults)).leave_out({})
            require_few_bad(len(faults), len(self.pairs), f"masks in {self.origin}", faults[0])
        names = () if self.is_held_out else tuple(self._names(survey.coding()).values())
        return survey, masks, self._labelled(images, names, faults)

    def _labelled(self, images: list[str], names: tuple[str, ...], faults: list[str]) -> Labelled:
        labels = MaskLabels(self.origin, np.zeros(len(images), INT32), images.__getitem__, names)
        return Labelled(images, labels, faults)

    def _names(self, coding: Coding) -> dict[int, str]:
        if len(coding.values) < 2 - self.is_held_out:
            raise DataError(
                f"the masks in {self.origin} have only the value(s) {listed([str(spelled(x)) for x in coding.found])}. "
                "They need two classes or more."
            )
        return value_names(coding, self.names_file)

    def _inputs(self, model: Model, preprocessing: Preprocessing) -> Inputs:
        survey, masks, labelled = self._surveyed
        images = Images(self.origin, labelled.paths, self.skips_bad, self.skipped, labelled)
        inputs = images.inputs(model, preprocessing)
        used = ImagePreprocessing.of(inputs.preprocessing)
        if not (scores := ScoreMap.of(sized_for(model, [inputs.x[0].shape]))):
            raise DataError(f"{self.origin} has masks, but the chosen output has no scores for each pixel.")

        recorded = MaskPreprocessing.of(preprocessing).mask_values or ()
        table = [COLOUR + int(x[1:], 16) if isinstance(x, str) else x for x in recorded]
        if len(table) == scores.classes and (self.is_held_out or not model.changes.head_calls):
            coding = survey.coding(by_colour=any(isinstance(x, str) for x in recorded))
        else:
            names = self._names(coding := survey.coding())
            table = channel_values(names, self.names_file, model.classes, scores.classes, self.origin)

        shape = (len(images.kept), *scores.layout[:2])
        kept = tracked(images.kept, "decoding masks", shape[0])
        fitted = (coding.labels(masks[at], table, scores.layout, used.resize or "") for at in kept)
        file = ScratchFile(self.origin, int(np.prod(shape))).extend(each.tobytes() for each in fitted)
        view = SampleView(
            FileRows(file, 0, np.dtype(np.uint8), shape, self.origin),
            self.origin,
            INT32,
            shape[1:],
            follows=move_mask,
        )
        values = [None if x is None else spelled(x) for x in table]
        return inputs._replace(
            preprocessing=replace(used, others={"mask_values": values}), targets={"mask": view}
        )
