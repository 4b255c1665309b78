"""Lowers accumulation, the finite check and the optimizers' updates, which all work in place."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from onert_train.backends.native.commands import Command, Site, integers, lowers, reals
from onert_train.backends.native.fused import CheckedSumReplicas
from onert_train.backends.native.loops import copy
from onert_train.ir import Op
from onert_train.ops import step


def _in_place(kernel: str, op: Op, site: Site, parameters: bytes = b"") -> list[Command]:
    size = prod(site.shapes[0])
    work = size * max(op.overwrites, 1)
    return [Command(kernel, site.whole_inputs(), integers(size) + parameters, work, op.overwrites)]


@lowers(step.Accumulate)
def accumulate(op: step.Accumulate, site: Site) -> list[Command]:
    return _in_place("accumulate", op, site)


@lowers(step.SumReplicas, step.CheckFinite, CheckedSumReplicas)
def sum_replicas(op: Op, site: Site) -> list[Command]:
    sums, checks = isinstance(op, step.SumReplicas), type(op) is not step.SumReplicas
    return _in_place("sum_replicas", op, site, integers(sums, checks))


@lowers(step.Assign)
def assign(op: step.Assign, site: Site) -> Iterator[Command]:
    yield copy(site.inputs[0], site.inputs[1], site.out_shape, site.dtype)


@lowers(step.SgdUpdate)
def sgd(op: step.SgdUpdate, site: Site) -> list[Command]:
    return _in_place("sgd", op, site)


@lowers(step.MomentumUpdate)
def momentum(op: step.MomentumUpdate, site: Site) -> list[Command]:
    return _in_place("momentum", op, site, integers(op.nesterov) + reals(op.momentum))


@lowers(step.AdamUpdate)
def adam(op: step.AdamUpdate, site: Site) -> list[Command]:
    return _in_place("adam", op, site, reals(op.beta1, op.beta2, op.epsilon, op.decay))


@lowers(step.RmsPropUpdate)
def rmsprop(op: step.RmsPropUpdate, site: Site) -> list[Command]:
    return _in_place("rmsprop", op, site, reals(op.rho, op.epsilon))


@lowers(step.LionUpdate)
def lion(op: step.LionUpdate, site: Site) -> list[Command]:
    return _in_place("lion", op, site, reals(op.beta1, op.beta2, op.decay))
