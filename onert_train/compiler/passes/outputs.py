"""Lets every output be written straight into the caller's array."""

from __future__ import annotations

from onert_train.ir import Graph, GraphBuilder
from onert_train.ops.movement import Copy


def separate_outputs(graph: Graph) -> Graph:
    """Copies each output that shares memory with an input, a constant or another output."""
    builder, outputs = GraphBuilder(graph), []
    varying = graph.downstream(graph.inputs).difference(graph.inputs)
    for output in graph.outputs:
        owner = graph.viewed(output)
        is_separate = owner in varying or graph.operands[output].type.is_dynamic  # The executor copies those.
        outputs.append(output if is_separate else builder.add_operation(Copy(), [output])[0])
        varying.discard(owner)
    return builder.finish(outputs)
