"""Lowers the operations that work on each vector along the last axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from onert_train.backends.native.commands import Command, Site, integers, lowers, reals
from onert_train.backends.native.fused import Affine, ScaledNormalizeGradient, SoftmaxGradient
from onert_train.ops.normalization import DropoutMask, Normalize, NormalizeGradient


def _on_rows(
    kernel: str, site: Site, inputs: Sequence[int], centers: bool = False, epsilon: float = 0, writes: int = 1
) -> list[Command]:
    *outer, length = site.out_shape
    outputs = (*site.outputs, *[None] * writes)[:writes]
    tensors = [None if x is None else (x, 0) for x in (*outputs, *inputs)]
    parameters = integers(prod(outer), length, centers) + reals(epsilon)
    return [Command(kernel, tensors, parameters, 3 * prod(site.out_shape), writes)]


@lowers(Normalize)
def normalize(op: Normalize, site: Site) -> list[Command]:
    return _on_rows("normalize", site, site.inputs, op.centers, op.epsilon)


@lowers(NormalizeGradient)
def normalize_gradient(op: NormalizeGradient, site: Site) -> list[Command]:
    return _on_rows("normalize_gradient", site, site.inputs, op.centers, op.epsilon, writes=3)


@lowers(ScaledNormalizeGradient)
def scaled_normalize_gradient(op: ScaledNormalizeGradient, site: Site) -> list[Command]:
    return normalize_gradient(op.gradient, site)


@lowers(Affine)
def affine(op: Affine, site: Site) -> list[Command]:
    return normalize(op.first, site)


@lowers(SoftmaxGradient)
def softmax_gradient(op: SoftmaxGradient, site: Site) -> list[Command]:
    return _on_rows("softmax_gradient", site, site.inputs)


@lowers(DropoutMask)
def dropout_mask(op: DropoutMask, site: Site) -> Iterator[Command]:
    parameters = integers(*site.out_shape, op.salt, int(op.rate * 2**24)) + reals(1 / (1 - op.rate))
    yield Command("dropout_mask", [(site.out, 0), *site.whole_inputs()], parameters, prod(site.out_shape))
