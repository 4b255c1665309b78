"""Passes that decide what is constant."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onert_train.backends.reference import evaluate
from onert_train.backends.reference.registry import KERNELS
from onert_train.ir import Graph, Operation, Stage, Storage
from onert_train.ops.base import Differentiable
from onert_train.ops.quantization import Dequantize

# Larger results are left to the set-up stage, where the plan counts them and frees what is only packed.
_LARGEST_FOLDED = 2**10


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
        # A bias is too small to be worth keeping quantized.
        is_vector = isinstance(op, Dequantize) and operands[operation.inputs[0]].type.rank <= 1
        is_early = op.earliest_stage is Stage.SETUP or is_vector
        is_small = op.is_view or all(type.size <= _LARGEST_FOLDED for type in graph.types(operation.outputs))
        if len(known) < len(values) or not is_early or not is_small or type(op) not in KERNELS:
            kept.append(operation)
            continue
        for output, data in zip(operation.outputs, evaluate(op, known), strict=True):
            operands[output] = operands[output]._replace(storage=Storage.CONSTANT, data=data)
    return _dequantize_for_each_use(replace(graph, operands=tuple(operands), operations=tuple(kept)))


def _dequantize_for_each_use(graph: Graph) -> Graph:
    """Makes a frozen weight's floats just before each reader, so that they do not wait for the backward pass."""
    if not any(isinstance(operation.op, Dequantize) for operation in graph.operations):
        return graph
    operands, operations = list(graph.operands), []
    recipes: dict[int, Operation] = {}

    def remade(operand: int, reader: Operation) -> int:
        if (recipe := recipes.get(operand)) is None:
            return operand
        inputs = tuple([remade(each, reader) for each in recipe.inputs])
        operands.append(operands[operand])
        outputs = (len(operands) - 1,)
        operations.append(Operation(recipe.op, inputs, outputs, reader.origin, reader.phase))
        return outputs[0]

    for operation in graph.operations:
        op, varying = operation.op, [x for x in operation.inputs if operands[x].data is None]
        preserves_values = isinstance(op, Differentiable) and op.preserves_values and len(varying) == 1
        if (isinstance(op, Dequantize) and not varying) or (preserves_values and varying[0] in recipes):
            recipes[operation.outputs[0]] = operation
        else:
            operation = operation._replace(inputs=tuple([remade(x, operation) for x in operation.inputs]))
        operations.append(operation)
    return replace(graph, operands=tuple(operands), operations=tuple(operations)).pruned()
