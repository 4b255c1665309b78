"""A model with its losses and trainable weights, checked: what trainers and gradient checks start from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

from onert_train.adapt.selectors import Trainable, refuse_empty, select_weights, selects_all
from onert_train.compiler.lowering.placement import check_placement, refuse, unrunnable
from onert_train.compiler.memory.allowance import Allowance
from onert_train.compiler.passes.modes import stored_statistics
from onert_train.compiler.passes.quantization import (
    integer_stretches,
    is_rounded,
    movable_ranges,
    weight_parameters,
    with_float32_outputs,
)
from onert_train.compiler.pipeline import make_trainable
from onert_train.compiler.target import Target
from onert_train.compiler.training.autodiff import without_gradient
from onert_train.compiler.training.ties import with_ties
from onert_train.compiler.training.weights import find_weights, ties_of
from onert_train.data.batching import Samples, TensorSpec, with_names
from onert_train.files.pages import evict_pages
from onert_train.ir import FLOAT32, Array, Graph, Op, Origin
from onert_train.ir.errors import OptionError, UnsupportedError
from onert_train.losses import Losses, resolve_losses
from onert_train.model.model import Model, require_model
from onert_train.ops.base import Unsupported
from onert_train.ops.control import Deferred
from onert_train.ops.subgraphs import flattened
from onert_train.runtime.executor_factory import with_builtin
from onert_train.runtime.specializations import Specialization

_NAME_SHAPES = "Load it with ot.load(path, shapes=[...]), giving the shapes of a batch"
_SAMPLE_WEIGHTS = TensorSpec("sample weight", "", FLOAT32, (), bounds=(0, 10**12))


class TrainingSpec:
    def __init__(
        self,
        model: Model,
        loss: Losses,
        trainable: Trainable,
        target: Target,
        updates_statistics: bool = False,
        rounds: bool = True,
        trains: bool = True,
    ) -> None:
        """Checks that the model can be trained or, without `trains`, evaluated.

        Without `rounds`, a quantized model's activations are only clamped, and its weights are exact.
        """
        if require_model(model).file.inference_only:
            raise UnsupportedError(f"{model.name} cannot be trained: {model.file.inference_only}")
        graph = model.graph.pruned()
        if any(type.is_dynamic for type in graph.types(graph.inputs)):
            raise OptionError(f"no input size that was tried fits {model.name}. {_NAME_SHAPES}")
        self._model = model
        self._losses = resolve_losses(loss, len(graph.outputs))
        chosen = select_weights(model, trainable) if trains else []
        weights = [weight.operand for weight in chosen]
        self._ties = ties_of(model.graph, {weight.name for weight in chosen}) if trains else {}
        tied = with_ties(graph, self._ties)
        for backend in target.backends.values():
            if trains and not backend.trains:
                raise OptionError(
                    f"the backend {backend.name!r} only runs inference; leave it out of `backends`"
                )
        self._target = with_builtin(target)
        # If all weights train: the constants that were judged, at the shapes that the model was loaded with.
        self._judged = set(_named(graph)) if trains and selects_all(model, trainable) else set()
        refuse(_unsupported_reasons(tied, weights, self._target), "trained" if trains else "evaluated")
        check_placement(flattened(graph), model.layers, target)
        if trains and all(weight.role == "unreached" for weight in chosen):
            raise refuse_empty(model, trainable)
        self.initial_statistics = _contents(
            graph, stored_statistics(graph, weights) if updates_statistics else ()
        )
        if updates_statistics and not self.initial_statistics:
            raise OptionError(
                "batch_norm='update' finds no batch normalisation among the trainable layers. Converters fold them "
                "into convolutions; export to ONNX without constant folding to keep them"
            )
        self._rounds = rounds
        rounded = (x for x in map(graph.operands.__getitem__, weights) if rounds and is_rounded(x))
        self.rounded_weights = {x.name: x.quantization for x in rounded if x.quantization}
        self.ranges = movable_ranges(tied, weights, model.added) if rounds else {}
        self.initial_scales: dict[str, Array] = {}
        self.initial_weights = Allowance(target.memory_budget).set_aside(self._starting(graph, weights))
        for key, quantization in self.ranges.items():
            self.initial_scales |= quantization.named(key)
        self.specialize(Specialization.of(graph), weights)

    def _starting(self, graph: Graph, weights: Sequence[int]) -> Iterator[tuple[str, Array]]:
        """Yields the real values of one weight at a time, and notes the scales of those that are rounded."""
        for weight in weights:
            for name, real in _contents(graph, [weight]).items():
                if (quantization := self.rounded_weights.get(name)) is not None:
                    self.initial_scales |= weight_parameters({name: quantization}, {name: real})
                yield name, real if quantization is None else quantization.dithered(real)
            evict_pages(x for x in [graph.operands[weight].data] if x is not None)

    def at(self, specialization: Specialization) -> TrainingSpec:
        """Returns the same losses and weights, by name, on the model's graph for other input shapes."""
        graph = specialization.graph
        if (
            graph.operands is self.specialization.graph.operands
            and specialization.is_whole == self.specialization.is_whole
        ):
            return self
        constants = _named(graph)
        weights = [constants[name] for name in self.initial_weights if name in constants]
        refuse(_unsupported_reasons(with_ties(graph, self._ties), weights, self._target), "trained")
        # A branch that only these shapes take must not stay frozen unnoticed.
        for weight in find_weights(graph) if self._judged and constants.keys() - self._judged else ():
            if not weight.frozen_because and weight.name not in self._judged:
                raise UnsupportedError(
                    f"at these input shapes the model uses the weight {weight.name!r}, which it did not when it "
                    f"was loaded. {_NAME_SHAPES}, or list the weights to train in `trainable`"
                )
        spec = copy(self)
        spec.specialize(specialization, weights)
        return spec

    def samples(self, x: Any, y: Any, sample_weights: Any = None) -> Samples:
        """Gathers the inputs, the targets and, if they are given, the samples' weights."""
        weighted = () if sample_weights is None else (([_SAMPLE_WEIGHTS], sample_weights),)
        return Samples((self.inputs, x), (self.targets, y), *weighted)

    def from_within(self, graph: Graph) -> TrainingSpec:
        """Returns the same losses and weights on a later part of `self.graph`, with inputs of its own."""
        spec = copy(self)
        spec.graph, spec.specialization = graph, self.specialization._replace(graph=graph)
        spec.inputs = spec.specialization.tensor_specs("input", graph.inputs)
        spec.objective = self.objective.with_inputs_first()
        return spec

    def specialize(self, specialization: Specialization, weights: Sequence[int]) -> None:
        """Sets all that depends on the input shapes, on a spec that nothing uses yet."""
        graph, losses = with_float32_outputs(specialization.graph), self._losses
        specialization = specialization._replace(graph=graph)
        self.specialization, self.model_batch_size = specialization, specialization.model_batch_size
        self.statistics = [
            at
            for at, x in enumerate(graph.operands)
            if x.data is not None and x.name in self.initial_statistics
        ]
        ranges = self.ranges if self._rounds else None
        self.graph = make_trainable(with_ties(graph, self._ties), weights, self.statistics, ranges)
        self.objective = specialization.objective(losses, weights)
        self.inputs = with_names(specialization.tensor_specs("input", graph.inputs), self._model)
        self.targets = with_names(specialization.targets(self.objective), self._model)


def _named(graph: Graph) -> dict[str, int]:
    return {x.name: at for at, x in enumerate(graph.operands) if x.data is not None and graph.users[at]}


def _contents(graph: Graph, constants: Sequence[int]) -> dict[str, Array]:
    return {x.name: real for each in constants if (real := (x := graph.operands[each]).real) is not None}


def _unsupported_reasons(graph: Graph, weights: Sequence[int], target: Target) -> list[tuple[Origin, str]]:
    unsupported_reasons = unrunnable(flattened(graph), target)
    unsupported_reasons += [
        (operation.origin, f"{_without_gradient(operation.op)}; train only the layers after it")
        for operation in without_gradient(graph, weights)
        if not isinstance(operation.op, Unsupported)
    ]
    unsupported_reasons += [
        (
            operation.origin,
            "its result is used as integers, which have no gradient; train only the layers after it",
        )
        for operation in integer_stretches(graph, weights)
    ]
    for output in graph.outputs:
        type, name = graph.operands[output].type, graph.operands[output].name
        if type.is_dynamic:
            unsupported_reasons.append(
                (Origin(-1, "output", name), "a loss needs a shape that is known before the run")
            )
        elif not type.is_float or not type.size:
            reason = f"a loss needs floating-point numbers, not {type}; {_attach_hint(graph, output)}"
            unsupported_reasons.append((Origin(-1, "output", name), reason))
    return unsupported_reasons


def _attach_hint(graph: Graph, output: int) -> str:
    while (
        (operation := graph.definition(output))
        and operation.inputs
        and not graph.operands[output].type.is_float
    ):
        output = operation.inputs[0]
    producer = graph.definition(output)
    example = f"op:{producer.origin.position}" if producer else "NAME"
    return f"attach the loss to another tensor with `outputs={example}`, or model.with_outputs([{example!r}])"


def _without_gradient(op: Op) -> str:
    if isinstance(op, Deferred):
        return "its shapes are known only at run time, so it has no gradient"
    return f"{op.name} has no gradient"
