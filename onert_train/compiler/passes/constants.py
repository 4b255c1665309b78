"""Passes that decide what is constant."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onert_train.backends.reference import evaluate
from onert_train.backends.reference.registry import KERNELS
from onert_train.ir import Graph, Op, Operation, Stage, Storage
from onert_train.ops.base import Differentiable
from onert_train.ops.indexing import Gather
from onert_train.ops.quantization import Dequantize
from onert_train.ops.rewriting import (
    Match,
    Replacement,
    Rewriter,
    Rule,
    rewrite,
)
from onert_train.ops.stored import Decode
from onert_train.ops.value import Value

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
    known = {at: x.data for at, x in enumerate(graph.operands) if x.data is not None}
    constants = set(known)

    def fold(rewriter: Rewriter, match: Match) -> Replacement:
        op, inputs, outputs, *_ = match.operation
        # A bias is too small to be worth keeping quantized.
        is_vector = isinstance(op, Dequantize) and known[inputs[0]].ndim <= 1
        is_early = op.earliest_stage is Stage.SETUP or is_vector
        is_small = op.is_view or all(type.size <= _LARGEST_FOLDED for type in graph.types(outputs))
        if not is_early or not is_small or type(op) not in KERNELS:
            return None
        for output, data in zip(outputs, evaluate(op, [known[x] for x in inputs]), strict=True):
            rewriter.operands[output] = graph.operands[output]._replace(storage=Storage.CONSTANT, data=data)
            known[output] = data
        constants.update(outputs)
        return []

    folded = rewrite(graph.pruned(), [Rule(Op, fold)], scope=lambda each: constants.issuperset(each.inputs))
    return _dequantize_for_each_use(rewrite(folded, [Rule(Gather, _gather_before_dequantizing)]))


def _gather_before_dequantizing(rewriter: Rewriter, match: Match) -> Value | None:
    """Dequantizes only the rows that are looked up."""
    table, indices = match.operation.inputs
    maker = rewriter.graph.definition(table)
    if maker is None or not isinstance(maker.op, Dequantize):
        return None
    stored, scale, zero_point = rewriter.values(maker.inputs)
    if scale.rank or rewriter.graph.operands[stored.index].data is None:
        return None
    return stored.apply(match.operation.op, rewriter.value(indices)).apply(maker.op, scale, zero_point)


def _dequantize_for_each_use(graph: Graph) -> Graph:
    """Makes a frozen weight's floats just before each reader, so that they do not wait for the backward pass."""
    if not any(isinstance(operation.op, Dequantize | Decode) for operation in graph.operations):
        return graph
    recipes: dict[int, Operation] = {}

    def read(rewriter: Rewriter, match: Match) -> Replacement:
        op, inputs, outputs, *_ = match.operation
        varying = [x for x in inputs if graph.operands[x].data is None]
        moves = isinstance(op, Differentiable) and op.preserves_values and len(varying) == 1
        if (isinstance(op, Dequantize | Decode) and not varying) or (moves and varying[0] in recipes):
            recipes[outputs[0]] = match.operation
        elif not recipes.keys().isdisjoint(varying):
            return match.operation._replace(
                inputs=tuple([_remade(rewriter, graph, recipes, x) for x in inputs])
            )
        return None

    return rewrite(graph, [Rule(Op, read)]).pruned()


def _remade(rewriter: Rewriter, graph: Graph, recipes: dict[int, Operation], operand: int) -> int:
    if (recipe := recipes.get(operand)) is None:
        return operand
    (copy,) = rewriter.add_operation(recipe.op, [_remade(rewriter, graph, recipes, x) for x in recipe.inputs])
    rewriter.operands[copy] = graph.operands[operand]
    return copy
