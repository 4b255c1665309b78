"""Pieces of HTML. A plain string is always text, so nothing from a user's files can become markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from onert_train.ir.text import printable


class Html(str):
    """Markup, which `tag` passes on as it is."""


def tag(name: str, /, *children: str, **attributes: str | float | None) -> Html:
    """Makes an element. `class_` is "class" and `aria_label` "aria-label"; an attribute of None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{joined(children)}</{name}>")


def joined(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else _escaped(part) for part in parts))


def _escaped(text: str) -> str:
    return escape(printable(text))


def section(heading: str, remark: str, *children: str) -> Html:
    return tag("section", tag("h2", heading), remark and tag("p", remark, class_="remark"), *children)


def figure(heading: str, *children: str) -> Html:
    return tag("figure", tag("figcaption", heading), *children)


def columns(*figures: str) -> Html:
    """Sets the children side by side where there is room."""
    return tag("div", *figures, class_="columns")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> Html:
    """Makes a table whose first `names` columns hold names, and the others numbers."""

    def row(cell: str, texts: Sequence[str]) -> Html:
        return tag(
            "tr", *(tag(cell, text, class_="name" if at < names else None) for at, text in enumerate(texts))
        )

    body = tag("tbody", *(row("td", texts) for texts in rows))
    return tag("div", tag("table", tag("thead", row("th", header)), body, class_="list"), class_="scrolls")


def figures(pairs: Iterable[tuple[str, str]]) -> Html:
    """Makes a row of labelled numbers."""
    return tag(
        "dl", *(tag("div", tag("dt", label), tag("dd", value)) for label, value in pairs), class_="figures"
    )
