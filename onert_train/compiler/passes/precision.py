"""Widens a graph to float64, for gradient checks."""

from __future__ import annotations

from dataclasses import fields, replace

import numpy as np

from onert_train.ir import FLOAT32, FLOAT64, Graph, Op, Operand, TensorType
from onert_train.ops.elementwise import Cast
from onert_train.ops.stored import Decode


def widen(graph: Graph) -> Graph:
    operands, operations = list(map(_widen_operand, graph.operands)), []
    for operation in graph.operations:
        if isinstance(operation.op, Decode):  # It gives float32 only.
            decoded = (len(operands),)
            operands.append(graph.operands[operation.outputs[0]])
            operations.append(operation._replace(outputs=decoded))
            operation = operation._replace(op=Cast(FLOAT64), inputs=decoded)
        operations.append(operation._replace(op=_widen_op(operation.op)))
    return replace(graph, operands=tuple(operands), operations=tuple(operations))


def _widen_operand(operand: Operand) -> Operand:
    if operand.type.dtype != FLOAT32:
        return operand
    data = None if operand.data is None else operand.data.astype(FLOAT64)
    return operand._replace(type=TensorType(FLOAT64, operand.type.shape), data=data)


def _widen_op(op: Op) -> Op:
    attributes = {field.name: getattr(op, field.name) for field in fields(op)}
    floats = [name for name, value in attributes.items() if isinstance(value, np.dtype) and value == FLOAT32]
    changes: dict[str, object] = dict.fromkeys(floats, FLOAT64)
    changes.update({name: widen(value) for name, value in attributes.items() if isinstance(value, Graph)})
    return replace(op, **changes) if changes else op
