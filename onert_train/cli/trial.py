"""A model with the flags' settings, run on random data."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import onert_train as ot
from onert_train.cli import optimizer, options, runtime
from onert_train.data.batching import TensorSpec
from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.observers import Observer
from onert_train.runtime.specializations import Specialization

# So low that no number of steps on random data drives the weights to an overflow.
_LEARNING_RATE = 1e-12


class Trial:
    """Inference if there are no losses, and otherwise a training step."""

    def __init__(self, model: ot.Model, arguments: argparse.Namespace, losses: Sequence[str]) -> None:
        if any(type.is_dynamic for type in model.graph.types(model.graph.inputs)):
            raise OptionError(f"no input size that was tried fits {model.name}. Give one with --input-shape.")
        self._model, self._arguments, self._losses = model, arguments, losses
        self._runtime = runtime.keywords(model, arguments, losses)

    def trainer(self, observers: Sequence[Observer]) -> ot.Trainer:
        return ot.Trainer(
            self._model,
            loss=options.one_or_each(self._losses),
            optimizer=optimizer.make(self._arguments, _LEARNING_RATE),
            batch_size=self._arguments.batch_size,
            trainable=options.trainable(self._arguments),
            observers=observers,
            **options.modes(self._arguments),
            **self._runtime,
        )

    def runner(self, observers: Sequence[Observer]) -> Callable[[], object]:
        """A function that runs one batch."""
        model = self._model
        if not self._losses:
            session = ot.Session(model, observers=observers, **self._runtime)
            return partial(
                session.run,
                self._batch(Specialization.of(model.graph).tensor_specs("input", model.graph.inputs)),
            )
        trainer = self.trainer(observers)
        spec = trainer.engine.spec
        return partial(trainer.step, self._batch(spec.inputs), self._batch(spec.targets))

    def _batch(self, wanted: Sequence[TensorSpec]) -> list[Array]:
        """Numbers from 0 to 1. Integers become 0, which is valid as any index or class."""
        random, samples = np.random.default_rng(0), self._arguments.batch_size
        return [
            random.random((samples, *tensor_spec.sample_shape), np.float32).astype(tensor_spec.dtype)
            for tensor_spec in wanted
        ]
