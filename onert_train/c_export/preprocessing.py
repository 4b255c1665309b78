"""Tells firmware, in the header's macros, how to make a model's inputs and how to read its outputs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from textwrap import wrap
from typing import Any

from onert_train.c_export.literals import comment, define
from onert_train.data.audio.source import SoundPreprocessing, fitted_front_end
from onert_train.data.batching import TensorSpec
from onert_train.ir.errors import OptionError
from onert_train.model.model import Model

_SCALING = {"scale": 1.0, "offset": 0.0, "mean": [0.0], "std": [1.0]}
_ABOUT_SCALING = """A float input is (stored * SCALE + OFFSET - MEAN) / STD, where `stored` is a pixel from 0 to 255,
a cell or a feature. MEAN and STD have one value, or one for each channel or column."""
_ABOUT_IMAGES = """Images are brought to SIZE, a height and a width, by antialiased bilinear resizing. RESIZE is
stretch, crop (the middle), pad (centred on black) or letterbox (on grey, 114). An int8_t input takes the pixels
minus 128."""
_ABOUT_WINDOWS = """A sample is WINDOW rows of the COLUMNS, and the next starts HOP rows later. WINDOW_LAYOUT is
steps-first (x y z x y z) or channels-first (x x y y z z)."""
_ABOUT_SOUND = """A sound is CLIP_SAMPLES samples of one channel at SAMPLE_RATE, with zeros after a shorter one.
They run from -1 to 1, or to 32767 for an int16_t input."""
_ABOUT_FEATURES = """The front end's steps, with its FRONT_END_ settings:
1. NORMALIZE divides the clip by its largest sample (max) or magnitude (peak), if that is above 0.
2. Unless PAD is none, FFT / 2 zeros or reflected samples go on each end, and the window is centred in FFT.
3. Every HOP samples, FRAME samples times a periodic Hann window give a spectrum of FFT points, whose magnitudes
   are raised to POWER.
4. BANDS triangles of height 1, evenly spaced in mels from LOW to HIGH hertz, sum them. With FILTERS tf they are
   straight in mels, 1127 ln(1 + hertz / 700), and with htk in hertz. slaney has librosa's scale, and areas of 1.
5. LOG is ln(x + FLOOR), or for db 10 log10(max(x, FLOOR)). Unless TOP_DB is 0, values are raised to at most that
   far below the clip's largest.
6. Unless MFCC is 0, so many coefficients replace the bands: sqrt(2 / BANDS) * sum(x[n] cos(pi k (n + 0.5) / BANDS)).
   Unless FILTERS is tf, the first is divided by sqrt(2).
7. There are FRAMES frames. FIRST names the slower axis: time or bands."""


def macros(model: Model, inputs: Mapping[str, TensorSpec], prefix: str) -> str:
    """Returns the header's section. `inputs` are by their names in C."""
    parts = []
    if model.classes:
        names = define(f"{prefix}_CLASS_NAMES", model.classes)
        count = define(f"{prefix}_CLASS_COUNT", len(model.classes))
        parts.append(
            _section("In the order of the output, as UTF-8. Lists initialize arrays.", [count, names])
        )
    taken: set[str] = set()
    for about, settings in _groups(dict(model.preprocessing), next(iter(inputs.values()))):
        lines = [x for key, value in settings.items() for x in _setting(prefix, key, value, taken)]
        parts += [_section(about, lines)] if lines else []
    for name, spec in inputs.items():
        if (own := spec.quantization) and own.scale.size == 1:
            about = (
                f"The library takes `{name}` as real values. The model's file takes {own.dtype.name}:\n"
                "round(real / SCALE) + ZERO_POINT, clamped. Training never moves these."
            )
            numbers = {"SCALE": own.scale.item(), "ZERO_POINT": int(own.zero_point.item())}
            parts.append(
                _section(about, [define(f"{prefix}_{name.upper()}_{k}", x) for k, x in numbers.items()])
            )
    return "".join(parts)


def _groups(left: dict[str, Any], input: TensorSpec) -> Iterator[tuple[str, dict[str, Any]]]:
    """Sorts the recorded settings by what explains them, and fills in the defaults that they leave unsaid."""

    def take(*keys: str) -> dict[str, Any]:
        return {key: left.pop(key) for key in keys if key in left}

    if not left:
        return
    with suppress(OptionError):  # A user's own record may mean something else by these names.
        asked = SoundPreprocessing.parse(left)
        made, _, used = fitted_front_end(asked, input.sample_shape)
        take("front_end", "sample_rate", "duration")
        yield _ABOUT_SOUND, {"sample_rate": made.rate, "clip_samples": made.length}
        if features := made.features:
            more = {"fft": features.fft_size, "high": features.high or made.rate / 2}
            settings = asdict(features) | more | {"frames": features.frames_in(made.length)}
            named = {f"front_end_{key}": value for key, value in settings.items()}
            yield _ABOUT_FEATURES, {"front_end": used.front_end, **named}
    if "resize" in left:
        order = {"channel_order": "rgb"} if left.get("channels") == 3 else {}
        yield _ABOUT_IMAGES, order | take("resize", "size", "channels", "channel_order", "bit_depth")
    if "window" in left:
        yield _ABOUT_WINDOWS, take("columns", "window", "hop", "window_layout")
    yield "A sample is these columns of a row, in this order.", take("columns")
    yield _ABOUT_SCALING, _SCALING | {key: _floats(x) for key, x in take(*_SCALING).items()}
    yield "What else the model records.", left


def _floats(value: Any) -> Any:
    return (
        list(map(_floats, value))
        if isinstance(value, list)
        else float(value)
        if type(value) is int
        else value
    )


def _setting(prefix: str, key: str, value: Any, taken: set[str]) -> Iterator[str]:
    name = f"{prefix}_PREPROCESSING_" + re.sub(r"[^A-Z0-9]", "_", key.upper())
    while {name, f"{name}_COUNT"} & taken:
        name += "_"
    taken.add(name)
    is_list = isinstance(value, list | tuple) and value and all(map(_is_plain, value))
    if is_list and len({isinstance(each, str) for each in value}) == 1:
        taken.add(f"{name}_COUNT")
        yield define(f"{name}_COUNT", len(value))
    elif not _is_plain(value):
        value = json.dumps(value, ensure_ascii=False)
    yield define(name, value)


def _is_plain(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 2**63)


def _section(about: str, lines: Sequence[str]) -> str:
    text = about.replace("\n", "\n * ")
    return f"\n/* {text} */\n" + "".join(f"{line}\n" for line in lines)


def class_lines(model: Model) -> Iterator[str]:
    """Lists the classes for a reader, to whom the macro's escapes say little."""
    for number, name in enumerate(model.classes):
        yield from wrap(
            comment(f"Class {number}: {name}"),
            110,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
