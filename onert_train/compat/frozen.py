"""What stands in for a trainer when no weight trains, which `ot.Trainer` refuses and onert allows."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import onert_train as ot
from onert_train.compiler.options import Options, RuntimeArguments
from onert_train.formats.onert.checkpoint import OnertCheckpoint, write_checkpoint
from onert_train.formats.onert.circle_plus import TrainingInfo
from onert_train.formats.onert.constants import checkpoint_constants
from onert_train.ir import Array
from onert_train.losses import Loss
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.training.evaluation.evaluator import Evaluation
from onert_train.training.evaluation.scores import Scores


class Frozen:
    def __init__(
        self, model: ot.Model, loss: Loss, settings: TrainingInfo, runtime: RuntimeArguments
    ) -> None:
        self._model, self._moments = model, 2 if settings.optimizer == "adam" else 0
        factory = ExecutorFactory(Options.parse(**runtime))
        self._evaluation = Evaluation(model, loss, factory, settings.batch_size)
        self._session = ot.Session(model, **runtime)

    def evaluate(self, x: Sequence[Array], y: Sequence[Array]) -> Scores:
        return self._evaluation.batch_scores(x, y)

    def predict(self, x: Sequence[Array]) -> list[Array]:
        return self._session.run(x)

    def export(self, path: Path) -> None:
        self._model.write(path)

    def save_checkpoint(self, path: Path) -> None:
        weights = [data for _, data in checkpoint_constants(self._model)]
        moments = [[np.empty(0, np.float32)] * len(weights)] * self._moments
        write_checkpoint(OnertCheckpoint(weights, moments, 0), path)
