"""Adds the loss, the backward pass and the update to an inference graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from onert_train.compiler.passes.constants import fold_constants
from onert_train.compiler.passes.modes import DROPOUT_KEYS, Statistic
from onert_train.compiler.training.autodiff import Backward, active_operands
from onert_train.compiler.training.interface import Role, Slot, StepInterface
from onert_train.compiler.training.logits import find_logits
from onert_train.compiler.training.updates import Update
from onert_train.ir import Graph, Origin, Phase, Shape, Storage, TensorType
from onert_train.losses import Loss, Prediction
from onert_train.ops.elementwise import ClipGradient
from onert_train.ops.movement import Copy, Reshape, Transpose
from onert_train.ops.outputs import OutputInfo, without_axis
from onert_train.ops.step import Accumulate, Assign, CheckFinite, SumReplicas
from onert_train.ops.value import Tracer, Value

_LARGEST_GRADIENT = 2.0**64  # The square of anything less is finite.


@dataclass(frozen=True)
class Objective:
    """What a step computes. With no weights it only evaluates; with no update it returns the gradients."""

    losses: Sequence[Loss]  # One for each output.
    sample_shapes: Sequence[Shape]  # Of each output.
    outputs: Sequence[OutputInfo]  # From the whole model, as its trainable tail may not show what they hold.
    weights: Sequence[int] = ()
    update: Update | None = None
    statistics: Sequence[Statistic] = ()  # Moved towards those of the batch with each update.
    # The batch is one slice, and the backward pass runs among the updates, so gradients are never summed.
    optimizer_in_backward: bool = False
    saved_activations: str = "float32"  # The format of those that wait for the backward pass.
    reads_out: bool = False  # An evaluation also returns each output, for metrics.

    def class_axis(self, output: int) -> int:
        """Gives the axis of an output that its loss takes as the last."""
        return self.outputs[output].class_axis if self.losses[output].kind == "categorical" else -1

    @property
    def kind(self) -> str:
        return "training" if self.update else "gradients" if self.weights else "evaluation"


@dataclass(frozen=True)
class TrainableGraph:
    """The inference graph, with its indices kept, and all that a training step adds to it."""

    graph: Graph
    # For each operand between a trainable weight and the loss, and for no other, the loss's derivative.
    derivatives: Mapping[int, int]
    interface: StepInterface


def build_trainable_graph(inference: Graph, objective: Objective, samples: int) -> TrainableGraph:
    """`inference` takes `samples` samples at once, and its trainable weights are variables already."""
    step = _StepBuilder(inference, objective, samples)
    losses, hits = step.insert_losses()
    forward_end = len(step.tracer.operations)
    loss_totals = [step.total(loss, checked=objective.update is not None) for loss in losses]
    hit_totals = {output: step.total(count) for output, count in hits.items()}
    measured = [step.total(step.tracer.value(each.measured), checked=True) for each in objective.statistics]
    derivatives = step.differentiate(losses, loss_totals, forward_end) if objective.weights else {}
    gradients = {weight: derivatives[weight] for weight in objective.weights if weight in derivatives}
    if objective.optimizer_in_backward:
        gradients = {weight: step.guarded(gradient) for weight, gradient in gradients.items()}
    if objective.update is not None:
        objective.update.emit(step.tracer, inference, gradients, loss_totals)
        for statistic, of_batch in zip(objective.statistics, measured, strict=True):
            stored = step.tracer.value(statistic.variable)
            stored.apply(Assign(), stored + (of_batch - stored) * (1 - statistic.momentum))
    returned = gradients if objective.update is None else {}

    def named(role: Role, values: Iterable[tuple[object, Value]]) -> dict[Slot, int]:
        return {Slot(role, str(name)): value.index for name, value in values}

    inputs = {
        **{
            Slot(Role.DROPOUT_KEYS if inference.operands[x].name == DROPOUT_KEYS else Role.INPUT, str(at)): x
            for at, x in enumerate(inference.inputs)
        },
        **named(Role.TARGET, enumerate(step.targets)),
        **named(Role.SHARE, step.sample_weights.items()),
        Slot(Role.KEEP, "keep"): step.keep.index,
    }
    outputs = {
        **named(Role.LOSS, enumerate(loss_totals)),
        **named(Role.CORRECT, hit_totals.items()),
        **named(Role.GRADIENT, ((inference.operands[x].name, each) for x, each in returned.items())),
        **named(Role.PREDICTION, enumerate(step.readouts)),
    }
    interface = StepInterface(samples, tuple(inputs), tuple(outputs), objective.optimizer_in_backward)
    graph = Graph(
        tuple(step.tracer.operands),
        tuple(step.tracer.operations),
        tuple(inputs.values()),
        tuple(outputs.values()),
    )
    indices = {operand: derivative.index for operand, derivative in derivatives.items()}
    return TrainableGraph(fold_constants(graph), indices, interface)


def _moved(x: Value, moves: Sequence[Reshape | Transpose]) -> Value:
    return reduce(Value.apply, moves, x)


class _StepBuilder:
    def __init__(self, inference: Graph, objective: Objective, samples: int) -> None:
        self.inference, self.objective, self.samples = inference, objective, samples
        self.tracer = Tracer(inference)
        self.dtype = inference.operands[inference.outputs[0]].type.dtype
        self.keep = self.tracer.declare(Storage.INPUT, TensorType(self.dtype, (1,)), "keep")
        self.targets: list[Value] = []
        self.readouts: list[Value] = []
        self.sample_weights: dict[str, Value] = {}

    def insert_losses(self) -> tuple[list[Value], dict[int, Value]]:
        """This slice's share of each output's loss, and its count of right answers where that has a meaning."""
        losses, hits = [], {}
        for position, loss in enumerate(self.objective.losses):
            self.tracer.origin = Origin(-1, "loss", loss.name)
            prediction = self._prediction(position)
            target = self.tracer.declare(Storage.INPUT, loss.target_type(prediction.value.type), "target")
            self.targets.append(target)
            if target.type.is_float and target.shape == prediction.value.shape:
                # Class numbers have no axis to move.
                target = _moved(target, self._classes_last(position)).reshape(target.shape)
            rows, right = loss.emit(prediction, target)
            losses.append(self._over_samples(rows, loss.reduction, mean_of_rows=loss.reduction == "mean"))
            if right is not None:
                hits[position] = self._over_samples(right, "count", mean_of_rows=True)
            if self.objective.reads_out:
                self.readouts.append(loss.readout(prediction).apply(Copy()))
        return losses, hits

    def _classes_last(self, position: int) -> tuple[Reshape | Transpose, ...]:
        """Lists the operations that move an output's classes to its last axis."""
        shape = (self.samples, *self.objective.sample_shapes[position])
        if (axis := self.objective.class_axis(position)) == -1:
            return ()
        axes = tuple(range(len(shape)))
        return Reshape(shape), Transpose((*without_axis(axes, axis), axes[axis]))

    def _prediction(self, position: int) -> Prediction:
        output, moves = self.inference.outputs[position], self._classes_last(position)
        value = _moved(self.tracer.value(output), moves)
        sample_shape = value.shape[1:] if moves else self.objective.sample_shapes[position]
        shape = (self.samples, prod(sample_shape[:-1]), sample_shape[-1] if sample_shape else 1)
        value = value.reshape(shape).astype(self.dtype)
        info, logits = self.objective.outputs[position], find_logits(self.inference, output)
        if logits is None:
            return Prediction(value, sample_shape, info.values, info.activation)
        logits = logits._replace(moves=(*logits.moves, *moves))
        behind = logits.arranged(self.tracer.value(logits.operand), shape[-1])
        if behind is None:
            return Prediction(value, sample_shape, info.values, "softmax along another axis")
        behind = behind.reshape(shape).astype(self.dtype)
        return Prediction(value, sample_shape, info.values, logits.activation, behind)

    def _over_samples(self, rows: Value, reduction: str, mean_of_rows: bool) -> Value:
        if reduction not in self.sample_weights:
            type = TensorType(self.dtype, (self.samples, 1, 1))
            self.sample_weights[reduction] = self.tracer.declare(Storage.INPUT, type, f"{reduction} weights")
        total = (rows * self.sample_weights[reduction]).sum(keepdims=True)
        return total / rows.shape[1] if mean_of_rows and rows.shape[1] > 1 else total

    def total(self, value: Value, checked: bool = False) -> Value:
        """The sum of `value` over all slices."""
        accumulator = self.tracer.declare(Storage.ACCUMULATOR, value.type)
        total = accumulator.apply(Accumulate(), value, self.keep).apply(SumReplicas())
        if checked:
            self.tracer.emit(CheckFinite(), total)
        return total

    def guarded(self, gradient: Value) -> Value:
        """Among early updates it is too late to stop, so a fault is reported and its elements count as zero."""
        self.tracer.phase = Phase.UPDATE
        self.tracer.emit(CheckFinite(), gradient)
        return gradient.apply(ClipGradient(-_LARGEST_GRADIENT, _LARGEST_GRADIENT), gradient)

    def _seed(self, loss: Value) -> Value:
        """The loss's own derivative. Made in the update stage, it takes the whole backward pass there."""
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

        per_slice = forward.downstream(tracer.inputs)
        body = [operation for operation in forward.operations if operation.outputs[0] in per_slice]
        first_user = {operand: operation for operation in reversed(body) for operand in operation.inputs}
        for operation in reversed(body):
            backward.through(operation)
            # What all slices share is summed the moment that its derivative is complete, so it never piles up.
            for operand in dict.fromkeys(operation.inputs):
                is_last = operand not in per_slice and first_user[operand] is operation
                if (
                    is_last
                    and not self.objective.optimizer_in_backward
                    and (derivative := backward.complete(operand)) is not None
                ):
                    backward.derivatives[operand] = self.total(derivative, self.objective.update is not None)
        # Chains from a weight to a layer are differentiated once, on those sums.
        for operation in reversed(forward.operations):
            if operation.outputs[0] not in per_slice:
                backward.through(operation)
        for weight in self.objective.weights:
            backward.complete(weight)
        return backward.derivatives
