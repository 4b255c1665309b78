"""Groups a graph's operations into a file's operators, fusing them as the TFLite converter does."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onert_train.formats.tflite.operators.arithmetic import BINARY, REDUCTIONS, UNARY
from onert_train.formats.tflite.parsing.schema import CLIPS, SAME, VALID
from onert_train.ir import INT32, Array, Graph, Operation
from onert_train.ops.convolution import Conv2D, DepthwiseConv2D
from onert_train.ops.elementwise import BiasAdd, Clip
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Concat, Pad, Reshape, Transpose
from onert_train.ops.pooling import AveragePool2D, MaxPool2D
from onert_train.ops.reduction import Reduction, Softmax
from onert_train.ops.window import Sliding, image_size

_KINDS: dict[type, str] = {
    Conv2D: "CONV_2D",
    DepthwiseConv2D: "DEPTHWISE_CONV_2D",
    MaxPool2D: "MAX_POOL_2D",
    AveragePool2D: "AVERAGE_POOL_2D",
    BiasAdd: "ADD",
    **{type(op): kind for kind, (op, _) in BINARY.items()},
    **{op: kind for kind, op in REDUCTIONS.items()},
}
_UNARY_KINDS = {op: kind for kind, op in UNARY.items()}
_ACTIVATIONS = {Clip(low, high): code for code, (_, low, high) in CLIPS.items()}
_TAKE_BIAS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_TAKE_ACTIVATION = (*_TAKE_BIAS, *BINARY, "MAX_POOL_2D", "AVERAGE_POOL_2D")


@dataclass
class FusedLayer:
    """One operator of the file."""

    kind: str
    inputs: list[int | Array | None]  # An operand, a constant that only the file has, or an absent input.
    options: dict[str, Any] = field(default_factory=dict)
    operations: list[int] = field(default_factory=list)  # The positions of those that it computes.
    output: int = -1
    is_writable: bool = True


def fuse(graph: Graph) -> list[FusedLayer]:
    """The layers, in an order in which they can run."""
    layers: dict[int, FusedLayer] = {}  # By output, so that a layer that grows moves behind its new inputs.
    for position, operation in enumerate(graph.operations):
        first = operation.inputs[0] if operation.inputs else -1
        if _is_private(graph, layers, first) and _absorb(graph, layers, layers[first], operation):
            layer = layers.pop(first)
        else:
            layer = _layer(graph, operation) or FusedLayer(operation.op.name, [], is_writable=False)
        layer.operations.append(position)
        layer.output = operation.outputs[0]
        layers[layer.output] = layer
    return list(layers.values())


def _is_private(graph: Graph, layers: dict[int, FusedLayer], operand: int) -> bool:
    """Whether the operand is a layer's output that can vanish inside a larger one."""
    return operand in layers and len(graph.users[operand]) == 1 and operand not in graph.outputs


def _absorb(graph: Graph, layers: dict[int, FusedLayer], layer: FusedLayer, operation: Operation) -> bool:
    """Extends `layer` by the operation that reads its output, if the operator has an option for that."""
    op, last = operation.op, graph.operations[layer.operations[-1]].op
    if isinstance(op, BiasAdd) and layer.kind in _TAKE_BIAS and not isinstance(last, BiasAdd | Clip):
        layer.inputs[2] = operation.inputs[1]
        return True
    if isinstance(op, Clip) and op in _ACTIVATIONS and layer.kind in _TAKE_ACTIVATION:
        if isinstance(last, Clip):
            return False
        layer.options["fused_activation_function"] = _ACTIVATIONS[op]
        return True
    if isinstance(op, Reshape) and isinstance(last, Reduction) and layer.is_writable:
        shape = graph.operands[layer.output].type.shape
        layer.options["keep_dims"] = op.shape != tuple(np.delete(shape, last.axes).tolist())
        return not layer.options["keep_dims"]
    if isinstance(op, Reshape) and isinstance(last, MatMul) and layer.is_writable:
        return _absorb_rows(graph, layers, layer, op)
    return False


def _absorb_rows(graph: Graph, layers: dict[int, FusedLayer], dense: FusedLayer, after: Reshape) -> bool:
    """A dense layer on any other rank than 2 stands between a Reshape into rows and one back."""
    rows, weights = graph.operations[dense.operations[0]].inputs
    if not _is_private(graph, layers, rows) or layers[rows].kind != "RESHAPE":
        return False
    (x,) = graph.operations[layers[rows].operations[0]].inputs
    shape, (units, depth) = graph.operands[x].type.shape, graph.operands[weights].type.shape
    if shape[-1:] != (depth,) or after.shape != (*shape[:-1], units):
        return False
    dense.inputs[0] = x
    dense.options["keep_num_dims"] = True
    dense.operations[:0] = layers.pop(rows).operations
    return True


def _layer(graph: Graph, operation: Operation) -> FusedLayer | None:
    op, inputs, types = operation.op, operation.inputs, graph.types(operation.inputs)
    if op in _UNARY_KINDS:
        return FusedLayer(_UNARY_KINDS[op], [*inputs])
    match op:
        case Sliding() if type(op) in _KINDS:
            return _sliding_layer(graph, operation, op)
        case MatMul(transpose_a=False, transpose_b=True) if types[0].rank == types[1].rank == 2:
            return FusedLayer("FULLY_CONNECTED", [*inputs, None])
        case Reduction() if type(op) in _KINDS:
            return FusedLayer(_KINDS[type(op)], [*inputs, np.array(op.axes, INT32)], {"keep_dims": True})
        case Softmax() if op.axis == types[0].rank - 1:
            return FusedLayer("SOFTMAX", [*inputs], {"beta": 1.0})
        case Reshape():
            return FusedLayer("RESHAPE", [*inputs, np.array(op.shape, INT32)], {"new_shape": op.shape})
        case Transpose():
            return FusedLayer("TRANSPOSE", [*inputs, np.array(op.order, INT32)])
        case Concat():
            return FusedLayer("CONCATENATION", [*inputs], {"axis": op.axis})
        case Pad(fill=0):
            return FusedLayer("PAD", [*inputs, np.array(op.widths, INT32)])
        case Pad():
            return FusedLayer(
                "PADV2", [*inputs, np.array(op.widths, INT32), np.array(op.fill, types[0].dtype)]
            )
    return FusedLayer(_KINDS[type(op)], [*inputs]) if type(op) in _KINDS else None


def _sliding_layer(graph: Graph, operation: Operation, op: Sliding) -> FusedLayer | None:
    window, (x, y) = op.window, graph.types((operation.inputs[0], *operation.outputs))
    is_padded = window.padding != ((0, 0), (0, 0))
    if is_padded and window != window.same(image_size(x)):
        return None
    options = {"padding": SAME if is_padded else VALID}
    options["stride_h"], options["stride_w"] = window.stride
    layer = FusedLayer(_KINDS[type(op)], [*operation.inputs], options)
    if isinstance(op, MaxPool2D | AveragePool2D):
        options["filter_height"], options["filter_width"] = window.size
        return layer if window.dilation == (1, 1) else None
    options["dilation_h_factor"], options["dilation_w_factor"] = window.dilation
    if isinstance(op, DepthwiseConv2D):
        options["depth_multiplier"] = y.shape[3] // x.shape[3]
    layer.inputs.append(np.zeros(y.shape[3], y.dtype))  # The runtimes want a bias.
    return layer
