"""Widens a graph to float64, for gradient checks."""

from __future__ import annotations

from dataclasses import fields, replace

import numpy as np

from onert_train.ir import FLOAT32, FLOAT64, Graph, Op, Operand, TensorType


def widen(graph: Graph) -> Graph:
    operations = (operation._replace(op=_widen_op(operation.op)) for operation in graph.operations)
    return replace(graph, operands=tuple(map(_widen_operand, graph.operands)), operations=tuple(operations))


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
