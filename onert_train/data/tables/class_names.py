"""Reads the file of class names that comes with a model."""

from __future__ import annotations

import csv
import json
import re
from pathlib import Path

from onert_train.data.files import reading
from onert_train.data.tables.cells import LABEL_NAMES
from onert_train.data.tables.text import TextFile
from onert_train.ir.errors import FileError

# As in Teachable Machine's `0 cat`, and in `0: cat` and `0,cat`.
_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;]\s*|\s+)(.+)")
_HEADINGS = ("display_name", "class_name", "name", *LABEL_NAMES, "category")


def read_class_names(path: Path) -> list[str]:
    """Takes a name on each line, numbered or not; one line with commas; a table; or a JSON list or object."""
    with TextFile.at(path, None).lines() as stream:
        lines = [line.strip() for line in stream if line.strip()]
    if path.suffix.lower() == ".json":
        with reading(path):
            content = json.loads("".join(lines))
        if isinstance(content, dict):
            pairs = [pair[::-1] if isinstance(pair[1], int) else pair for pair in content.items()]
            content = [f"{number} {name}" if isinstance(name, str) else None for number, name in pairs]
        if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
            raise FileError(f"{path} must hold a list of names, or an object that pairs names with numbers.")
        lines = content
    elif len(lines) == 1:
        lines = [name.strip() for name in next(csv.reader(lines, skipinitialspace=True))]
    elif names := _from_table(lines):
        return names
    if not lines:
        raise FileError(f"{path} is empty. It needs the name of a class on each line.")
    numbered = {int(match[1]): match[2] for line in lines if (match := _NUMBERED.fullmatch(line))}
    if _counts(list(numbered), len(lines)):
        return [numbered[number] for number in sorted(numbered)]
    return lines


def _from_table(lines: list[str]) -> list[str] | None:
    """Read a table in which one column numbers the classes, and a heading or the lack of others tells the names."""
    for delimiter in ",;\t":
        rows = [
            [x.strip() for x in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        ]
        rows = [row for row in rows if any(row)]
        if len(rows) < 2 or len(set(map(len, rows))) > 1:
            continue
        headings = [re.sub(r"\W", "_", cell.lower()) for cell in rows[0]]
        for body in (rows, rows[1:]):
            columns = list(zip(*body, strict=True))
            for key, cells in enumerate(columns):
                numbers = [int(cell) for cell in cells if re.fullmatch("[0-9]{1,9}", cell)]
                others = [at for at in range(len(columns)) if at != key]
                named = [at for heading in _HEADINGS for at in others if headings[at] == heading]
                if _counts(numbers, len(body)) and (named or len(others) == 1):
                    return [
                        name for _, name in sorted(zip(numbers, columns[(named or others)[0]], strict=True))
                    ]
    return None


def _counts(numbers: list[int], count: int) -> bool:
    return sorted(numbers) in (list(range(count)), list(range(1, count + 1)))
