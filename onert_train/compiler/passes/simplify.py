"""Turns a graph as it was imported into the same function in the form that runs best."""

from __future__ import annotations

from onert_train.compiler.passes.constants import fold_constants
from onert_train.compiler.passes.modes import inference_mode
from onert_train.compiler.passes.recognition import recognise
from onert_train.compiler.passes.transposes import sink_transposes
from onert_train.ir import Graph
from onert_train.ops.layout import TO_CHANNELS_FIRST
from onert_train.ops.movement import Transpose
from onert_train.ops.window import Sliding

_SEQUENCE = (0, 2, 1)  # Between the two layouts of a 1-D convolution.


def simplify(graph: Graph) -> Graph:
    graph = inference_mode(graph)
    if any(operation.op == Transpose(TO_CHANNELS_FIRST) for operation in graph.operations):
        # A channels-first file has each layer between two transposes.
        graph = sink_transposes(graph, TO_CHANNELS_FIRST)
    windows = {operation.origin for operation in graph.operations if isinstance(operation.op, Sliding)}
    if any(each.op == Transpose(_SEQUENCE) and each.origin in windows for each in graph.operations):
        graph = sink_transposes(graph, _SEQUENCE)
    return recognise(fold_constants(graph))
