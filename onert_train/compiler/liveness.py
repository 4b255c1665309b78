"""The liveness analysis, on which in-place writing, recomputation, 16-bit saving and the planners rely."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onert_train.ir import Array, Graph


class Block(NamedTuple):
    """The bytes that a value holds, and for how long."""

    size: int
    first: int  # Positions in the linear order, both included.
    last: int


def find_lives(steps: Iterable[tuple[Iterable[int], Iterable[int]]]) -> list[tuple[int, list[int]]]:
    """Returns each value with the positions that touch it, given what each step uses and what it makes anew.

    A value that is made again starts another life.
    """
    lives: list[tuple[int, list[int]]] = []
    latest: dict[int, list[int]] = {}
    for position, (used, made) in enumerate(steps):
        for value in used:
            if value in latest:
                latest[value].append(position)
            else:
                lives.append((value, latest.setdefault(value, [position])))
        for value in made:
            latest[value] = uses = [position]
            lives.append((value, uses))
    return lives


def find_uses(graph: Graph, owners: Mapping[int, int], with_views: bool = True) -> dict[int, list[int]]:
    """Returns the positions that touch each owner's memory. `owners` maps the operands of interest to theirs."""
    uses: dict[int, list[int]] = {}
    for at, each in enumerate(graph.operations):
        if with_views or not each.op.is_view:
            for x in (*each.inputs, *each.outputs, each.scratch):
                if x is not None and x in owners:
                    uses.setdefault(owners[x], []).append(at)
    return uses


def viewed_operands(graph: Graph) -> dict[int, int]:
    """Maps every operand to the one that it is a view of, or to itself."""
    owners = {x: x for x in range(len(graph.operands))}
    for operation in graph.operations:
        if operation.op.is_view:
            owners[operation.outputs[0]] = owners[operation.inputs[0]]
    return owners


def live_bytes(blocks: Sequence[tuple[int, int, int]], length: int) -> Array:
    """Returns the bytes in use at each of `length` positions, given the fields of each `Block`."""
    changes = [0] * (length + 1)
    for size, first, last in blocks:
        changes[first] += size
        changes[last + 1] -= size
    return np.cumsum(changes[:-1], dtype=np.int64)
