"""Spells the options that a message names in backticks, such as `scale=1/255`, as flags."""

from __future__ import annotations

import ast
import re
import shlex

from onert_train.tasks.job.options import TABLE, flag


def with_flags(text: str) -> str:
    return re.sub(r"`(\w+)(?:=([^`]+))?`", _flag, text)


def negated(name: str) -> str:
    return "--no-" + flag(name).removeprefix("--")


def _flag(match: re.Match[str]) -> str:
    name, value = match.groups()
    if name not in TABLE:
        return match[0]
    if value is None or value == "True":
        return flag(name)
    return negated(name) if value == "False" else f"{flag(name)} {_word(value)}"


def _word(source: str) -> str:
    """Writes a Python value as a shell's word. Numbers and placeholders stay as they are."""
    try:
        value = ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError):
        return re.sub(r"""["']|(?<=,) """, "", source.strip("[]()"))
    if isinstance(value, list | tuple):
        return shlex.quote(",".join(map(str, value)))
    return shlex.quote(value) if isinstance(value, str) else source
