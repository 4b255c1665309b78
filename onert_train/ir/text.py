"""Text for people. Names come from users' files, so all of it passes through `printable`."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onert_train.ir.graph import Origin

_LONGEST_NAME = 48


def printable(text: str) -> str:
    """Spells out control characters, so that the text cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shortened(name: str, width: int = _LONGEST_NAME) -> str:
    """Cuts a name: the converter joins those of all the operations that it fused, which can fill several lines."""
    return name if len(name) <= width else name[: width - 3] + "..."


def layer_label(layer: Origin) -> str:
    return f"@{layer.position} {layer.kind}" if layer.position >= 0 else layer.kind


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Returns the lines of a table. The columns at the positions in `right` are flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]
