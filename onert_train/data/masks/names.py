"""Names the values of masks, and matches them with a model's channels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onert_train.data.masks.decoding import COLOUR, IGNORED, Coding, colour_values, spelled
from onert_train.data.naming import folded, listed
from onert_train.data.tables.label_files import read_class_names
from onert_train.data.tables.text import TextFile
from onert_train.ir.errors import DataError

_FILE = re.compile(r"_?(labels?|class(es)?)[_-]?(names|map|dict|colou?rs)?\.(txt|csv|json)", re.IGNORECASE)
# As CVAT writes it, "road:128,64,128::"; or a row of name,r,g,b; or "128 64 128 road".
_RGB = r"(?P<rgb>\d+(?:[\s,;]+\d+){2})"
_COLOURED = [
    re.compile(rf"(?P<name>.+?)[\s:,;]+{_RGB}(?:[\t:,;]\D*)?"),
    re.compile(rf"{_RGB}[\s,;]+(?P<name>.+?)[,;]*"),
]


def find_names_file(folders: Sequence[Path]) -> Path | None:
    return next((x for folder in folders for x in sorted(folder.iterdir()) if _FILE.fullmatch(x.name)), None)


def value_names(coding: Coding, path: Path | None) -> dict[int, str]:
    """Returns the name of each value that is a class, from the lowest value to the highest."""
    values = coding.values
    if path is None:
        is_binary = len(values) == 2 and values[0] == 0 and values[1] in (255, 0xFFFF)
        plain = ["background", "foreground"] if is_binary else [str(spelled(x)) for x in values]
        return dict(zip(values, plain, strict=True))
    colours = _by_colour(path)
    if colours.keys() >= set(values):
        return {value: colours[value] for value in values}
    names = list(colours.values()) or [x for x in read_class_names(path) if x != "__ignore__"]
    if max(coding.found) >= COLOUR:
        if colours:
            unknown = next(spelled(x) for x in values if x not in colours)
            raise DataError(f"the masks have the colour {unknown}, which {path} does not name. Add it there.")
    elif max(values, default=0) < len(names):
        return {value: names[value] for value in values}
    # Levels such as 0, 128 and 255 are spread to be seen, so a name for each makes 255 a class.
    for chosen, given in ((values, names), (coding.found, names), (values, ["background", *names])):
        if len(chosen) == len(given) and (given is names or (chosen[0] == 0 and "background" not in names)):
            return dict(zip(chosen, given, strict=True))
    shown = listed([str(spelled(x)) for x in values])
    raise DataError(
        f"{path} names {len(names)} classes, but the masks have the values {shown}. "
        f"Give a name on each line, from the lowest value to the highest, and none for {IGNORED}. "
        "Colours may be named in any order, as in road,128,64,128."
    )


def _by_colour(path: Path) -> dict[int, str]:
    names: dict[int, str] = {}
    with TextFile.at(path, None).lines() as stream:
        lines = [line.replace('"', "").strip() for line in stream]
    for found in filter(None, (form.fullmatch(line) for line in lines for form in _COLOURED)):
        colour = np.array(re.findall(r"\d+", found["rgb"]), float).clip(0, 255)
        names.setdefault(int(colour_values(colour)), found["name"])
    return names


def channel_values(
    names: dict[int, str], path: Path | None, classes: Sequence[str], count: int, origin: str
) -> list[int | None]:
    """Returns the value that each of a model's `count` channels stands for."""
    by_name, known = {folded(name): value for value, name in names.items()}, list(map(folded, classes))
    if len(known) == count and len(by_name) == len(names) and by_name.keys() <= set(known):
        return [by_name.pop(name, None) for name in known]
    if path and len(known) == count > 2 and not all(map(str.isdecimal, known)):
        unknown = [name for name in names.values() if folded(name) not in known]
        problem = f"{path} names classes that the model lacks: {listed(unknown)}"
    elif len(names) == count:
        return list(names)
    elif max(names, default=0) < count:
        return list(range(count))
    else:
        values = listed([str(spelled(x)) for x in names])
        problem = f"the masks in {origin} have the values {values}, but the model has {count} classes"
    raise DataError(f"{problem}. Add `new_head=True` to train it on the data's classes.")
