"""Lowers 3x3 convolutions and their input gradients to Winograd's F(2x2, 3x3), a band at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from onert_train.backends.native.commands import Command, Site, integers, lowers, reals
from onert_train.backends.native.fused import UNFUSED, WinogradFilter
from onert_train.backends.native.gemm import gemm, panel_width
from onert_train.ir import Op, Shape
from onert_train.ir.types import ceil_div, round_up
from onert_train.ops.convolution import Conv2D, Conv2DInputGradient

PLANES = 16
# With fewer channels the transforms cost what is saved, and with fewer patches the larger filters do.
MIN_CHANNELS = 32
MIN_PATCHES = 16
# The planes of a filter take 16/9 of its memory, for each of the two passes.
MAX_CHANNEL_PAIRS = 256 * 256
# In floats: the planes of a band stay in a small L2 cache.
BAND_SIZE = 49152
MIN_BAND, TILE_ROWS = 48, 6
# Keeps the planes out of each other's sets in the cache.
PLANE_GAP = 16


class Winograd(NamedTuple):
    backward: bool
    origin: tuple[int, int]  # Of the first patch in the image.
    image: Shape
    output: Shape

    @staticmethod
    def of(op: Op, inputs: Sequence[Shape], output: Shape) -> Winograd | None:
        """Returns the plan for `op`, if the method applies and pays."""
        if not isinstance(op, Conv2D | Conv2DInputGradient):
            return None
        window, backward = op.window, isinstance(op, Conv2DInputGradient)
        if (op.groups, window.size, window.stride, window.dilation) != (1, (3, 3), (1, 1), (1, 1)):
            return None
        (top, _), (left, _) = window.padding
        plan = Winograd(backward, (top - 2, left - 2) if backward else (-top, -left), inputs[0], output)
        channels = inputs[0][3], output[3]
        if min(channels) < MIN_CHANNELS or prod(channels) > MAX_CHANNEL_PAIRS:
            return None
        # Patches that hang over the edge waste their work.
        return plan if MIN_PATCHES <= plan.patches <= prod(output[:3]) // 3 else None

    @property
    def grid(self) -> tuple[int, int]:
        return (self.output[1] + 1) // 2, (self.output[2] + 1) // 2

    @property
    def patches(self) -> int:
        return self.output[0] * prod(self.grid)

    @property
    def band(self) -> int:
        wanted = max(BAND_SIZE // (PLANES * (self.image[3] + self.output[3])), MIN_BAND)
        bands = max(self.patches // wanted, 1)
        return min(ceil_div(self.patches, bands * TILE_ROWS) * TILE_ROWS, self.patches)

    @property
    def planes(self) -> tuple[int, int]:
        """Returns the floats in a plane of the image, and in one of the output."""
        return self.band * self.image[3] + PLANE_GAP, self.band * self.output[3] + PLANE_GAP

    @property
    def scratch_size(self) -> int:
        return PLANES * sum(self.planes)

    def commands(self, site: Site) -> Iterator[Command]:
        assert site.scratch is not None
        inputs, outputs, (plane, out_plane) = self.image[3], self.output[3], self.planes
        width = panel_width(outputs, site.isa)
        factors, results = (site.scratch, 0), (site.scratch, PLANES * plane)
        plain = site._replace(
            outputs=[site.scratch],
            bias=None,
            addend=None,
            mask=None,
            keep=None,
            post_ops=reals(*UNFUSED, *UNFUSED),
        )
        for first in range(0, self.patches, self.band):
            count = min(self.band, self.patches - first)
            band = (*self.grid, first, count)
            reading = site.post_ops + integers(*self.image[1:], *self.origin, *band, plane)
            writing = site.post_ops + integers(*self.output[1:], 0, 0, *band, out_plane)
            loops = (
                [(PLANES, out_plane, plane, round_up(outputs, width) * inputs)],
                [(count, outputs, inputs, 0)],
                [(outputs, 1, 0, 0)],
                [(inputs, 0, 1, 0)],
            )
            yield Command("winograd_input", [factors, (site.inputs[0], 0)], reading, PLANES * count * inputs)
            yield gemm(plain, factors, (site.inputs[1], 0), loops, at=results[1])
            yield Command("winograd_output", site.with_post_ops(results), writing, PLANES * count * outputs)


@lowers(WinogradFilter)
def transform_filter(op: WinogradFilter, site: Site) -> Iterator[Command]:
    outputs, _, _, inputs = site.shapes[0]
    if op.backward:
        start, parameters = 8 * inputs, integers(inputs, outputs, op.width, 1, 9 * inputs, -inputs)
    else:
        start, parameters = 0, integers(outputs, inputs, op.width, 9 * inputs, 1, inputs)
    tensors = [(site.out, 0), (site.inputs[0], start)]
    yield Command("winograd_filter", tensors, parameters, 4 * prod(site.out_shape))
