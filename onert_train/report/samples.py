"""Real samples for the report: images, boxes, signals and texts, in rows of captioned panels."""

from __future__ import annotations

import colorsys
from base64 import b64encode
from collections.abc import Iterable, Sequence
from io import BytesIO
from typing import NamedTuple

import numpy as np

from onert_train.ir import Array
from onert_train.ir.text import shortened
from onert_train.ir.types import ceil_div
from onert_train.report.markup import Html, tag

_LONGEST_SIDE = 320
_MOST_POINTS = 300
_MOST_LINES = 8
_LONGEST_TEXT = 400
_GOLDEN = 0.381966  # Of a turn between hues, so that classes with close numbers differ most.


class Box(NamedTuple):
    """Sides are shares of the image's width and height."""

    left: float
    top: float
    right: float
    bottom: float
    label: str = ""
    number: int = 0  # Of the class, which picks the colour.


def colour(number: int) -> tuple[int, int, int]:
    red, green, blue = (round(255 * x) for x in colorsys.hsv_to_rgb((0.58 + number * _GOLDEN) % 1, 0.8, 0.9))
    return red, green, blue


def as_bytes(values: Array) -> Array:
    """Spreads values of any range over 0 to 255. Bytes stay as they are."""
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    return np.asarray(np.rint((values - values.min()) * (255 / (np.ptp(values) or 1))), np.uint8)


def image(pixels: Array, boxes: Iterable[Box] = ()) -> Html:
    """Embeds [height, width] or [height, width, 1 or 3], such as a photograph or a spectrogram."""
    from PIL import Image

    pixels = np.atleast_3d(as_bytes(pixels))
    picture, file = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    kind = "png" if max(picture.size) <= 96 else "jpeg"
    picture.save(file, kind, quality=85, subsampling=0)
    drawn = tag("img", src=f"data:image/{kind};base64,{b64encode(file.getvalue()).decode()}", alt="")
    # An img has no end tag.
    return tag("div", Html(drawn.removesuffix("</img>")), *map(_box, boxes), class_=f"picture {kind}")


def _box(box: Box) -> Html:
    left, top, right, bottom = np.nan_to_num(np.array(box[:4], float)).clip(0, 1)
    place = f"left:{left:.1%};top:{top:.1%};right:{1 - right:.1%};bottom:{1 - bottom:.1%}"
    return tag("div", tag("bdi", shortened(box.label)), class_="box", style=f"{place};{_tint(box.number)}")


def signal(values: Array) -> Html:
    """Plots [steps] or [steps, channels], with all channels on one scale. Bytes are heights as they stand."""
    lines = as_bytes(values.reshape(len(values), -1)[:, :_MOST_LINES])
    if (stride := ceil_div(len(lines), _MOST_POINTS)) > 1:  # The extremes of each stretch keep the envelope.
        starts = np.arange(0, len(lines), stride)
        lines = np.stack([each.reduceat(lines, starts) for each in (np.minimum, np.maximum)], 1)
        lines = lines.reshape(2 * len(starts), -1)
    paths = (
        tag("path", d="M" + " ".join(f"{x},{255 - y}" for x, y in enumerate(line)), style=_tint(number))
        for number, line in enumerate(lines.T.tolist())
    )
    frame = f"0 -8 {max(len(lines) - 1, 1)} 271"
    return tag("svg", *paths, viewBox=frame, preserveAspectRatio="none", class_="signal")


def text(words: str) -> Html:
    return tag("blockquote", shortened(words, _LONGEST_TEXT), dir="auto")


def panel(content: str, *captions: str) -> Html:
    """Sets lines of text below an image, a signal or a text."""
    return tag("div", content, *(tag("p", each) for each in captions), class_="panel")


def judged(caption: str, is_right: bool) -> Html:
    return tag("span", caption, class_="better" if is_right else "worse")


def row(*panels: str) -> Html:
    """Sets the views of one sample, such as its truth, before and after, side by side."""
    return tag("div", *panels, class_="panels")


def gallery(items: Iterable[str]) -> Html:
    """Fills the page's width with panels, or with rows of them."""
    return tag("div", *items, class_="gallery")


def key(names: Sequence[str], numbers: Iterable[int]) -> Html:
    """Tells the colours of these classes."""
    return tag(
        "p", *(tag("span", shortened(names[at]), style=_tint(at)) for at in numbers), class_="legend key"
    )


def _tint(number: int) -> str:
    return "--series:rgb({},{},{})".format(*colour(number))
