"""Cuts a graph where training starts to matter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onert_train.ir import Graph, Operand, Operation, Storage
from onert_train.ops.batching import follow_batch
from onert_train.ops.movement import Reshape
from onert_train.ops.normalization import Dropout
from onert_train.ops.value import Tracer

# Reading one number back from a file takes about as long as this many multiply-adds...
_WORK_PER_ELEMENT = 200
# ...and finding a sample in it as long as reading this many.
_ELEMENTS_PER_SAMPLE = 1000


class Halves(NamedTuple):
    frozen: Graph  # Its outputs, each of the shape [samples, elements], are the inputs of `rest`.
    rest: Graph


def cut_off_frozen(
    graph: Graph, samples: int, dropout: bool, kept_inputs: Sequence[int] = ()
) -> Halves | None:
    """Splits the graph into a frozen backbone and a trainable tail, if caching the features pays."""
    sources = [at for at, operand in enumerate(graph.operands) if operand.storage is Storage.VARIABLE]
    if dropout:
        sources += [x.outputs[0] for x in graph.operations if isinstance(x.op, Dropout) and x.op.rate]
    changing = graph.downstream(sources)
    fixed = graph.downstream(graph.inputs) - changing
    before = [each for each in graph.operations if not fixed.isdisjoint(each.outputs)]
    after = [each for each in graph.operations if fixed.isdisjoint(each.outputs)]
    kept = [graph.inputs[at] for at in kept_inputs]  # A loss reads them. They stay inputs, and come first.
    edge = list(dict.fromkeys([*kept, *(x for each in after for x in each.inputs if x in fixed)]))
    # A loss looks behind its output for the logits.
    if not edge or not changing.issuperset(graph.outputs) or not _has_samples_in_rows(graph, edge, samples):
        return None
    saved, elements = sum(map(graph.work, before)), sum(type.size for type in graph.types(edge))
    if saved < max(
        _WORK_PER_ELEMENT * (elements + _ELEMENTS_PER_SAMPLE * samples), sum(map(graph.work, after)) // 2
    ):
        return None

    tracer = Tracer(graph)
    rows = [tracer.value(x).reshape((samples, -1)) for x in edge]
    frozen = tracer.finish(each.index for each in rows).pruned()

    operands = list(graph.operands)
    for x in graph.inputs:
        operands[x] = operands[x]._replace(storage=Storage.COMPUTED)
    inputs = tuple(range(len(operands), len(operands) + len(edge)))
    operands += [Operand(each.type, Storage.INPUT, "frozen layers' output") for each in rows]
    entries = [
        Operation(Reshape(operands[x].type.shape), (new,), (x,)) for new, x in zip(inputs, edge, strict=True)
    ]
    rest = replace(graph, operands=tuple(operands), operations=(*entries, *after), inputs=inputs)
    return Halves(frozen, rest.pruned())


def _has_samples_in_rows(graph: Graph, edge: list[int], samples: int) -> bool:
    if any(type.is_dynamic or not type.size for type in graph.types(edge)):
        return False
    followed = follow_batch(graph, 2) if samples > 1 else None
    return samples == 1 or (followed is not None and all(followed[1][x] == 0 for x in edge))
