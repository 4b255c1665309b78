"""Axes that end on round numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

_MOST_STEPS = 5


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    is_log: bool = False

    def position(self, value: float) -> float:
        """Returns 0 at the low end, and 1 at the high end."""
        if self.is_log:
            return (log10(value) - log10(self.low)) / (log10(self.high) - log10(self.low))
        return (value - self.low) / (self.high - self.low)


def is_drawable(value: float) -> bool:
    """Tells whether it is finite, with room for a round number above it."""
    return abs(value) < 1e200


def linear_axis(low: float, high: float, *, percent: bool = False) -> Axis:
    if high - low <= max(1e-5 * abs(high), 1e-30):
        margin = 0.1 * abs(high) if abs(high) > 1e-20 else 1
        low = max(low - margin, 0) if low >= 0 else low - margin
        high = min(high + margin, 1) if percent and high <= 1 else high + margin
    step = _round_step((high - low) / _MOST_STEPS)
    # The allowance keeps 0.3 / 0.1 from costing a step.
    values = [n * step for n in range(floor(low / step + 1e-9), ceil(high / step - 1e-9) + 1)]
    scale, unit = (100, "%") if percent else (1, "")
    decimals = max(-floor(log10(step * scale) + 1e-9), 0)
    is_plain = decimals <= 5 and max(map(abs, values)) * scale < 1e6
    layout = f",.{decimals}f" if is_plain else ".7g" if step < 1e-3 * abs(high) else ".4g"
    return Axis(values[0], values[-1], [(value, f"{value * scale:{layout}}{unit}") for value in values])


def log_axis(low: float, high: float) -> Axis:
    first, last = floor(log10(low)), ceil(log10(high))
    stride = ceil((last - first) / (_MOST_STEPS + 1))
    values = [10.0**power for power in range(first, last + stride, stride)]
    return Axis(values[0], values[-1], [(value, f"{value:g}") for value in values], is_log=True)


def epoch_axis(low: float, high: float) -> Axis:
    step = max(round(_round_step((high - low) / (_MOST_STEPS + 2))), 1)
    return Axis(low, high, [(n, f"{n:,}") for n in range(ceil(low / step) * step, floor(high) + 1, step)])


def _round_step(least: float) -> float:
    power = 10.0 ** floor(log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))
