"""Finds the graph that suits the shapes of a call, and keeps what was made of the recent ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from threading import RLock
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar
from warnings import warn

from onert_train.compiler.passes.modes import training_mode_warning
from onert_train.compiler.passes.rebatch import is_rebatched
from onert_train.compiler.training.logits import output_activation
from onert_train.compiler.training.objective import Objective, bind_losses, target_type
from onert_train.data.batching import TensorSpec, one_array_each, tensor_spec
from onert_train.ir import Graph, Shape
from onert_train.ir.caching import cached_method
from onert_train.ir.errors import DataError
from onert_train.ir.types import MAX_ELEMENTS, UNKNOWN, fits, shown
from onert_train.losses import Loss
from onert_train.model.model import Model
from onert_train.ops.batching import model_batch_size
from onert_train.runtime.executor_factory import ExecutorFactory

Built = TypeVar("Built")
Shapes: TypeAlias = tuple[Shape, ...]

MAX_SPECIALIZATIONS = 16
_MAX_CHOICES = 1024  # Each is only a few numbers, and saves a trace.


class Specialization(NamedTuple):
    """A model's graph at some input shapes."""

    graph: Graph
    model_batch_size: int
    is_whole: bool = False  # It was traced for the size of a batch, and runs once for it.

    @staticmethod
    def of(graph: Graph, is_whole: bool = False) -> Specialization:
        return Specialization(
            graph.pruned(), (is_whole and _rows(graph)) or model_batch_size(graph), is_whole
        )

    def tensor_specs(self, role: str, operands: Sequence[int]) -> list[TensorSpec]:
        tensors = [self.graph.operands[each] for each in operands]
        return [tensor_spec(role, x.name, x.type, self.model_batch_size, x.quantization) for x in tensors]

    def objective(self, losses: Sequence[Loss], weights: Sequence[int]) -> Objective:
        """Binds the losses to the graph, and warns of what may make their scores misleading."""
        if message := training_mode_warning(self.graph):
            warn(message, stacklevel=1)
        ends = (*self.graph.inputs, *self.graph.outputs)
        shapes = {x: each.sample_shape for x, each in zip(ends, self.tensor_specs("", ends), strict=True)}
        return Objective(bind_losses(self.graph, losses, shapes), weights)

    def targets(self, objective: Objective) -> list[TensorSpec]:
        outputs, specs = self.tensor_specs("output", self.graph.outputs), []
        for bound in objective.bound:
            for target in bound.targets.values():
                dtype, shape = target_type(target, 1, outputs[0].dtype).dtype, tuple(target.shape)
                spec = TensorSpec(
                    "target", target.name, dtype, shape, bounds=target.bounds, ignored=target.ignored
                )
                if target.like_output is not None:
                    like = outputs[list(bound.outputs)[target.like_output]]
                    # Class numbers and one-hot rows mean the same whatever their type.
                    quantization = None if target.bounds else like.quantization
                    spec = replace(spec, has_rows=like.has_rows and bool(shape), quantization=quantization)
                specs.append(spec)
        return specs


def _rows(graph: Graph) -> int:
    """Returns the length of axis 0, if all inputs and outputs can be cut into that many samples. Otherwise 0."""
    leading = {type.shape[0] if type.shape else 0 for type in graph.types(graph.inputs)}
    rows = leading.pop()
    if leading or not rows:
        return 0
    for output, type in zip(graph.outputs, graph.types(graph.outputs), strict=True):
        if type.is_dynamic or not type.shape or type.shape[0] % rows:
            return 0
        if type.rank == 1 and (type.size != rows or output_activation(graph, output) == "softmax"):
            return 0
    return rows


class Specializations(Generic[Built]):
    """What `build` makes of each specialization of a model. The least recently used ones are dropped."""

    def __init__(
        self,
        model: Model,
        build: Callable[[Specialization], Built],
        factory: ExecutorFactory | None = None,
        lock: RLock | None = None,
    ) -> None:
        """The `factory` that compiles for `build` says how many may be kept, and makes room for tracing.

        Whoever runs its executors from another thread holds `lock`.
        """
        self._lock = turn = lock or RLock()

        def traced(shapes: Shapes) -> Graph:
            with turn:
                if factory:
                    factory.make_room()
                return model.graph_at(shapes)

        graph = model.graph
        self._patterns = model.dynamic_shapes
        self._names = [graph.operands[operand].name for operand in graph.inputs]
        self._own_shapes = tuple([type.shape for type in graph.types(graph.inputs)])
        self._graph_at = lru_cache(3)(traced)
        self._choice = cached_method(self._choose, _MAX_CHOICES)
        self._build, self._factory = build, factory
        self._kept: dict[tuple[Shapes, bool], Built] = {}  # The most recently used comes last.

    def _built(self, shapes: Shapes, is_whole: bool) -> Built:
        with self._lock:
            if (built := self._kept.pop((shapes, is_whole), None)) is None:
                graph = self._graph_at(shapes)
                most = self._factory.shapes_kept(graph) if self._factory else MAX_SPECIALIZATIONS
                while len(self._kept) >= min(most, MAX_SPECIALIZATIONS):
                    del self._kept[next(iter(self._kept))]
                built = self._build(Specialization.of(graph, is_whole))
            self._kept[shapes, is_whole] = built
            return built

    @cached_property
    def _fixed(self) -> Built:
        return self._built(self._own_shapes, False)

    def for_inputs(self, inputs: Any) -> Built:
        """Specializes for the user's arrays, taken as one batch."""
        return self.for_shapes(self.shapes_of(inputs)) if self._patterns else self._fixed

    def for_shapes(self, given: Shapes) -> Built:
        return self._built(*self._choice(given)) if self._patterns else self._fixed

    def like(self, other: Specialization) -> Built:
        """Returns what was built at the input shapes of another model's specialization."""
        shapes = tuple([type.shape for type in other.graph.types(other.graph.inputs)])
        return self._built(shapes, other.is_whole)

    def for_own_shapes(self, batch_size: int) -> Built:
        """Specializes, for want of data, at the shapes at which the model was loaded."""
        if self.has_dynamic_batch(self._own_shapes):
            with suppress(DataError):
                return self.for_shapes(with_batch(self._own_shapes, batch_size))
        return self.for_shapes(self._own_shapes)

    def shapes_of(self, inputs: Any) -> Shapes:
        return tuple([tuple(array.shape) for array in one_array_each(self._names, inputs)])

    def has_dynamic_batch(self, given: Shapes) -> bool:
        """Tells whether axis 0 is dynamic in every input, and has one length in all of them."""
        is_open = {pattern[:1] for pattern in self._patterns} == {(UNKNOWN,)}
        return is_open and all(given) and len({shape[0] for shape in given}) == 1

    def _choose(self, given: Shapes) -> tuple[Shapes, bool]:
        """Returns the shapes to trace at, and whether they hold the whole batch."""
        for name, shape, pattern in zip(self._names, given, self._patterns, strict=True):
            if UNKNOWN in pattern[1:] and not (shape and fits(shape[1:], pattern[1:])):
                expected = shown(pattern[1:]).replace("[", "[samples, ")
                raise DataError(
                    f"input {name!r} must have the shape {expected}, where ? is any size, but has {list(shape)}"
                )
        if not all(map(fits, given, self._patterns)) or any(shape[:1] == (0,) for shape in given):
            # Either the arrays hold several runs of the file's own batch, or the ports will say what is wrong.
            invocations = zip(self._own_shapes, given, self._patterns, strict=True)
            return tuple(_one_run(*each) for each in invocations), False
        if self.has_dynamic_batch(given) and self._stays_apart(given):
            return with_batch(given, 1), False
        return given, any(pattern[:1] == (UNKNOWN,) for pattern in self._patterns)

    def _stays_apart(self, given: Shapes) -> bool:
        if given[0][0] == 1:
            return True
        if (single := self._attempt(with_batch(given, 1))) is None:
            return False
        largest = max(abs(single.operands[x].type.size) for x in single.downstream(single.inputs))
        copies = min(given[0][0], MAX_ELEMENTS // max(largest, 1))
        if (batch := self._attempt(with_batch(given, copies))) is None:
            # Some files call their batch open and still fix it at 1 in their constants.
            return self._attempt(with_batch(given, 2)) is None
        return is_rebatched(batch, single, copies)

    def _attempt(self, shapes: Shapes) -> Graph | None:
        with suppress(DataError):
            return self._graph_at(shapes)
        return None


def with_batch(shapes: Shapes, size: int) -> Shapes:
    return tuple([(size, *shape[1:]) for shape in shapes])


def _one_run(own: Shape, given: Shape, pattern: Shape) -> Shape:
    rest = given[1:] if UNKNOWN in pattern[1:] else own[1:]
    return (max(own[0], 1), *rest) if own else ()
