"""Lowers gathers, scatters and ArgMax."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from onert_train.backends.native.commands import Command, Site, integers, lowers
from onert_train.backends.native.scalars import ELEMENTS
from onert_train.ir import Shape
from onert_train.ops.indexing import ArgMax, Gather, ScatterAdd


def _parameters(table: Shape, axis: int, site: Site) -> bytes:
    row_bytes = prod(table[axis + 1 :]) * site.dtype.itemsize
    index_element = ELEMENTS.index(site.dtypes[1])
    return integers(prod(table[:axis]), table[axis], prod(site.shapes[1]), row_bytes, index_element)


@lowers(Gather)
def gather(op: Gather, site: Site) -> Iterator[Command]:
    parameters = _parameters(site.shapes[0], op.axis, site)
    yield Command("gather", [(site.out, 0), *site.whole_inputs()], parameters, prod(site.out_shape))


@lowers(ScatterAdd)
def scatter_add(op: ScatterAdd, site: Site) -> Iterator[Command]:
    updates, indices = site.whole_inputs()
    parameters, work = _parameters(site.out_shape, op.axis, site), prod(site.out_shape) + prod(site.shapes[0])
    yield Command("scatter_add", site.with_post_ops(updates, indices), parameters, work)


@lowers(ArgMax)
def argmax(op: ArgMax, site: Site) -> Iterator[Command]:
    (shape,) = site.shapes
    parameters = integers(prod(shape[: op.axis]), shape[op.axis], prod(shape[op.axis + 1 :]))
    yield Command("argmax", [(site.out, 0), *site.whole_inputs()], parameters, prod(shape))
