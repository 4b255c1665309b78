"""Reads the file of class names that comes with a model."""

from __future__ import annotations

import csv
import json
import re
from pathlib import Path

from onert_train.data.files import reading
from onert_train.data.tables.text import TextFile
from onert_train.ir.errors import FileError

# As in Teachable Machine's `0 cat`, and in `0: cat` and `0,cat`.
_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;]\s*|\s+)(.+)")


def read_class_names(path: Path) -> list[str]:
    """Takes a name on each line, numbered or not; one line with commas; or a JSON list or object."""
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
    if not lines:
        raise FileError(f"{path} is empty. It needs the name of a class on each line.")
    numbered = {int(match[1]): match[2] for line in lines if (match := _NUMBERED.fullmatch(line))}
    if sorted(numbered) in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        return [numbered[number] for number in sorted(numbered)]
    return lines
