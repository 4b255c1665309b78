"""Checks that jobs which may run in either order, or at once, never touch the same bytes unless both only read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onert_train.backends.memory import Place
from onert_train.compiler.lowering.sequences import OpSequence
from onert_train.compiler.memory.verifier import PlanError
from onert_train.ir import Graph


def verify_no_races(graph: Graph, places: Mapping[int, Place], jobs: Sequence[OpSequence]) -> None:
    if not jobs:
        return
    spans = {
        x: (place, Place(place.region, place.offset + graph.operands[x].type.nbytes))
        for x, place in places.items()
    }
    edges = {
        edge: number for number, edge in enumerate(sorted({edge for span in spans.values() for edge in span}))
    }
    # Sets of jobs are bit masks. For each stretch of bytes: its last writer, and all who have touched it since.
    writer, touchers = [0] * len(edges), [0] * len(edges)
    done_before: list[int] = []
    for index, job in enumerate(jobs):
        if not index or job.stage is not jobs[index - 1].stage:
            earlier_stages = (1 << index) - 1
        known = earlier_stages | 1 << index
        for other in job.after:
            known |= done_before[other]
        done_before.append(known)
        for operation in (graph.operations[at] for at in job.positions):
            written = {*operation.outputs, operation.scratch} if operation.op.has_kernel else set()
            for operand in spans.keys() & {*operation.inputs, *written}:
                for stretch in range(edges[spans[operand][0]], edges[spans[operand][1]]):
                    if (touchers if operand in written else writer)[stretch] & ~known:
                        raise PlanError(f"{operation} may touch operand {operand} while another job does")
                    if operand in written:
                        writer[stretch] = 1 << index
                    touchers[stretch] = 1 << index | (0 if operand in written else touchers[stretch])
