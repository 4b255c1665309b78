"""The plans that a trainer compiles for one variant of its model, each when it is first needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from onert_train.compiler.executor_factory import ExecutorFactory
from onert_train.compiler.passes.modes import with_batch_statistics, with_dropout
from onert_train.compiler.passes.rebatch import rebatch
from onert_train.compiler.summary import Plan
from onert_train.compiler.updates import Update
from onert_train.data.prefetch import prefetched
from onert_train.executors.trainable import StepResult, TrainableExecutor
from onert_train.ir import INT32, Array
from onert_train.ir.errors import DataError
from onert_train.ir.types import Column
from onert_train.training.problem import Problem
from onert_train.training.session import Predictor
from onert_train.training.variants import Variants, with_batch

_CACHED_STEPS = 8


class Steps:
    def __init__(
        self,
        problem: Problem,
        factory: ExecutorFactory,
        batch_size: int,
        dropout: bool,
        saved_activations: str,
    ) -> None:
        self.problem, self._factory = problem, factory
        self._objective = replace(problem.objective, saved_activations=saved_activations)
        self.has_budget = factory.options.memory_budget is not None
        self._batch_size = problem.samples_per_run if problem.variant.is_whole else batch_size
        self._training_graph = (
            with_dropout(problem.graph, problem.samples_per_run) if dropout else problem.graph
        )
        self._trainer = lru_cache(_CACHED_STEPS)(self._compile_training)

    def plan(self, update: Update) -> Plan:
        return self._trainer(update, self._batch_size)[1]

    def train(
        self, update: Update | None, arrays: Sequence[Column], count: int, key: Sequence[int]
    ) -> StepResult:
        """Returns the gradients if there is no update. `key` seeds the dropout."""
        # Statistics cover a batch as it is, so then each size has its own plan and nothing is padded.
        executor, _ = self._trainer(update, count if self.problem.statistics else self._batch_size)
        if len(self._training_graph.inputs) > (inputs := len(self.problem.inputs)):
            keys = np.random.default_rng(key).integers(-(2**31), 2**31, count, INT32)
            arrays = [*arrays[:inputs], keys, *arrays[inputs:]]
        return executor.step(arrays, count)

    @cached_property
    def evaluator(self) -> TrainableExecutor:
        problem, objective = self.problem, replace(self.problem.objective, weights=())
        return self._factory.trainable(problem.graph, objective, problem.samples_per_run, self._batch_size)[0]

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.problem.variant._replace(graph=self.problem.graph), self._factory)

    def _compile_training(self, update: Update | None, count: int) -> tuple[TrainableExecutor, Plan]:
        problem, objective = self.problem, replace(self._objective, update=update)
        if not problem.statistics:
            return self._factory.trainable(self._training_graph, objective, problem.samples_per_run, count)
        runs, spare = divmod(count, problem.samples_per_run)
        if spare or (whole := rebatch(self._training_graph, runs)) is None:
            raise DataError(
                f"batch statistics need all {count} samples in one run, and the model takes {problem.samples_per_run}. "
                "Export it with an open batch size, or keep the stored statistics"
            )
        graph, statistics = with_batch_statistics(whole, problem.statistics)
        return self._factory.trainable(
            graph, replace(objective, statistics=statistics if update else ()), count, count
        )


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

    def read(self, order: Array | None = None) -> Iterator[tuple[Steps, Sequence[Column], int]]:
        batches: Iterator[tuple[Sequence[Column], int]] = self.samples.batches(self._size, order)
        # Under a budget no batch is ever held whole, let alone two.
        if not self._steps.has_budget:
            batches = prefetched(([column[:] for column in columns], count) for columns, count in batches)
        for arrays, count in batches:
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
