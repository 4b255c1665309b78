"""Parses annotation files. A file that is no annotation gives nothing, and a damaged one an error."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onert_train.files.failures import reading
from onert_train.ir import FLOAT64, Array
from onert_train.ir.errors import DataError


class Annotation(NamedTuple):
    """The objects in one image."""

    file: Path
    image: str  # The name that a file about many images gives this one. Else only a hint.
    size: tuple[float, float] | None  # The height and width that the boxes refer to, if stated.
    classes: Sequence[str]
    boxes: Array  # [objects, 4]: top, left, bottom, right.
    is_shared: bool = False  # Whether the file describes many images.
    crowds: int = 0  # Regions of many objects, which are left out.

    @property
    def place(self) -> str:
        return f"{self.file} (image {self.image!r})" if self.is_shared else str(self.file)


def read_text(path: Path) -> str:
    with reading(path, "not UTF-8 text"):
        return path.read_text("utf-8-sig")


def read_lines(path: Path) -> list[str]:
    return [line for each in read_text(path).splitlines() if (line := each.strip())]


def _boxes(rows: Iterable[Sequence[Any]], place: object) -> Array:
    try:
        boxes = np.array([[float(edge) for edge in row] for row in rows], FLOAT64).reshape(-1, 4)
    except (TypeError, ValueError):
        boxes = np.array(np.nan)
    if not np.isfinite(boxes).all():
        raise DataError(f"{place} has an object without the four numbers of a box. Correct or remove it.")
    return boxes


def _size(height: Any, width: Any) -> tuple[float, float] | None:
    try:
        size = float(height), float(width)
    except (TypeError, ValueError):
        return None
    return size if all(0 < side < np.inf for side in size) else None  # LabelImg writes 0 at times.


def _names(names: Iterable[str | None], place: object) -> list[str]:
    if not all(found := [(name or "").strip() for name in names]):
        raise DataError(f"{place} has an object without a class. Name or remove it.")
    return found


def read_xml(path: Path) -> list[Annotation]:
    """Reads a Pascal VOC file, or CVAT's own file for all images."""
    from xml.etree import ElementTree

    with reading(path, "not well-formed XML"):
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    if root.tag == "annotations":
        found = []
        for image in root.findall("image"):
            name, boxes = image.get("name", ""), image.findall("box")
            place = f"{path} (image {name!r})"
            if len(boxes) + len(image.findall("tag")) < len(image) or any(
                box.get("rotation", "0").strip("0.") for box in boxes
            ):
                raise DataError(f"{place} has shapes other than upright boxes. Export it as COCO instead.")
            edges = _boxes(([box.get(e) for e in ("ytl", "xtl", "ybr", "xbr")] for box in boxes), place)
            size = _size(image.get("height"), image.get("width"))
            found.append(
                Annotation(path, name, size, _names((x.get("label") for x in boxes), place), edges, True)
            )
        return found
    if root.tag != "annotation":
        return []
    objects = root.findall("object")  # Not `iter`: a person's head and hands are parts with boxes too.
    rows = ([each.findtext(f"bndbox/{e}") for e in ("ymin", "xmin", "ymax", "xmax")] for each in objects)
    size = _size(root.findtext("size/height"), root.findtext("size/width"))
    names = _names((each.findtext("name") for each in objects), path)
    return [Annotation(path, (root.findtext("filename") or "").strip(), size, names, _boxes(rows, path))]


def read_coco(path: Path) -> list[Annotation]:
    text = read_text(path)
    if not ('"images"' in text and '"categories"' in text):
        return []
    with reading(path, "not COCO JSON, or cut short"):
        document = json.loads(text)
        names = {
            str(each["id"]): "" if each["name"] is None else str(each["name"])
            for each in document["categories"]
        }
        objects: dict[str, list[Any]] = {str(each["id"]): [] for each in document["images"]}
        if len(objects) < len(document["images"]):
            raise DataError(f"{path} gives several images one id. Number them apart.")
        for each in document.get("annotations", ()):
            for key, known in (("image_id", objects), ("category_id", names)):
                if str(each.get(key)) not in known:
                    raise DataError(
                        f"{path}: annotation {each.get('id')} has the {key} {each.get(key)!r}, "
                        "which the file does not list. Correct or remove it."
                    )
            objects[str(each["image_id"])].append(each)
        found = []
        for image in document["images"] if "annotations" in document else ():
            name, every = str(image["file_name"]), objects[str(image["id"])]
            single = [each for each in every if not each.get("iscrowd")]
            rows = (each["bbox"] if len(each.get("bbox") or ()) == 4 else [None] for each in single)
            boxes = _boxes(rows, place := f"{path} (image {name!r})")[:, [1, 0, 3, 2]]
            boxes[:, 2:] += boxes[:, :2]
            size = _size(image.get("height"), image.get("width"))
            classes = _names((names[str(each["category_id"])] for each in single), place)
            found.append(Annotation(path, name, size, classes, boxes, True, len(every) - len(single)))
    return found


def read_yolo(path: Path, names: Sequence[str]) -> Annotation:
    """Reads lines of a class number and a box, or an outline, in fractions of the image."""
    classes, rows = [], []
    for at, line in enumerate(read_text(path).splitlines(), 1):
        if not (words := line.split()):
            continue
        try:
            number, *values = map(float, words)
        except ValueError:
            number, values = -1, []
        is_outline = len(values) >= 6 and len(values) % 2 == 0
        if number < 0 or not number.is_integer() or not (len(values) in (4, 5) or is_outline):
            raise DataError(
                f"{path}, line {at}, must be a class number, and a box's centre x, centre y, width and height "
                f"from 0 to 1, but is {line[:60]!r}. Correct it."
            )
        if names and number >= len(names):
            raise DataError(
                f"{path}, line {at}, has the class {int(number)}, but only 0 to {len(names) - 1} have names. "
                "Correct it, or add the name."
            )
        classes.append(names[int(number)] if names else str(int(number)))
        if is_outline:
            rows.append([min(values[1::2]), min(values[::2]), max(values[1::2]), max(values[::2])])
        else:  # A fifth value is the confidence of a model that labelled it.
            x, y, width, height = values[:4]
            rows.append([y - height / 2, x - width / 2, y + height / 2, x + width / 2])
    return Annotation(path, "", None, classes, _boxes(rows, path))


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads Ultralytics' description of a data set, with `names` as a list. Other YAML gives nothing."""
    import yaml

    with reading(path, "not well-formed YAML"):
        # The base loader leaves all values text: a class may be called `no` or `007`.
        document = yaml.load(read_text(path), yaml.BaseLoader)
        if not isinstance(document, dict) or not isinstance(names := document.get("names"), dict | list):
            return {}
        if isinstance(names, dict):
            numbered = {int(number): name for number, name in names.items()}
            if sorted(numbered) != list(range(len(numbered))):
                raise DataError(f"{path} must number its `names` from 0, without gaps. Correct it.")
            names = [numbered[number] for number in range(len(numbered))]
    if "kpt_shape" in document:
        raise DataError(f"{path} describes key points, which are not read. Export the boxes alone.")
    return document | {"names": list(map(str, names))}
