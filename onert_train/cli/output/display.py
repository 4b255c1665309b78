"""Writes to the terminal, in colour, and with options spelt as flags."""

from __future__ import annotations

import os
import sys
from typing import TextIO

from onert_train.cli.flags.spelling import with_flags
from onert_train.ir.text import printable
from onert_train.tasks.job.job import Printer

_CODES = {"bold": "1", "dim": "2", "red": "1;31", "yellow": "33"}


class Terminal(Printer):
    def spell(self, text: str) -> str:
        return with_flags(text)

    def styled(self, text: str, style: str) -> str:
        return _styled(text, style, sys.stdout)


table = Terminal().table


def say(text: str = "") -> None:
    print(_printable_lines(text))


def complain(message: str) -> None:
    print(_styled("error:", "red", sys.stderr), _printable_lines(with_flags(message)), file=sys.stderr)


def warn(message: str) -> None:
    print(_styled("warning:", "yellow", sys.stderr), _printable_lines(with_flags(message)), file=sys.stderr)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _styled(text: str, style: str, stream: TextIO) -> str:
    plain = not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain else f"\x1b[{_CODES[style]}m{text}\x1b[0m"
