"""Turns a graph as it was imported into the same function in the form that runs best."""

from __future__ import annotations

from onert_train.compiler.passes.constants import fold_constants
from onert_train.compiler.passes.modes import inference_mode
from onert_train.compiler.passes.recognition import recognise
from onert_train.compiler.passes.recurrent import tidy_sequences
from onert_train.compiler.passes.transformers import fuse_blocks
from onert_train.compiler.passes.transposes import sink_transposes
from onert_train.ir import Graph
from onert_train.ops.layout import TO_CHANNELS_FIRST
from onert_train.ops.movement import Transpose
from onert_train.ops.window import Sliding

# Between the two layouts of 1-D and of 3-D convolutions.
_SEQUENCE, _VOLUME = (0, 2, 1), (0, 4, 1, 2, 3)


def simplify(graph: Graph) -> Graph:
    graph = tidy_sequences(inference_mode(graph))
    windows = {operation.origin for operation in graph.operations if isinstance(operation.op, Sliding)}
    for order in (TO_CHANNELS_FIRST, _SEQUENCE, _VOLUME):
        # A channels-first file has each layer between two transposes.
        origins = {x.origin for x in graph.operations if type(x.op) is Transpose and x.op.order == order}
        if origins if order == TO_CHANNELS_FIRST else origins & windows:
            graph = sink_transposes(graph, order)
    return fuse_blocks(recognise(fold_constants(graph)))
