"""How a window moves along one axis, forwards and for the gradient of its input."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from onert_train.ir import Shape
from onert_train.ops.window import Window


class Sweep(NamedTuple):
    """Tap `t` of position `i` reads pixel `origin + i * step + t * tap_step` of an image of `size`.

    The result lands at `first + i * spacing`, and the tap's weight is `first_weight + t * weight_step`.
    """

    positions: int
    size: int
    origin: int
    step: int
    taps: int
    tap_step: int
    first: int = 0
    spacing: int = 1
    first_weight: int = 0
    weight_step: int = 1

    @property
    def end(self) -> int:
        """Returns one past the last pixel that is read."""
        return self.origin + (self.positions - 1) * self.step + (self.taps - 1) * self.tap_step + 1


def forward(window: Window, image: Shape, result: Shape) -> tuple[Sweep, Sweep]:
    size, stride, dilation, padding = window
    y, x = [
        Sweep(result[i + 1], image[i + 1], -padding[i][0], stride[i], size[i], dilation[i]) for i in (0, 1)
    ]
    return y, x


def backward(sweep: Sweep) -> list[Sweep]:
    """Sweeps over the gradient of the result that between them give the gradient of every pixel.

    Pixels a stride apart are reached by the same taps, so each such phase is a convolution of stride one.
    """
    stride, dilation, common = sweep.step, sweep.tap_step, gcd(sweep.step, sweep.tap_step)
    phases = []
    for first in range(min(stride, sweep.size)):
        taps = [t for t in range(sweep.taps) if (first - sweep.origin - t * dilation) % stride == 0]
        last = taps[-1] if taps else 0
        origin = (first - sweep.origin - last * dilation) // stride if taps else 0
        pixels = len(range(first, sweep.size, stride))
        reading = (sweep.positions, origin, 1, len(taps), dilation // common)
        phases.append(Sweep(pixels, *reading, first, stride, last, -stride // common))
    return phases
