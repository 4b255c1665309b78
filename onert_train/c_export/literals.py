"""Spells Python's values in C. Users' text stays text, whatever it holds."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np

_LINE_WIDTH = 110


class Code(str):
    """C, to be written as it is."""


def literal(value: object) -> str:
    """Spells a number, a string, or an initializer: of an array for a list, and of a struct for a mapping."""
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        return " ".join(_string(value))
    if isinstance(value, Mapping):
        return "{" + ", ".join(f".{name} = {literal(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "{" + ", ".join(map(literal, value)) + "}"
    if isinstance(value, float) and float(single := np.float32(value)) == value:
        return f"{single!s}f"
    assert isinstance(value, int | float)
    return repr(value if isinstance(value, float) else int(value))


def define(name: str, value: object) -> str:
    """Spells a macro for a number, a string or a list of them, in lines of a sensible length. Floats are single."""

    def words(x: object) -> list[str]:
        if isinstance(x, float) and abs(x) <= float(np.finfo(np.float32).max):
            x = float(np.float32(x))
        return _string(x) if isinstance(x, str) else [literal(x)]

    if isinstance(value, list | tuple):
        items = [words(each) for each in value]
        parts = [word for *first, last in items for word in (*first, f"{last},")]
        parts[0] = "{" + parts[0]
        parts[-1] = parts[-1][:-1] + "}"
    else:
        parts = [f"({word})" if word.startswith("-") else word for word in words(value)]
    return _wrapped([f"#define {name}", *parts])


def comment(text: str) -> str:
    """Spells as its code what could end a comment or a line: a star, a backslash, a trigraph, a control character."""
    return re.sub(r"[^\w .,:;()\[\]'/+-]|/$", lambda found: f"<U+{ord(found[0]):04X}>", text)


def _string(text: str) -> list[str]:
    """Returns adjacent literals with the text's UTF-8. Octal escapes end by themselves, as hexadecimal ones do not."""
    spelled = [
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    ]
    return ['"' + "".join(spelled[at : at + 64]) + '"' for at in range(0, len(spelled) or 1, 64)]


def _wrapped(words: Iterable[str]) -> str:
    lines = [""]
    for word in words:
        if lines[-1] and len(lines[-1]) + len(word) >= _LINE_WIDTH:
            lines.append(" ")
        lines[-1] += " " * bool(lines[-1]) + word
    return " \\\n".join(lines)
