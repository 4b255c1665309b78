"""Graphs, operands, types and verifiers. Knows no operation, backend or file format."""

from onert_train.ir.builder import GraphBuilder
from onert_train.ir.graph import Graph, Operand, Operation, Origin, Storage
from onert_train.ir.op import BatchAxes, Op, Phase, Stage
from onert_train.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType, Shape, TensorType
from onert_train.ir.verify import verify

__all__ = [
    "BOOL",
    "FLOAT32",
    "FLOAT64",
    "INT32",
    "INT64",
    "Array",
    "BatchAxes",
    "DType",
    "Graph",
    "GraphBuilder",
    "Op",
    "Operand",
    "Operation",
    "Origin",
    "Phase",
    "Shape",
    "Stage",
    "Storage",
    "TensorType",
    "verify",
]
