"""Passes that decide what is constant."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onert_train.backends.reference import evaluate
from onert_train.backends.reference.registry import KERNELS
from onert_train.ir import Graph, Stage, Storage


def make_variables(graph: Graph, constants: Collection[int]) -> Graph:
    """Turns `constants` into variables of the same names."""
    operands = list(graph.operands)
    for index in constants:
        operands[index] = operands[index]._replace(storage=Storage.VARIABLE, data=None)
    return replace(graph, operands=tuple(operands))


def fold_constants(graph: Graph) -> Graph:
    """Computes now what depends on constants alone, and drops what no output needs."""
    operands, kept = list(graph.operands), []
    for operation in graph.pruned().operations:
        op, values = operation.op, [operands[operand].data for operand in operation.inputs]
        known = [value for value in values if value is not None]
        if len(known) < len(values) or op.earliest_stage is not Stage.SETUP or type(op) not in KERNELS:
            kept.append(operation)
            continue
        for output, data in zip(operation.outputs, evaluate(op, known), strict=True):
            operands[output] = operands[output]._replace(storage=Storage.CONSTANT, data=data)
    return replace(graph, operands=tuple(operands), operations=tuple(kept))
