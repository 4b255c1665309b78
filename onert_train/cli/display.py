"""Writes to the terminal. All text passes through `printable`, since names come from users' files."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from onert_train.ir.text import aligned, printable

_BOLD, _DIM, _RED, _YELLOW = "1", "2", "1;31", "33"
_LABEL_WIDTH = 12
CAUTION = "!"  # The label under which a caution is recorded.
_records: list[list[tuple[str, str]]] = []


@contextmanager
def recorded_fields() -> Iterator[list[tuple[str, str]]]:
    """A list that gets each field and caution that is printed in the block."""
    _records.append([])
    try:
        yield _records[-1]
    finally:
        _records.pop()


FLAGS: dict[str, str] = {}  # By keyword.


def with_flags(text: str) -> str:
    """Rewrites options that are named as keywords in backticks, such as `scale=1/255`, as flags."""

    def flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in FLAGS:
            return match[0]
        if value == "False":
            return "--no-" + FLAGS[name].removeprefix("--").removeprefix("no-")
        if value in (None, "True"):
            return FLAGS[name]
        return FLAGS[name] + " " + re.sub(r"""["']|(?<=,) """, "", value.strip("[]()"))

    return re.sub(r"`(\w+)(?:=([^`]+))?`", flag, text)


def say(text: str = "") -> None:
    print(_printable_lines(text))


def heading(text: str) -> None:
    print(_styled(printable(text), _BOLD, sys.stdout))


def field(label: str, value: str, reason: str = "") -> None:
    """One line of a summary: what is so, and why."""
    value, reason = with_flags(value), with_flags(reason)
    for lines in _records:
        lines.append((label, f"{value}  ({reason})" if reason else value))
    line = _styled(f"{label:<{_LABEL_WIDTH}}", _BOLD, sys.stdout) + printable(value)
    print(line + ("  " + _styled(f"({printable(reason)})", _DIM, sys.stdout) if reason else ""))


def caution(text: str) -> None:
    """A line under a field that the reader should not skip."""
    text = with_flags(text)
    for lines in _records:
        lines.append((CAUTION, text))
    print(" " * _LABEL_WIDTH + _styled(printable(text), _YELLOW, sys.stdout))


def complain(message: str) -> None:
    print(_styled("error:", _RED, sys.stderr), _printable_lines(with_flags(message)), file=sys.stderr)


def warn(message: str) -> None:
    print(_styled("warning:", _YELLOW, sys.stderr), _printable_lines(with_flags(message)), file=sys.stderr)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """Aligned columns; those at the positions in `right` are flush right."""
    for number, line in enumerate(aligned([header, *rows], right)):
        print(line if number else _styled(line, _BOLD, sys.stdout))


def coloured(text: str, colour: int) -> str:
    """For stdout, in one of the terminal's eight colours."""
    return _styled(printable(text), f"3{colour}", sys.stdout)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _styled(text: str, code: str, stream: TextIO) -> str:
    plain = not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain else f"\x1b[{code}m{text}\x1b[0m"
