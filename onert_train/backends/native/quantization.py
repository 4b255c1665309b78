"""Lowers quantization, real and simulated."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from onert_train.backends.native.commands import Command, Site, integers, loop, lowers, strides
from onert_train.backends.native.loops import NO_PARAMETERS
from onert_train.ops.quantization import Dequantize, FakeHalf, FakeQuantize, FakeQuantizeGradient

# In the order of quantization.h.
STORED_TYPES = tuple(map(np.dtype, ("int8", "uint8", "int16", "int32", "float16")))


def _scaled(kernel: str, site: Site, low: int = 0, high: int = 0, stored_type: int = 0) -> Command:
    shape, (*tensors, scale, zero_point) = site.out_shape, site.whole_inputs()
    levels = zip(shape, strides(shape), strides(shape), strides(site.shapes[-1], len(shape)), strict=True)
    parameters = integers(low, high, stored_type) + loop(levels)
    return Command(kernel, [(site.out, 0), scale, zero_point, *tensors], parameters, prod(shape))


@lowers(Dequantize)
def dequantize(op: Dequantize, site: Site) -> Iterator[Command]:
    yield _scaled("dequantize", site, stored_type=STORED_TYPES.index(site.dtype))


@lowers(FakeQuantize, FakeQuantizeGradient)
def fake_quantize(op: FakeQuantize | FakeQuantizeGradient, site: Site) -> Iterator[Command]:
    kernel = "fake_quantize" if isinstance(op, FakeQuantize) else "fake_quantize_gradient"
    yield _scaled(kernel, site, op.low, op.high)


@lowers(FakeHalf)
def fake_half(op: FakeHalf, site: Site) -> Iterator[Command]:
    size = prod(site.out_shape)
    parameters = NO_PARAMETERS + loop([(size, 1, 1, 0)])
    yield Command("fake_half", [(site.out, 0), *site.whole_inputs()], parameters, size)
