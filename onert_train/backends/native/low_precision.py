"""Lowers 16-bit activations and 8-bit moments."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from onert_train.backends.native.commands import Command, Site, integers, lowers, reals
from onert_train.ops.low_precision import Adam8BitUpdate, From16Bits, To16Bits


@lowers(To16Bits, From16Bits)
def convert(op: To16Bits | From16Bits, site: Site) -> Iterator[Command]:
    size, tensors = prod(site.out_shape), [(site.out, 0), *site.whole_inputs()]
    parameters = integers(size, op.format == "float16")
    if isinstance(op, To16Bits):
        yield Command("to_16_bits", tensors, parameters + reals(op.low, op.high, *op.innermost), size)
    else:
        yield Command("from_16_bits", tensors, parameters, size)


@lowers(Adam8BitUpdate)
def adam_8_bit(op: Adam8BitUpdate, site: Site) -> Iterator[Command]:
    size, adam = prod(site.out_shape), op.exact
    parameters = integers(size, op.position) + reals(adam.beta1, adam.beta2, adam.epsilon, adam.decay)
    yield Command("adam_8_bit", site.whole_inputs(), parameters, size * op.overwrites, op.overwrites)
