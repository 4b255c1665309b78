"""Recognises values that a formula or an author's hand gave. Learned values are noisy, however smooth."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import cached_property, lru_cache, partial
from itertools import islice, starmap, tee
from math import prod
from operator import sub
from typing import TypeAlias

import numpy as np

from onert_train.files.pages import evict_pages
from onert_train.ir import Array, Operand

_SAMPLED = 2**14  # About this many elements are read, so most of a mapped file stays on the disk.
_LONGEST = 2**12
_LARGEST = 1e100  # Its square is finite.
_LINES = 12  # Judged along each axis.
_MASKED = -1e4  # Added to a logit, this or less takes it out of a softmax whatever the others are.
_HIGHEST_ORDER = 12  # A sinusoid under a Blackman window obeys a recurrence of order 10.
_NOISE = 2e-3  # Of a line's spread. Tables are often rounded to a few digits.

# Lines are short, and on those NumPy's calls cost more than the arithmetic.
Line: TypeAlias = list[float]


class Sample:
    """A block of a constant, as real numbers and without its axes of one element."""

    def __init__(self, constant: Operand) -> None:
        data, own = constant.data, constant.quantization
        assert data is not None
        sizes = [min(size, _LONGEST) for size in data.shape]
        for axis, size in enumerate(sizes):
            sizes[axis] = min(size, max(8, size * _SAMPLED // prod(sizes)))
        # A quarter of the way in, past a window's faint start and a vocabulary's unused rows.
        block = tuple(
            slice(at := (whole - size) // 4, at + size) for whole, size in zip(data.shape, sizes, strict=True)
        )
        with np.errstate(invalid="ignore"):
            values = np.array(data[block], np.float64).clip(-_LARGEST, _LARGEST)
        evict_pages([data])
        if own:
            step, zero = (np.broadcast_to(x, data.shape)[block] for x in (own.scale, own.zero_point))
            values = (values - zero) * step
        else:
            step = np.abs(values) * np.finfo(data.dtype).eps
        self.values, self._steps = np.atleast_1d(values.squeeze()), np.atleast_1d(np.squeeze(step))
        self._is_quantized = own is not None

    @cached_property
    def is_uniform(self) -> bool:
        return bool((self.values == self.values.flat[0]).all())

    @property
    def is_zero(self) -> bool:
        return not self.values.any()

    @property
    def is_mask(self) -> bool:
        """Ones and zeros to multiply by, or zeros and one large negative number to add."""
        if not (np.abs(self.values) < _LARGEST).all() or self.values.max() <= _MASKED:
            return True
        others = self.values[self.values != 0]
        if not 0 < others.size < self.values.size:
            return False
        is_level = others.min() == others.max() and (others[0] <= -10 or abs(others[0] - 1) < 1e-6)
        return bool(is_level or others.max() <= _MASKED)

    @property
    def is_typed(self) -> bool:
        """Tells whether a few decimals spell each value."""
        values = self.values.astype(np.float32)
        return not self._is_quantized and np.array_equal(self.values.round(4).astype(np.float32), values)

    def as_kernel(self) -> str | None:
        """Names the fixed transform that the values are. Pruned, rounded and binary kernels are none."""
        values = self.values
        if self.is_uniform or (self.diagonal is not None and np.allclose(self.diagonal, 1)):
            return None  # As layers start.
        if not (np.abs(values) < _LARGEST).all():
            return "a mask"
        if self._is_sparse_mapping() or self._is_pattern_of_signs():
            return "a filter bank or another fixed mapping"
        if self._has_waves_in_pairs() or self._along_an_axis(_obey_recurrences):
            return "a Fourier basis or another formula"
        return (
            "a fixed filter"
            if self._keeps_brightness() or self._along_an_axis(partial(starmap, _is_symmetric))
            else None
        )

    def as_table(self, is_looked_up: bool = False) -> str | None:
        """Names the kind of formula behind the values. An embedding may be rounded to a few levels."""
        if self.is_mask:
            return "a mask"
        if self.is_uniform:
            return None
        has_cosines = self.starts_at_angle_zero and self.values[0].any()
        if (
            has_cosines
            or self._is_geometric()
            or self._has_waves_in_pairs()
            or self._along_an_axis(_obey_recurrences)
        ):
            return "a formula of positions"
        if not is_looked_up and (
            not (self.values * 2 % 1).any() or self._along_an_axis(partial(starmap, _is_ramp))
        ):
            return "a grid or table of round numbers"
        return None

    @cached_property
    def diagonal(self) -> Array | None:
        """Returns the entries of a diagonal matrix."""
        if self.values.ndim != 2 or np.count_nonzero(self.values) != min(self.values.shape):
            return None
        rows, columns = np.nonzero(self.values)
        return self.values[rows, columns] if np.ptp(rows - columns) == 0 else None

    @property
    def starts_at_angle_zero(self) -> bool:
        """Tells whether the first row holds only sines and cosines of 0, for tables too short to show a wave."""
        values = self.values
        return values.ndim > 1 and np.abs(values).max() <= 1 and bool(np.isin(values[0], (0, 1)).all())

    def _matrices(self) -> list[Array]:
        """Returns the kernel with a filter in each row, whichever end its outputs are at."""
        values = np.atleast_2d(self.values)
        return [values.reshape(len(values), -1), values.reshape(-1, values.shape[-1]).T]

    def _is_sparse_mapping(self) -> bool:
        """Tells whether each filter covers one stretch of its input, or entries repeat as in an adjacency matrix."""
        values = self.values
        if values.min() < 0 or not 3 <= (entries := values[values != 0]).size <= 0.75 * values.size:
            return False
        if (
            values.ndim == 2
            and len(values) > 3
            and self.diagonal is None
            and np.array_equal(values, values.T)
        ):
            return True
        if entries.size > values.size * 2 / 3:
            return False
        if len(np.unique(entries)) <= (1 if self._is_quantized else max(1, entries.size // 4)):
            return True
        return (
            self.diagonal is None
            and values.ndim == 2
            and any(
                (np.count_nonzero(np.diff(rows != 0, prepend=False, append=False), axis=1) <= 2).all()
                for rows in (values, values.T)
                if rows.shape[1] >= 8 and rows.size >= 24
            )
        )

    def _is_pattern_of_signs(self) -> bool:
        """Haar's and Hadamard's filters are orthogonal, and differences and running sums are shifts of one."""
        sizes = np.abs(self.values[self.values != 0])
        return sizes.min() == sizes.max() and any(
            np.array_equal(signs[1:, 1:], signs[:-1, :-1]) or np.count_nonzero(signs @ signs.T) == len(signs)
            for signs in map(np.sign, self._matrices())
            if 3 < len(signs) <= signs.shape[1]
            and signs.any(1).all()
            and np.count_nonzero(signs) >= 2 * len(signs)
        )

    def _keeps_brightness(self) -> bool:
        """Recognises a small blur or change of colour space: its taps sum to 1, or to 0 in other filters."""
        return (
            self.values.size <= 16
            and not self._is_quantized
            and any(
                np.abs(sums - (sums > 0.5)).max() < 2e-5 and sums.max() > 0.5
                for sums in (rows.sum(1) for rows in self._matrices() if rows.shape[1] > 2)
            )
        )

    def _is_geometric(self) -> bool:
        """Recognises a geometric series, such as the few slopes of ALiBi."""
        powers = np.log2(np.abs(self.values))
        return powers.ndim == 1 and (not (powers % 1).any() or (_is_ramp(powers.tolist(), 0) or 0) > 1)

    def _has_waves_in_pairs(self) -> bool:
        """Sines with their cosines have half the square of their amplitude as mean square, in any order."""
        squares = self.values**2
        if squares.ndim < 2 or squares.size < 16:
            return False
        slack = _NOISE + self._steps.max() / (peak := squares.max()) ** 0.5
        for axis in (0, -1):
            means = [x for x in (squares.sum(axis) / squares.shape[axis]).ravel().tolist() if x > 0]
            is_level = len(means) > 3 and max(means) - min(means) <= slack * peak
            if is_level and abs(sum(means) / len(means) / peak - 0.5) < 0.02:
                return len(np.unique(squares)) > 4
        return False

    def _along_an_axis(self, test: Callable[[list[tuple[Line, float]]], Iterable[int | None]]) -> bool:
        """Tells whether most lines along some axis pass `test`.

        It counts the coincidences in each line that fits, and gives 0 if it does not, and None if it cannot tell.
        """
        for lines in map(copy, self._lines):
            found: list[int | None] = []
            # As many at a time as it takes to rule an axis out.
            while found.count(0) <= _LINES // 4 and (some := list(islice(lines, _LINES // 4 + 1))):
                found += test(some)
            fits, misses = list(filter(None, found)), found.count(0)
            if misses <= _LINES // 4 and sum(fits) >= 2 and len(fits) >= 3 * misses:
                return True
        return False

    @cached_property
    def _lines(self) -> list[Iterator[tuple[Line, float]]]:
        """Returns the lines of each axis as an iterator to copy, so that only those that tests reach are made, once."""
        axes = (axis for axis, size in enumerate(self.values.shape) if size >= 3)
        return [tee(_some_lines(self.values, self._steps, axis), 1)[0] for axis in axes]


def _some_lines(values: Array, steps: Array, axis: int) -> Iterator[tuple[Line, float]]:
    """Yields some lines along `axis`, each with the step of the numbers that it is stored in."""
    shape = prod(values.shape[:axis]), values.shape[axis], prod(values.shape[axis + 1 :])
    outer, inner = _line_indices(shape[0], shape[2])
    values, steps = values.reshape(shape)[outer, :, inner], steps.reshape(shape)[outer, :, inner]
    kept = values > _MASKED
    for row, mask, step in zip(values, kept, steps.max(1, where=kept, initial=0).tolist(), strict=True):
        if any(line := row[mask].tolist()):
            # Long stretches of zeros at the ends are padding.
            yield inside if len(inside := _trimmed(line)) < len(line) - 2 else line, step


@lru_cache(256)
def _line_indices(outer: int, inner: int) -> tuple[Array, Array]:
    last = outer * inner - 1
    numbers = list(dict.fromkeys([*(int(at * (last / (_LINES - 1))) for at in range(_LINES - 1)), last]))
    return np.divmod(numbers, inner)


def _trimmed(line: Line) -> Line:
    start, stop = 0, len(line)
    while not line[start]:
        start += 1
    while not line[stop - 1]:
        stop -= 1
    return line[start:stop]


def _obey_recurrences(lines: list[tuple[Line, float]]) -> list[int | None]:
    """Tests that each sample is one linear function of the few before it, as in ramps, powers and sinusoids."""
    by_length: dict[int, list[tuple[int, Line, float]]] = defaultdict(list)
    for number, (line, step) in enumerate(lines):
        for part in _formula_parts(line) if len(line) >= 6 else ():
            # Quartiles, since a few outliers make the rest of a line look flat.
            ordered = sorted(part)
            spread = (ordered[len(part) * 3 // 4] - ordered[len(part) // 4]) / 2
            # A few levels fall into a pattern by chance.
            gaps = sorted(map(sub, ordered[1:], ordered))
            if len(part) >= 6 and spread > 10 * step and gaps[-3] > _NOISE * spread:
                by_length[len(part)].append((number, part, max(_NOISE * spread, step / 2)))
    verdicts: list[int | None] = [None] * len(lines)
    for length, group in by_length.items():
        order = min(max(2, (length - 2) // 3), _HIGHEST_ORDER)
        rows, spare = length - order, length - 2 * order - 1
        windows = np.array([part for _, part, _ in group])[:, _window_indices(rows, order + 1)]
        least = np.linalg.svd(windows - windows.sum(1, keepdims=True) / rows, compute_uv=False)[:, -1]
        for (number, _, noise), residual in zip(group, least.tolist(), strict=True):
            verdicts[number] = max(verdicts[number] or 0, spare if residual <= noise * spare**0.5 else 0)
    return verdicts


@lru_cache(256)
def _window_indices(count: int, width: int) -> Array:
    return np.arange(count)[:, None] + np.arange(width)


def _formula_parts(line: Line) -> list[Line]:
    """Returns what may be one formula: a table may join two in the middle, or repeat one for each row of a grid."""
    line = line[: min(max(32, len(line) // 2), 256)]
    distinct, peak = list(dict.fromkeys(line)), line.index(max(line))
    parts = [line, distinct] if 2 * len(distinct) <= len(line) else [line]
    if 0 < peak < len(line) - 1 and line[peak - 1] == line[peak + 1]:  # It falls off with the distance.
        parts.append(max(line[peak:], line[: peak + 1], key=len))
    return parts


def _is_symmetric(line: Line, step: float) -> int | None:
    """Tests that a line mirrors itself, perhaps with the other sign, as blurs and edge detectors do."""
    sizes = list(map(abs, line))
    if len(line) < 3 or (peak := max(sizes)) - min(sizes) <= max(10 * step, peak / 100):
        return None
    for part in (sizes, _trimmed(sizes), sizes[1:], sizes[:-1])[: 4 if len(line) > 8 else 1]:
        if abs(part[0] - part[-1]) <= 1e-5 * peak and max(map(sub, part, reversed(part))) <= 1e-5 * peak:
            return sum(map(bool, part[: len(part) // 2])) or None
    return 0


def _is_ramp(line: Line, step: float) -> int | None:
    """Tells whether the levels are evenly spaced, as coordinates and distances are."""
    gaps = np.diff(np.unique(line))
    if len(gaps) < 2:
        return None
    is_even = gaps.min() > 4 * step and np.ptp(gaps) <= max(1e-4 * gaps.min(), 1.01 * step)
    return len(gaps) - 1 if is_even else 0
