"""Adds the loss, the backward pass and the update to an inference graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onert_train.compiler.passes.constants import fold_constants
from onert_train.compiler.passes.modes import DROPOUT_KEYS
from onert_train.compiler.training.autodiff import Backward, active_operands, with_saved_values
from onert_train.compiler.training.interface import Denominator, Role, Slot, StepInterface
from onert_train.compiler.training.objective import BoundLoss, Objective, emit_output, emit_terms, target_type
from onert_train.ir import DType, Graph, Origin, Phase, Storage, TensorType
from onert_train.losses import BinaryCrossentropy, Loss, Output, SparseCategoricalCrossentropy
from onert_train.losses.base import Per, row_mean
from onert_train.metrics.accuracy import binary_accuracy, categorical_accuracy
from onert_train.ops.elementwise import ClipGradient
from onert_train.ops.movement import Copy
from onert_train.ops.step import Accumulate, Assign, CheckFinite, SumReplicas
from onert_train.ops.value import Tracer, Value

_LARGEST_GRADIENT = 2.0**64  # The square of anything less is finite.


@dataclass(frozen=True)
class TrainableGraph:
    """The inference graph, with its indices kept, and all that a training step adds to it."""

    graph: Graph
    # For each operand between a trainable weight and the loss, and for no other, the loss's derivative.
    derivatives: Mapping[int, int]
    interface: StepInterface


def build_trainable_graph(
    inference: Graph,
    objective: Objective,
    samples: int,
    decompose: Callable[[Graph], Graph] = lambda graph: graph,
) -> TrainableGraph:
    """Extends a graph that takes `samples` samples at once, and whose trainable weights are variables already.

    `decompose` replaces the losses' composite operations that no backend takes whole.
    """
    forward = _LossBuilder(inference, samples)
    for position, bound in enumerate(objective.bound):
        forward.add(position, bound, objective.predicts)
    needed = [*forward.outputs.values(), *(each.measured for each in objective.statistics)]
    whole = with_saved_values(decompose(forward.tracer.finish(needed)), objective.weights)
    step = _StepBuilder(whole, objective, forward.dtype)
    tracer, forward_end, is_updated = step.tracer, len(step.tracer.operations), objective.update is not None
    tracer.origin = forward.tracer.origin

    results = {slot: tracer.value(x) for slot, x in forward.outputs.items()}
    losses = {slot: value for slot, value in results.items() if slot.role is Role.LOSS}
    for slot, value in results.items():
        if slot.role is not Role.PREDICTION:
            results[slot] = step.total(value, checked=is_updated and slot.role is Role.LOSS)
    loss_totals = [results[slot] for slot in losses]
    measured = [step.total(tracer.value(each.measured), checked=True) for each in objective.statistics]
    derivatives = (
        step.differentiate([*losses.values()], loss_totals, forward_end) if objective.weights else {}
    )
    gradients = {weight: derivatives[weight] for weight in objective.weights if weight in derivatives}
    if objective.optimizer_in_backward:
        gradients = {weight: step.guarded(gradient) for weight, gradient in gradients.items()}
    if objective.update is None:
        results |= {Slot(Role.GRADIENT, inference.operands[x].name): each for x, each in gradients.items()}
    else:
        objective.update.emit(tracer, inference, gradients, loss_totals)
        for statistic, of_batch in zip(objective.statistics, measured, strict=True):
            stored = tracer.value(statistic.variable)
            stored.apply(Assign(), stored + (of_batch - stored) * (1 - statistic.momentum))

    # In the order in which the executor supplies them.
    inputs = {**forward.inputs, **forward.shares, Slot(Role.KEEP, "keep"): step.keep.index}
    outputs = tuple(value.index for value in results.values())
    graph = Graph(tuple(tracer.operands), tuple(tracer.operations), tuple(inputs.values()), outputs)
    interface = StepInterface(samples, tuple(inputs), tuple(results), objective.optimizer_in_backward)
    indices = {operand: derivative.index for operand, derivative in derivatives.items()}
    return TrainableGraph(fold_constants(graph), indices, interface)


class _LossBuilder:
    """Adds a micro-batch's part of each term and of each count of right answers, and the predictions."""

    def __init__(self, inference: Graph, samples: int) -> None:
        self.inference, self.samples, self.tracer = inference, samples, Tracer(inference)
        self.dtype = inference.operands[inference.outputs[0]].type.dtype
        self.inputs = {
            Slot(Role.DROPOUT_KEYS if inference.operands[x].name == DROPOUT_KEYS else Role.INPUT, str(at)): x
            for at, x in enumerate(inference.inputs)
        }
        self.shares: dict[Slot, int] = {}
        self.outputs: dict[Slot, int] = {}

    def add(self, position: int, bound: BoundLoss, predicts: bool) -> None:
        tracer, graph, samples, loss = self.tracer, self.inference, self.samples, bound.loss
        tracer.origin = Origin(-1, "loss", loss.name)
        outputs = [
            emit_output(tracer, graph, graph.outputs[at], x, samples) for at, x in bound.outputs.items()
        ]
        inputs = [tracer.value(graph.inputs[at]).reshape((samples, *shape)) for at, shape in bound.inputs]
        targets = []
        for at, target in bound.targets.items():
            targets.append(tracer.declare(Storage.INPUT, target_type(target, samples, self.dtype), "target"))
            self.inputs[Slot(Role.TARGET, str(at))] = targets[-1].index

        def denominator(per: Per) -> Denominator:
            return Denominator(per, tuple(bound.targets) if callable(per) else ())

        for term, values in zip(loss.terms, emit_terms(loss, outputs, targets, inputs), strict=True):
            slot = Slot(Role.LOSS, f"{position}/{term.name}", denominator(term.per))
            self.outputs[slot] = self._sum(values, slot.denominator)
        if loss.kind in ("categorical", "binary"):
            right, per = _right_answers(loss, outputs[0], targets[0])
            self.outputs[Slot(Role.CORRECT, str(position), denominator(per), position)] = self._sum(
                right, None
            )
        for at, value in enumerate(loss.predictions(outputs, inputs) if predicts else ()):
            slot = Slot(Role.PREDICTION, f"{position}/{at}", loss=position)
            self.outputs[slot] = loss.checked(value, samples).apply(Copy()).index

    def _sum(self, values: Value, denominator: Denominator | None) -> int:
        """Adds up the values, each times its sample's share. Terms with one denominator have one input for those."""
        slot = Slot(Role.SHARE, str(len(self.shares)), denominator)
        slot = next((each for each in self.shares if each.denominator == denominator), slot)
        if slot not in self.shares:
            type = TensorType(self.dtype, (self.samples, 1))
            self.shares[slot] = self.tracer.declare(Storage.INPUT, type, "shares").index
        return (
            (values.reshape((self.samples, -1)) * self.tracer.value(self.shares[slot]))
            .sum(keepdims=True)
            .index
        )


def _right_answers(loss: Loss, output: Output, target: Value) -> tuple[Value, Per]:
    """Emits a classifier's right answers, and says what they are out of."""
    if isinstance(loss, BinaryCrossentropy):
        logits = loss.logits(output)
        scores, threshold = (output.value, 0.5) if logits is None else (logits, 0)
        return row_mean(binary_accuracy(scores, threshold, target)), "sample"
    if isinstance(loss, SparseCategoricalCrossentropy) and loss.ignore_label is not None:
        scores = loss.ranked(output)
        return categorical_accuracy(scores, loss.labels(target, scores.shape[-1])), loss.count_labels
    scores = output.classes_last(output.value if output.logits is None else output.logits)
    target = output.classes_last(target) if target.type.is_float else target
    return row_mean(categorical_accuracy(scores, target)), "sample"


class _StepBuilder:
    """Adds the sums over the micro-batches, and the backward pass."""

    def __init__(self, forward: Graph, objective: Objective, dtype: DType) -> None:
        self.objective, self.tracer = objective, Tracer(forward)
        self.keep = self.tracer.declare(Storage.INPUT, TensorType(dtype, (1,)), "keep")

    def total(self, value: Value, checked: bool = False) -> Value:
        """Sums `value` over all micro-batches."""
        accumulator = self.tracer.declare(Storage.ACCUMULATOR, value.type)
        total = accumulator.apply(Accumulate(), value, self.keep).apply(SumReplicas())
        if checked:
            self.tracer.emit(CheckFinite(), total)
        return total

    def guarded(self, gradient: Value) -> Value:
        """Reports a fault and zeroes its elements: with the optimizer in backward, it is too late to stop."""
        self.tracer.phase = Phase.UPDATE
        self.tracer.emit(CheckFinite(), gradient)
        return gradient.apply(ClipGradient(-_LARGEST_GRADIENT, _LARGEST_GRADIENT), gradient)

    def _seed(self, loss: Value) -> Value:
        """Makes the loss's own derivative. In the update stage, it takes the whole backward pass there."""
        if not self.objective.optimizer_in_backward:
            return loss.lift(np.ones(loss.shape))
        self.tracer.phase = Phase.UPDATE
        one = loss * 0 + 1
        self.tracer.phase = Phase.BACKWARD
        return one

    def differentiate(
        self, losses: Sequence[Value], totals: Sequence[Value], forward_end: int
    ) -> dict[int, Value]:
        tracer = self.tracer
        tracer.phase = Phase.BACKWARD
        forward = Graph(tuple(tracer.operands), tuple(tracer.operations[:forward_end]), (), ())
        backward = Backward(tracer, active_operands(forward, self.objective.weights))
        for loss, total in zip(losses, totals, strict=True):
            backward.contribute(loss.index, self._seed(total))

        per_micro_batch = forward.downstream(tracer.inputs)
        body = [operation for operation in forward.operations if operation.outputs[0] in per_micro_batch]
        first_user = {operand: operation for operation in reversed(body) for operand in operation.inputs}
        for operation in reversed(body):
            backward.through(operation)
            # What all micro-batches share is summed once its derivative is complete, so it never piles up.
            for operand in dict.fromkeys(operation.inputs):
                is_last = operand not in per_micro_batch and first_user[operand] is operation
                if (
                    is_last
                    and not self.objective.optimizer_in_backward
                    and (derivative := backward.complete(operand)) is not None
                ):
                    backward.derivatives[operand] = self.total(derivative, self.objective.update is not None)
        # Chains from a weight to a layer are differentiated once, on those sums.
        for operation in reversed(forward.operations):
            if operation.outputs[0] not in per_micro_batch:
                backward.through(operation)
        for weight in self.objective.weights:
            backward.complete(weight)
        return backward.derivatives
