"""Joins several models, the outputs of some feeding the inputs of others, into one graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from onert_train.formats.importing.dynamic_shapes import trace_at_any_size
from onert_train.ir import Array, Graph, GraphBuilder, Origin, Shape, Storage, TensorType
from onert_train.ir.errors import GraphError, ShapeError, UnsupportedError
from onert_train.ir.types import UNKNOWN, fits
from onert_train.model.model import FileInfo, Model
from onert_train.ops.subgraphs import relabelled


class End(NamedTuple):
    """An input or output of one of the models."""

    model: int
    position: int

    def __str__(self) -> str:
        return f"{self.model}:0:{self.position}"


class Pipeline:
    """The source of the joined model. Raises `GraphError` unless the models fit together."""

    def __init__(
        self,
        models: Sequence[Model],
        inputs: Sequence[End],
        outputs: Sequence[End],
        edges: Sequence[tuple[End, End]],
    ) -> None:
        self._models, self._inputs, self._outputs = models, inputs, outputs
        self._feeder = {target: source for source, target in edges}
        self._first_layer = [0, *accumulate(len(model.layers) for model in models)]
        self._check_ends([*inputs, *(target for _, target in edges)], [*outputs, *self._feeder.values()])
        feeders = {
            at: {source.model for source, target in edges if target.model == at} for at in range(len(models))
        }
        try:
            self._order = list(TopologicalSorter(feeders).static_order())
        except CycleError as error:
            raise GraphError(f"the models form a cycle: {' -> '.join(map(str, error.args[1]))}") from None

    def model(self, name: str) -> Model:
        ends = [(self._models[at], position) for at, position in self._inputs]
        signatures = tuple(model.input_types[position].shape for model, position in ends)
        own = [model.graph.types(model.graph.inputs)[position].shape for model, position in ends]
        graph = trace_at_any_size(self.trace, [tuple(map(abs, shape)) for shape in own], signatures)
        layers = tuple(
            self._layer(at, each) for at, model in enumerate(self._models) for each in model.layers
        )
        dynamic_shapes = signatures if any(UNKNOWN in shape for shape in signatures) else ()
        reason = "a package of several models only runs inference. Load and train each model's own file"
        return Model(name, graph, layers, self, dynamic_shapes, file=FileInfo(inference_only=reason))

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        builder, fed = GraphBuilder(), dict[End, int]()
        for end, shape in zip(self._inputs, shapes, strict=True):
            graph = self._models[end.model].graph
            operand = graph.operands[graph.inputs[end.position]]
            operand = operand._replace(
                type=operand.type.with_shape(shape), name=f"{end.model}/{operand.name}"
            )
            fed[end] = builder.add_operand(operand, allow_dynamic=True)
        results: dict[End, int] = {}
        state: list[tuple[int, int]] = []
        for at in self._order:
            ends = [End(at, position) for position in range(len(self._models[at].graph.inputs))]
            arguments = [fed[end] if end in fed else results[self._feeder[end]] for end in ends]
            types = [builder.operands[argument].type for argument in arguments]
            graph = self._traced(at, types)
            number = self._splice(builder, at, graph, arguments)
            outputs = [number[output] for output in graph.outputs]
            state += [(number[before], number[after]) for before, after in graph.state]
            results.update({End(at, position): output for position, output in enumerate(outputs)})
        return replace(builder.finish([results[end] for end in self._outputs]), state=tuple(state))

    def export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        raise UnsupportedError(
            "a package of several models cannot be written as one file. Export each model."
        )

    def metadata(self, name: str) -> bytes:
        return b""

    def _check_ends(self, inputs: Sequence[End], outputs: Sequence[End]) -> None:
        if not self._outputs:
            raise GraphError("it has no outputs")
        graphs = list(enumerate(model.graph for model in self._models))
        every_input = [End(at, x) for at, graph in graphs for x in range(len(graph.inputs))]
        every_output = [End(at, x) for at, graph in graphs for x in range(len(graph.outputs))]
        for role, named, existing in (("input", inputs, every_input), ("output", outputs, every_output)):
            for end in sorted(set(named).difference(existing)):
                raise GraphError(f"there is no {role} {end} among its {len(self._models)} models")
        for end in every_input:
            if (sources := inputs.count(end)) != 1:
                raise GraphError(f"input {end} must be fed once, but is fed {sources} times")

    def _traced(self, at: int, given: Sequence[TensorType]) -> Graph:
        model = self._models[at]
        for position, (type, wanted) in enumerate(zip(given, model.input_types, strict=True)):
            if type.dtype != wanted.dtype or not (type.is_dynamic or fits(type.shape, wanted.shape)):
                end = End(at, position)
                raise ShapeError(
                    f"input {end} takes {wanted}, but output {self._feeder.get(end)} gives {type}"
                )
        if tuple(given) == model.graph.types(model.graph.inputs):
            return model.graph
        return model.source.trace([type.shape for type in given])

    def _splice(
        self, builder: GraphBuilder, at: int, graph: Graph, arguments: Sequence[int]
    ) -> dict[int, int]:
        """Appends one model's graph, with its number in front of its names, and returns its new indices."""
        number = dict(zip(graph.inputs, arguments, strict=True))
        for index, operand in enumerate(graph.operands):
            if operand.storage is not Storage.INPUT:
                named = operand._replace(name=operand.name and f"{at}/{operand.name}")
                number[index] = builder.add_operand(named, allow_dynamic=True)
        for operation in relabelled(graph, lambda origin: self._layer(at, origin)).operations:
            inputs, outputs = (
                tuple([number[x] for x in side]) for side in (operation.inputs, operation.outputs)
            )
            builder.operations.append(operation._replace(inputs=inputs, outputs=outputs))
        return number

    def _layer(self, at: int, origin: Origin) -> Origin:
        if origin.position < 0:
            return origin
        return Origin(self._first_layer[at] + origin.position, origin.kind, f"{at}/{origin.name}")
