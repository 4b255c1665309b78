"""The plans that a trainer compiles for one variant of its model, each when it is first needed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from onert_train.compiler.executor_factory import ExecutorFactory
from onert_train.compiler.summary import Plan
from onert_train.compiler.trainable_graph import Objective
from onert_train.executors.trainable import TrainableExecutor
from onert_train.ir import Array
from onert_train.ir.errors import DataError
from onert_train.training.problem import Problem
from onert_train.training.session import Predictor
from onert_train.training.variants import Variants, with_batch


class Steps:
    def __init__(self, problem: Problem, factory: ExecutorFactory, batch_size: int) -> None:
        self.problem, self._factory = problem, factory
        self._batch_size = problem.samples_per_run if problem.variant.is_whole else batch_size
        self.stepper = cache(lambda update: self._compile(replace(problem.objective, update=update)))

    @cached_property
    def evaluator(self) -> TrainableExecutor:
        return self._compile(replace(self.problem.objective, weights=()))[0]

    @cached_property
    def differentiator(self) -> TrainableExecutor:
        return self._compile(self.problem.objective)[0]

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.problem.variant._replace(graph=self.problem.graph), self._factory)

    def _compile(self, objective: Objective) -> tuple[TrainableExecutor, Plan]:
        problem = self.problem
        return self._factory.trainable(problem.graph, objective, problem.samples_per_run, self._batch_size)


class Batches:
    """A data set, checked, that gives each batch with the steps that suit its size."""

    def __init__(self, variants: Variants[Steps], x: Any, y: Any, size: int) -> None:
        self._variants, self._size = variants, size
        self._shapes = shapes = variants.shapes_of(x)
        self._is_open = variants.has_open_batch(shapes)
        self._steps = variants.for_shapes(
            with_batch(shapes, min(size, shapes[0][0])) if self._is_open else shapes
        )
        if self._is_open and any(port.has_rows for port in self._steps.problem.inputs):
            # The outputs do not follow the samples, so the labels cannot be cut along with them.
            self._is_open, self._steps = False, variants.for_shapes(shapes)
        self.samples = self._steps.problem.samples(x, y)

    def read(self, order: Array | None = None) -> Iterator[tuple[Steps, list[Array], int]]:
        for arrays, count in self.samples.batches(self._size, order):
            yield (self._steps_for(count) if self._is_open else self._steps), arrays, count

    def _steps_for(self, count: int) -> Steps:
        steps = self._variants.for_shapes(with_batch(self._shapes, count))
        ours, usual = steps.problem, self._steps.problem
        if steps is not self._steps and (ours.inputs, ours.targets) != (usual.inputs, usual.targets):
            raise DataError(
                f"the model's outputs for a batch of {count} do not have the shape of the labels. "
                "Choose a batch size that divides the number of samples"
            )
        return steps
