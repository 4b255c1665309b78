"""Fuses a frozen output layer with its cross-entropy, so that the logits need never exist all at once."""

from __future__ import annotations

from collections.abc import Collection

from onert_train.ir import Graph, Operation
from onert_train.ops.composites.cross_entropy import CrossEntropy, LinearCrossEntropy
from onert_train.ops.labels import IsArgMax
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Reshape
from onert_train.ops.rewriting import Match, Rewriter, Rule, rewrite, walk_forward
from onert_train.ops.value import Value

# With fewer classes, the logits are no larger than a hidden layer.
MANY_CLASSES = 2048


def fuse_output_layer(graph: Graph, trained: Collection[int]) -> Graph:
    """Applies where only a sparse cross-entropy, and the count of right answers, read the logits."""
    if not any(_has_many_classes(graph, each) for each in graph.operations):
        return graph
    graph = graph.pruned()
    active, activations = graph.downstream(trained), graph.downstream(graph.inputs)
    right_answers: dict[int, Value] = {}  # By the position of the operation that they replace.

    def fuse(rewriter: Rewriter, match: Match) -> Value | None:
        logits, labels = match.operation.inputs
        layer = graph.definition(graph.viewed(logits))
        if not _has_many_classes(graph, match.operation) or not layer or layer.op != MatMul(transpose_b=True):
            return None
        x, weight = rewriter.values(layer.inputs)
        is_frozen = weight.index not in active and weight.index not in activations
        if not is_frozen or weight.shape != (rewriter.shape(logits)[-1], x.shape[-1]):
            return None
        readers = walk_forward(graph, layer.outputs[0], lambda each: isinstance(each.op, Reshape))
        others = {at: graph.operations[at] for at, _, _ in readers if at != match.at}
        if any(at < match.at or not _counts_answers(each, logits, labels) for at, each in others.items()):
            return None
        op, rows = LinearCrossEntropy(x.index in active), x.reshape((-1, x.shape[-1]))
        losses, right, *_ = rewriter.emit(op, rows, weight, rewriter.value(labels).reshape(-1))
        shape = rewriter.shape(match.operation.outputs[0])
        right_answers.update(dict.fromkeys(others, right.reshape(shape)))
        return losses.reshape(shape)

    rules = [Rule(CrossEntropy, fuse), Rule(IsArgMax, lambda _, match: right_answers.get(match.at))]
    return rewrite(graph, rules).pruned()


def _has_many_classes(graph: Graph, operation: Operation) -> bool:
    is_loss = isinstance(operation.op, CrossEntropy)
    return is_loss and graph.operands[operation.inputs[0]].type.shape[-1] >= MANY_CLASSES


def _counts_answers(operation: Operation, logits: int, labels: int) -> bool:
    return isinstance(operation.op, IsArgMax) and operation.inputs == (logits, labels)
