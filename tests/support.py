"""Helpers that several test modules share."""

import numpy as np

from onert_train.compiler.executor_factory import ExecutorFactory
from onert_train.compiler.options import Options


def run_graph(graph, arrays, backends=("native",), threads=1, variables=None):
    """Compiles any graph, runs it once and returns its outputs. `variables` are updated in place."""
    executor = ExecutorFactory(Options.parse(backends, threads=threads), variables).inference(graph)
    outputs = executor.run([np.asarray(array, order="C") for array in arrays], 1)
    return [out.reshape(type.shape) for out, type in zip(outputs, graph.types(graph.outputs), strict=True)]
