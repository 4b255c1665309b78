"""Lowers 16-bit activations and 8-bit moments."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from onert_train.backends.native.commands import Command, Site, integers, lowers, reals
from onert_train.ops.narrow import Narrow, NarrowAdamUpdate, Widen


@lowers(Narrow, Widen)
def convert(op: Narrow | Widen, site: Site) -> Iterator[Command]:
    size, tensors = prod(site.out_shape), [(site.out, 0), *site.whole_inputs()]
    parameters = integers(size, op.format == "float16")
    if isinstance(op, Narrow):
        yield Command("narrow", tensors, parameters + reals(op.low, op.high, *op.innermost), size)
    else:
        yield Command("widen", tensors, parameters, size)


@lowers(NarrowAdamUpdate)
def narrow_adam(op: NarrowAdamUpdate, site: Site) -> Iterator[Command]:
    size, adam = prod(site.out_shape), op.exact
    parameters = integers(size) + reals(adam.beta1, adam.beta2, adam.epsilon, adam.decay)
    yield Command("narrow_adam", site.whole_inputs(), parameters, size * op.overwrites, op.overwrites)
