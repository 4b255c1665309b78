"""Opens annotated images as inputs, with the target field `boxes`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict

import numpy as np

from onert_train.data.annotations.boxes import in_fractions, move_boxes, placement, visible
from onert_train.data.annotations.formats import Annotation
from onert_train.data.annotations.layout import FORMATS, Found, find_annotations
from onert_train.data.classes import Labels, class_numbers, named_labels
from onert_train.data.images.file import read_frame
from onert_train.data.images.source import ImagePreprocessing, Images
from onert_train.data.kinds import Inputs, Request, Split, Splits
from onert_train.data.matching import NEW_CLASSES
from onert_train.data.naming import listed, require_few_bad
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.rows import FileRows
from onert_train.data.view import SampleView
from onert_train.files.scratch import ScratchFile
from onert_train.ir import FLOAT32, INT32
from onert_train.ir.errors import DataError, OptionError
from onert_train.ir.progress import tracked
from onert_train.ir.text import count
from onert_train.model.model import Model

ANNOTATIONS = ("auto", *FORMATS)
_TITLES = {"voc": "XML", "coco": "COCO JSON", "yolo": "YOLO text"}


class BoxOptions(TypedDict, total=False):
    annotations: str | None


def open_boxes(request: Request) -> Splits | None:
    """Opens images with boxes if `annotations` asks for them. A classifier's images may have such files too."""
    data, labels, format = request.data, request.labels, request.reading.get("annotations")
    if not format or not request.has_labels:
        return None
    if format not in ANNOTATIONS:
        raise OptionError(f"`annotations` must be one of {', '.join(ANNOTATIONS)}, but is {format!r}.")
    if not (isinstance(data, Path) and isinstance(labels, Path | None)):
        raise OptionError("boxes are read from files. Give a folder of images and their annotations.")
    found, skips = find_annotations(data, labels, format), bool(request.reading.get("skip_bad"))
    if found.missing:
        if not skips:
            raise DataError(
                f"{found.missing[0]}. Add it, or leave out the {count(len(found.missing), 'annotation')} without "
                "an image with `skip_bad=True`."
            )
        total = len(found.missing) + sum(map(len, found.splits.values()))
        require_few_bad(len(found.missing), total, f"annotations in {data}", found.missing[0])
    names = [name for name in ("train", "validation", "test") if name in found.splits]
    names = names[: 2 if "train" in names else 1]
    if not names:
        raise DataError(f"no annotated image in {data} is in a training, validation or test split. Add some.")
    skipped = [*found.remarks, *(f"Skipped {line}" for line in found.missing)]
    if further := sum(len(each) for name, each in found.splits.items() if name not in names):
        skipped.append(f"Left out {further:,} image(s) of a further split.")
    most = max(1, *(len(each.classes) for name in names for each in found.splits[name].values()))
    main, *held_out = (
        _Annotated(
            data.name + f" ({name})" * (len(found.splits) > 1),
            found,
            found.splits[name],
            most,
            skips,
            skipped if name == names[0] else (),
        ).split()
        for name in names
    )
    return main, next(iter(held_out), None)


@dataclass
class _Annotated:
    origin: str
    found: Found
    images: Mapping[Path, Annotation]
    most: int
    skips_bad: bool
    skipped: Sequence[str]

    def split(self) -> Split:
        return Split("file", self._inputs, self._labels)

    @cached_property
    def _used(self) -> Labels:
        """Returns the class of every box, in the order of the images."""
        texts: dict[str, int] = {}
        annotations = list(self.images.values())
        codes = [texts.setdefault(name, len(texts)) for each in annotations for name in each.classes]
        if not codes:
            raise DataError(f"no image in {self.origin} has a box. Annotate the objects.")
        ends = np.cumsum([len(each.classes) for each in annotations])

        def place(box: int) -> str:
            return annotations[np.searchsorted(ends, box, "right")].place

        return named_labels(self.origin, list(texts), np.array(codes, INT32), place)

    def _labels(self) -> list[Labels]:
        """Names the classes for a new head. Those that the files number keep their numbers, used or not."""
        used = self._used
        if self.found.format != "yolo":
            return [used]
        names = self.found.names or list(map(str, range(min(int(used.classes[-1]), 1 << 16) + 1)))
        order = {name: at for at, name in enumerate(names)}
        codes = [order.get(name, 0) for each in self.images.values() for name in each.classes]
        return [replace(used, stored=np.array(codes, INT32), names=tuple(names))]

    def _inputs(self, model: Model, asked: Preprocessing) -> Inputs:
        used = self._used
        if not model.classes and not all(map(str.isdecimal, used.classes)):
            raise DataError(
                f"{self.origin} has the classes {listed(used.classes)}, but the model does not name its own. "
                "Name them with `class_names`, or train for the data's with `new_head=True`."
            )
        numbers = np.array(class_numbers(used, model.classes, len(model.classes) or 1 << 16, NEW_CLASSES))
        ends = np.cumsum([len(each.classes) for each in self.images.values()])
        classes = dict(zip(self.images, np.split(numbers[used.codes()], ends[:-1]), strict=True))
        images = Images(self.origin, list(map(str, self.images)), self.skips_bad, self.skipped)
        inputs = images.split().inputs(model, asked)
        paths = [Path(inputs.name_of(row)) for row in range(len(inputs.x[0]))]
        settings, flat = ImagePreprocessing.of(inputs.preprocessing), list[str]()

        def rows() -> Iterator[bytes]:
            for path in tracked(paths, "placing boxes", len(paths)):
                annotation, frame = self.images[path], read_frame(str(path))
                boxes = in_fractions(annotation, frame, self.found.format == "yolo")
                flat.extend([annotation.place] * np.count_nonzero((boxes[:, 2:] <= boxes[:, :2]).any(axis=1)))
                scale, offset = placement(frame, settings.size or (), settings.resize or "")
                yield visible(np.column_stack([classes[path], boxes * scale + offset]), self.most).tobytes()

        shape = (len(paths), self.most, len(("class", "top", "left", "bottom", "right")))
        file = ScratchFile(self.origin, int(np.prod(shape)) * FLOAT32.itemsize).extend(rows())
        stored = FileRows(file, 0, FLOAT32, shape, self.origin)
        skipped = [f"Left out {len(flat):,} box(es) without area, as in {flat[0]}"] if flat else []
        if crowds := sum(each.crowds for each in self.images.values()):
            skipped.append(f"Left out {crowds:,} region(s) marked as crowds.")
        boxes = sum(len(self.images[path].classes) for path in paths) - len(flat)
        return inputs._replace(
            description=f"{inputs.description} with {boxes:,} box(es) in {_TITLES[self.found.format]}",
            skipped=[*inputs.skipped, *skipped],
            targets={"boxes": SampleView(stored, self.origin, FLOAT32, shape[1:], follows=move_boxes)},
        )
