"""What a step computes: the losses, bound to a model's outputs and inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple
from warnings import warn

import numpy as np

from onert_train.compiler.passes.modes import Statistic
from onert_train.compiler.training.autodiff import without_gradient
from onert_train.compiler.training.logits import find_logits, output_info
from onert_train.compiler.training.updates import Update
from onert_train.ir import DType, Graph, Shape, Storage, TensorType
from onert_train.ir.errors import OptionError
from onert_train.losses import Loss, Output, OutputSpec, Target
from onert_train.ops.batching import model_batch_size
from onert_train.ops.movement import Reshape, Transpose
from onert_train.ops.outputs import OutputInfo, without_axis
from onert_train.ops.value import Tracer, Value

_TRIAL_SAMPLES = 7  # A prime, so that it is seldom the size of another axis.


class BoundLoss(NamedTuple):
    loss: Loss
    outputs: Mapping[int, OutputSpec]  # By position in the model.
    targets: Mapping[int, Target]  # By position among those of all losses.
    inputs: Sequence[tuple[int, Shape]]  # The position and one sample's shape, of each that it reads.


@dataclass(frozen=True)
class Objective:
    """With no weights a step only evaluates; with no update it returns the gradients."""

    bound: Sequence[BoundLoss]
    weights: Sequence[int] = ()
    update: Update | None = None
    statistics: Sequence[Statistic] = ()  # Moved towards those of the batch with each update.
    # The batch is one micro-batch, and the backward pass runs among the updates, so gradients are never summed.
    optimizer_in_backward: bool = False
    saved_activations: str = "float32"  # The format of those that wait for the backward pass.
    predicts: bool = False  # An evaluation also returns the losses' predictions, for metrics.

    @property
    def losses(self) -> list[Loss]:
        return [each.loss for each in self.bound]

    @cached_property
    def relates_samples(self) -> bool:
        return any(each.loss.relates_samples for each in self.bound)

    @property
    def inputs(self) -> list[int]:
        """The positions of the model's inputs that any loss reads."""
        return sorted({position for each in self.bound for position, _ in each.inputs})

    @property
    def kind(self) -> str:
        return "training" if self.update else "gradients" if self.weights else "evaluation"

    def with_inputs_first(self) -> Objective:
        """Returns the objective for a graph whose inputs start with those that the losses read."""
        moved = (
            each._replace(inputs=[(self.inputs.index(at), shape) for at, shape in each.inputs])
            for each in self.bound
        )
        return replace(self, bound=list(moved))


def bind_losses(graph: Graph, losses: Sequence[Loss], sample_shapes: Mapping[int, Shape]) -> list[BoundLoss]:
    """Gives all outputs to a single loss, or one to each, and checks the losses. `sample_shapes` is by operand."""
    bound: list[BoundLoss] = []
    for at, loss in enumerate(losses):
        outputs = {
            position: _output_spec(graph, x, sample_shapes[x], loss)
            for position, x in enumerate(graph.outputs)
            if len(losses) == 1 or position == at
        }
        if len({term.name for term in loss.terms}) < len(loss.terms) or not all(
            callable(term.per) or term.per in ("sample", "batch") for term in loss.terms
        ):
            raise OptionError(
                f"each term of {loss.name} needs its own name, and per='sample', 'batch' or a function"
            )
        first = sum(len(each.targets) for each in bound)
        targets = dict(enumerate(loss.targets(list(outputs.values())), first))
        read = [_input_position(graph, loss, key) for key in loss.inputs]
        bound.append(BoundLoss(loss, outputs, targets, [(x, sample_shapes[graph.inputs[x]]) for x in read]))
        if loss.relates_samples is not False:
            _check_on_trial(graph, bound[-1])
    return bound


def _output_spec(graph: Graph, output: int, shape: Shape, loss: Loss) -> OutputSpec:
    name = graph.operands[output].name
    info = output_info(graph, output) if loss.reads_logits else OutputInfo()
    if info.values == "unknown" and getattr(loss, "from_logits", False) is None:
        warn(
            f"the model does not show whether {f'output {name!r}' if name else 'the output'} holds logits or "
            "probabilities, so it is taken as logits. To say which, give `from_logits=True` or `from_logits=False`",
            stacklevel=1,
        )
    return OutputSpec(name, shape or (1,), info.values, info.activation, info.class_axis)


def _input_position(graph: Graph, loss: Loss, key: int | str) -> int:
    names = [graph.operands[x].name for x in graph.inputs]
    if key not in (*names, *range(len(names))):
        raise OptionError(f"the loss {loss.name} reads the input {key!r}, but the model's inputs are {names}")
    return names.index(key) if isinstance(key, str) else key


def target_type(target: Target, samples: int, floats: DType) -> TensorType:
    """Returns a micro-batch's type. Floating-point targets take the type that the step computes in."""
    dtype = np.dtype(target.dtype)
    return TensorType(floats if dtype.kind == "f" else dtype, (samples, *target.shape))


def emit_output(tracer: Tracer, graph: Graph, operand: int, spec: OutputSpec, samples: int) -> Output:
    """Emits an output of `graph` as a loss sees it, with the logits behind it."""
    shape, dtype = (samples, *spec.shape), graph.operands[graph.outputs[0]].type.dtype
    value = tracer.value(operand).reshape(shape).astype(dtype)
    if (logits := find_logits(graph, operand)) is None:
        return Output(spec, value, None if spec.holds == "probabilities" else value)
    axes = tuple(range(len(shape)))
    classes_last = Reshape(shape), Transpose((*without_axis(axes, spec.class_axis), axes[spec.class_axis]))
    behind = tracer.value(logits.operand)
    if not logits._replace(moves=(*logits.moves, *classes_last)).makes_rows(behind.shape, spec.classes):
        return Output(spec._replace(activation="softmax along another axis"), value)
    behind = reduce(Value.apply, logits.moves, behind).reshape(shape).astype(dtype)
    return Output(spec._replace(activation=logits.activation), value, behind)


def emit_terms(
    loss: Loss, outputs: Sequence[Output], targets: Sequence[Value], inputs: Sequence[Value]
) -> list[Value]:
    """Has a loss emit its terms, and checks what it returns."""
    try:
        terms = loss.emit(outputs, targets, inputs)
    except (TypeError, AttributeError) as error:
        raise OptionError(
            f"the loss {loss.name} failed on its values ({error}). Use their own methods, not NumPy's functions"
        ) from error
    if not isinstance(terms, Sequence) or len(terms) != len(loss.terms) or not terms:
        raise OptionError(
            f"the loss {loss.name} must return a list of {len(loss.terms)} value(s), one a term, not {terms!r}"
        )
    return [loss.checked(each, outputs[0].value.shape[0]).astype(outputs[0].value.dtype) for each in terms]


def _check_on_trial(graph: Graph, bound: BoundLoss) -> None:
    """Traces a loss alone. One that compares samples would silently see only those of a micro-batch."""
    tracer, loss, dtype = Tracer(), bound.loss, graph.operands[graph.outputs[0]].type.dtype

    def given(shape: Shape, dtype: DType = dtype) -> Value:
        return tracer.declare(Storage.INPUT, TensorType(dtype, (_TRIAL_SAMPLES, *shape)))

    outputs = [Output(spec, given(spec.shape), given(spec.shape)) for spec in bound.outputs.values()]
    sources = list(tracer.inputs)
    targets = [
        tracer.declare(Storage.INPUT, target_type(x, _TRIAL_SAMPLES, dtype)) for x in bound.targets.values()
    ]
    inputs = [given(shape, graph.operands[graph.inputs[at]].type.dtype) for at, shape in bound.inputs]
    trial = tracer.finish([each.index for each in emit_terms(loss, outputs, targets, inputs)])
    for operation in without_gradient(trial, sources):
        raise OptionError(
            f"the loss {loss.name} uses {operation.op.name}, which has no gradient. Use stop_gradient()"
        )
    if loss.relates_samples is None and model_batch_size(trial) != _TRIAL_SAMPLES:
        raise OptionError(
            f"the loss {loss.name} must give each sample's loss from that sample alone, and that could not be proved. "
            "Leave axis 0 as it is, or write an ot.losses.Loss that sets relates_samples: True if it compares "
            "samples, and False if you are sure that it does not"
        )
