"""The generated blocks of the manual's pages."""

from collections.abc import Mapping
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_END = "<!-- end -->"


def filled(page: Path, blocks: Mapping[str, str]) -> str:
    """Returns the page's text, with new content in each named block."""
    text = page.read_text("utf-8")
    for name, content in blocks.items():
        mark = f"<!-- generated: {name} -->\n"
        start = text.index(mark) + len(mark)
        text = f"{text[:start]}{content.strip()}\n\n{text[text.index(_END, start) :]}"
    return text
