"""Lowers batch normalisation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from onert_train.backends.native.commands import SCRATCH, Command, Site, integers, lowers, reals
from onert_train.ir import Op, Shape, TensorType
from onert_train.ops.composites.batch_norm import BatchNormalize, BatchNormGradient, BatchNormSums, Moments


def _parts(x: Shape, threads: int) -> int:
    return min(threads, prod(x[:-1]))


def _parameters(site: Site, epsilon: float = 0) -> bytes:
    x = site.shapes[0]
    return site.post_ops + reals(epsilon) + integers(prod(x[:-1]), x[-1], _parts(x, site.threads))


def _partial_sums(op: Op, inputs: Sequence[TensorType], threads: int) -> int:
    return _parts(inputs[0].shape, threads) * 3 * inputs[0].shape[-1]


SCRATCH[Moments] = SCRATCH[BatchNormSums] = _partial_sums


@lowers(Moments)
def moments(op: Moments, site: Site) -> Iterator[Command]:
    assert site.scratch is not None
    parts, parameters = (site.scratch, 0), _parameters(site)
    yield Command("moment_parts", [parts, *site.whole_inputs()], parameters, prod(site.shapes[0]))
    yield Command("join_parts", [(site.out, 0), parts], parameters, prod(site.out_shape))


@lowers(BatchNormSums)
def sums(op: BatchNormSums, site: Site) -> Iterator[Command]:
    assert site.scratch is not None
    (dy, x, measured), parts = site.whole_inputs(), (site.scratch, 0)
    parameters = _parameters(site, op.epsilon)
    yield Command("gradient_parts", [parts, x, dy, measured], parameters, prod(site.shapes[0]))
    yield Command("join_parts", [(site.out, 0), parts, measured], parameters, prod(site.out_shape))


@lowers(BatchNormalize)
def normalize(op: BatchNormalize, site: Site) -> Iterator[Command]:
    x, scale, offset, measured = site.whole_inputs()
    tensors = [*site.with_post_ops(x, measured), scale, offset]
    yield Command("batch_norm", tensors, _parameters(site, op.epsilon), prod(site.out_shape))


@lowers(BatchNormGradient)
def gradient(op: BatchNormGradient, site: Site) -> Iterator[Command]:
    tensors = [(site.out, 0), *site.whole_inputs()]
    yield Command("batch_norm_gradient", tensors, _parameters(site, op.epsilon), prod(site.out_shape))
