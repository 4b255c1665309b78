"""The arena as a self-contained SVG image: time across, and addresses up."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from itertools import count

from onert_train.ir.text import printable, shortened
from onert_train.observers.arena import ArenaLayout, Kind

_COLOURS = {
    Kind.ACTIVATION: "#4c8fd6",
    Kind.RECOMPUTED: "#3fb58a",
    Kind.GRADIENT: "#e8793e",
    Kind.WEIGHT_GRADIENT: "#f5c48f",
    Kind.SCRATCH: "#9671cf",
    Kind.PACKED: "#b4bcc6",
}
_WIDTH, _HEIGHT = 900, 480
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 880, 84, 424
_MOST_TICKS = 7
_LETTER_WIDTH = 7
_STYLE = (
    "text{font:12px Verdana,'DejaVu Sans',sans-serif;fill:#57606a}"
    ".title{font-size:15px;font-weight:bold;fill:#1f2328}"
    "g rect:hover{fill:#1f2328}"
)


def draw_svg(layout: ArenaLayout, title: str) -> str:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}">',
        f"<style>{_STYLE}</style>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>',
        _text(_LEFT, 26, shortened(title, 84), 'class="title"'),
        _text(_LEFT, 46, f"The arena over a step: {layout.caption}"),
        *_address_axis(layout),
        *_blocks(layout),
        *_sections(layout),
        *_legend(layout),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _x(time: float) -> float:
    return _LEFT + time * (_RIGHT - _LEFT)


def _y(layout: ArenaLayout, address: int) -> float:
    return _BOTTOM - address / max(layout.nbytes, 1) * (_BOTTOM - _TOP)


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(printable(text))}</text>'


def _address_axis(layout: ArenaLayout) -> Iterator[str]:
    step = next(2**power for power in count() if 2**power * _MOST_TICKS >= layout.nbytes)
    power = min((step.bit_length() - 1) // 10, 3)
    for address in range(0, layout.nbytes + 1, step):
        y = _y(layout, address)
        yield f'<path d="M{_LEFT - 4} {y:.1f}H{_RIGHT}" stroke="#e6e8eb"/>'
        label = f"{address >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"
        yield _text(_LEFT - 8, y + 4, label, 'text-anchor="end"')


def _blocks(layout: ArenaLayout) -> Iterator[str]:
    for kind in layout.kinds:
        yield f'<g fill="{_COLOURS[kind]}" stroke="#fff" stroke-width=".4">'
        for block in (block for block in layout.blocks if block.kind is kind):
            left, top = _x(block.start), _y(layout, block.address + block.nbytes)
            width, height = _x(block.stop) - left, _y(layout, block.address) - top
            # An outline would hide a thin block, and its neighbours.
            outline = ' stroke="none"' if min(width, height) < 1.5 else ""
            yield (
                f'<rect x="{left:.1f}" y="{top:.2f}" width="{width:.4g}" height="{height:.3g}"{outline}>'
                f"<title>{escape(printable(block.description))}</title></rect>"
            )
        yield "</g>"


def _sections(layout: ArenaLayout) -> Iterator[str]:
    for name, start, stop in layout.sections:
        left, right = _x(start), _x(stop)
        if start:
            yield f'<path d="M{left:.1f} {_TOP - 20}V{_BOTTOM}" stroke="#57606a" stroke-dasharray="3 3"/>'
        if right - left > _LETTER_WIDTH * len(name):
            yield _text((left + right) / 2, _TOP - 8, name, 'text-anchor="middle"')
        elif stop == 1:
            yield _text(left - 4, _TOP - 8, f"{name} \N{RIGHTWARDS ARROW}", 'text-anchor="end"')
    yield f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#57606a"/>'
    yield _text(_RIGHT, _BOTTOM + 18, "estimated time, with one micro-batch", 'text-anchor="end"')


def _legend(layout: ArenaLayout) -> Iterator[str]:
    x, y = _LEFT, _HEIGHT - 16
    for kind in layout.kinds:
        yield f'<rect x="{x}" y="{y - 10}" width="12" height="12" rx="2" fill="{_COLOURS[kind]}"/>'
        yield _text(x + 17, y, kind.value)
        x += 34 + _LETTER_WIDTH * len(kind.value)
