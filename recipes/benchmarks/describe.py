"""Describes a .tflite file through LiteRT's own schema, so that a fault in our importer cannot reach the peers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .network import Array, BenchmarkError, Layer, Network

_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_KINDS = {
    "CONV_2D": "conv",
    "DEPTHWISE_CONV_2D": "conv",
    "FULLY_CONNECTED": "dense",
    "ADD": "add",
    "MAX_POOL_2D": "max_pool",
    "AVERAGE_POOL_2D": "average_pool",
    "MEAN": "global_mean",
    "RESHAPE": "flatten",
    "SQUEEZE": "flatten",
    "SOFTMAX": "softmax",
}
_ACTIVATIONS = {
    schema.ActivationFunctionType.NONE: None,
    schema.ActivationFunctionType.RELU: "relu",
    schema.ActivationFunctionType.RELU6: "relu6",
}


def describe(path: Path) -> tuple[Network, list[list[Array]]]:
    """Returns the network, and the weights of each layer. Attributes that it ignores show up as unequal losses."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    graph = model.subgraphs[0]
    values = {graph.inputs[0]: 0} | {op.outputs[0]: at + 1 for at, op in enumerate(graph.operators)}
    shapes = [tensor.shape.tolist() for tensor in graph.tensors]

    def constant(index: int) -> Array:
        tensor = graph.tensors[index]
        if tensor.type != schema.TensorType.FLOAT32:
            raise BenchmarkError(f"{path}: the benchmark needs float32 weights")
        return np.frombuffer(model.buffers[tensor.buffer].data, np.float32).reshape(shapes[index])

    layers: list[Layer] = []
    weights = []
    for operator in graph.operators:
        code, options = model.operatorCodes[operator.opcodeIndex], operator.builtinOptions
        name = _OPERATOR_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
        activation = getattr(options, "fusedActivationFunction", schema.ActivationFunctionType.NONE)
        if name not in _KINDS or activation not in _ACTIVATIONS:
            raise BenchmarkError(f"{path}: the peers' runners cannot build operator {len(layers)}, a {name}")
        kind, source = _KINDS[name], shapes[operator.inputs[0]][1:]
        arrays = [constant(i) for i in operator.inputs[1:] if i >= 0] if kind in ("conv", "dense") else []
        if name == "DEPTHWISE_CONV_2D":
            arrays[0] = np.ascontiguousarray(arrays[0].swapaxes(0, 3))
        layer = Layer(
            kind,
            inputs=[values[index] for index in operator.inputs if index in values],
            shape=shapes[operator.outputs[0]][1:],
            activation=_ACTIVATIONS[activation],
            weights=[array.shape for array in arrays],
        )
        layers.append(_with_window(layer, options, source) if hasattr(options, "strideH") else layer)
        weights.append(arrays)
    if [at for at, layer in enumerate(layers) if layer.kind == "softmax"] != [len(layers) - 1]:
        raise BenchmarkError(f"{path}: the benchmark needs a classifier whose only softmax comes last")
    return Network(shapes[graph.inputs[0]][1:], layers), weights


def _with_window(layer: Layer, options: Any, source: list[int]) -> Layer:
    window = layer.weights[0][1:3] if layer.weights else (options.filterHeight, options.filterWidth)
    stride = (options.strideH, options.strideW)
    # Whatever the output's size calls for, with the odd pixel at the end: this covers SAME and VALID.
    totals = [max((layer.shape[axis] - 1) * stride[axis] + window[axis] - source[axis], 0) for axis in (0, 1)]
    return layer._replace(
        groups=source[2] // layer.weights[0][3] if layer.weights else 1,
        window=window,
        stride=stride,
        padding=[(total // 2, total - total // 2) for total in totals],
    )
