"""The high-level training session."""

from __future__ import annotations

import os
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from onert_train.compat.common import BaseSession
from onert_train.compat.errors import OnertInvalidStateError, OnertValueError, translated
from onert_train.compat.experimental.train.dataloader import DataLoader
from onert_train.compat.experimental.train.losses.loss import LossFunction
from onert_train.compat.experimental.train.losses.registry import LossRegistry
from onert_train.compat.experimental.train.metrics.metric import Metric
from onert_train.compat.experimental.train.metrics.registry import MetricsRegistry
from onert_train.compat.experimental.train.optimizer.optimizer import Optimizer
from onert_train.compat.experimental.train.optimizer.registry import OptimizerRegistry
from onert_train.compat.records import lossinfo, traininfo
from onert_train.compat.session import nnfw_session
from onert_train.compat.settings import parameter_block
from onert_train.compat.watching import Stopwatch
from onert_train.ir import Array
from onert_train.ir.arguments import whole_number


class _Step(NamedTuple):
    losses: list[float]
    binding_ms: float
    running_ms: float


class TrainSession(BaseSession):
    def __init__(self, nnpackage_path: str | os.PathLike[str], backends: str | None = None) -> None:
        watch = Stopwatch()
        super().__init__(nnfw_session(nnpackage_path, backends))
        self.total_time: dict[str, Any] = {"MODEL_LOAD": watch.lap()}
        self.train_info = self.session.train_get_traininfo()
        self.optimizer: Optimizer | None = None
        self.loss: LossFunction | None = None
        self.metrics: list[Metric] = []

    def compile(
        self,
        optimizer: str | Optimizer,
        loss: str | LossFunction,
        metrics: Sequence[str | Metric] = (),
        batch_size: int = 16,
    ) -> None:
        """Prepares for training with these settings, in place of any that the file holds."""
        rule = OptimizerRegistry.create_optimizer(optimizer) if isinstance(optimizer, str) else optimizer
        function = LossRegistry.create_loss(loss) if isinstance(loss, str) else loss
        rule_code = OptimizerRegistry.map_optimizer_to_enum(rule)
        loss_info = lossinfo(LossRegistry.map_loss_function_to_enum(function), function.reduction)
        scorers = _metrics(metrics)
        info = traininfo(rule.learning_rate, batch_size, loss_info, rule_code, rule.nums_trainable_ops)
        self.session.train_set_traininfo(info, **rule.constants())
        info = self.session.train_get_traininfo()
        # Four places, unless they would show nothing.
        rate = f"{round(info.learning_rate, 4) or info.learning_rate:g}"
        print(parameter_block(info, rate, type(function).__name__, type(rule).__name__, width=0))
        watch = Stopwatch()
        self.session.train_prepare()
        self.total_time["COMPILE"] = watch.lap()
        self.train_info, self.optimizer, self.loss, self.metrics = info, rule, function, scorers

    @translated()
    def train(
        self,
        data_loader: DataLoader,
        epochs: int,
        validation_split: float = 0.0,
        checkpoint_path: str | os.PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """Prints a line for each epoch, and returns milliseconds. Metrics cover the validation part."""
        self._require_compiled("train")
        whole_number("epochs", epochs, 0)
        if not isinstance(data_loader, DataLoader):
            raise OnertValueError(f"train() takes a DataLoader, not a {type(data_loader).__name__}")
        training, validation = (
            data_loader.split(validation_split) if validation_split else (data_loader, None)
        )
        if not training.num_samples:
            raise OnertValueError("no sample is left to train on. Give more, or lower validation_split")
        times = []
        for epoch in range(1, epochs + 1):
            watch = Stopwatch()
            steps = [self._step(*batch, updates=True, metrics=()) for batch in training]
            scores = {"Train Loss": _mean_loss(steps)}
            if validation is not None and validation.num_samples:
                checks = [self._step(*batch, updates=False, metrics=self.metrics) for batch in validation]
                scores |= {"Validation Loss": _mean_loss(checks), **self._take_results()}
            times.append(watch.lap())
            print(
                f"Epoch {epoch}/{epochs}",
                f"Train time: {fmean(step.running_ms for step in steps):.3f}ms/step",
                f"IO time: {fmean(step.binding_ms for step in steps):.3f}ms/step",
                *(f"{name}: {value:.4f}" for name, value in scores.items()),
                sep=" - ",
            )
            if checkpoint_path:
                self.session.train_export_checkpoint(checkpoint_path)
        self.total_time |= {"EXECUTE": sum(times), "EPOCH_TIMES": times}
        return self.total_time

    def train_step(self, inputs: Sequence[Array], expecteds: Sequence[Array]) -> dict[str, Any]:
        """Trains on one batch. The loss and the metrics are from before the update."""
        self._require_compiled("train_step")
        step = self._step(inputs, expecteds, updates=True, metrics=self.metrics)
        return {"loss": step.losses, "metrics": self._take_results(), "train_time": step.running_ms}

    def eval_step(self, inputs: Sequence[Array], expecteds: Sequence[Array]) -> dict[str, Any]:
        self._require_compiled("eval_step")
        step = self._step(inputs, expecteds, updates=False, metrics=self.metrics)
        return {"loss": step.losses, "metrics": self._take_results(), "eval_time": step.running_ms}

    def _step(
        self, inputs: Sequence[Array], expecteds: Sequence[Array], updates: bool, metrics: Sequence[Metric]
    ) -> _Step:
        low, watch, count = self.session, Stopwatch(), self.session.output_size()
        for name, arrays, wanted in (
            ("inputs", inputs, low.input_size() - count),
            ("expecteds", expecteds, count),
        ):
            if not isinstance(arrays, list | tuple) or len(arrays) != wanted:
                raise OnertValueError(f"{name} must be a list of {wanted} array(s), one for each tensor")
        outputs = (
            [np.empty(info.dims, np.float32) for info in self.get_outputs_tensorinfo()] if metrics else []
        )
        for at, array in enumerate(inputs):
            low.train_set_input(at, array)
        for at, array in enumerate(expecteds):
            low.train_set_expected(at, array)
            low.train_set_output(at, outputs[at] if metrics else None)
        binding_ms = watch.lap()
        low.train(updates)
        running_ms = watch.lap()
        for metric in metrics:
            metric.update_state(outputs, expecteds)
        return _Step(list(map(low.train_get_loss, range(count))), binding_ms, running_ms)

    def _take_results(self) -> dict[str, float]:
        results = {}
        for metric in self.metrics:
            results[type(metric).__name__] = metric.result()
            metric.reset_state()
        return results

    def _require_compiled(self, call: str) -> None:
        if self.optimizer is None:
            raise OnertInvalidStateError(f"the session is not compiled. Call compile() before {call}()")


def _metrics(given: Sequence[str | Metric]) -> list[Metric]:
    if not isinstance(given, list | tuple) or not all(isinstance(each, str | Metric) for each in given):
        raise OnertValueError(f"metrics must be a list of names or Metric objects, but is {given!r}")
    return [MetricsRegistry.create_metric(each) if isinstance(each, str) else each for each in given]


def _mean_loss(steps: Sequence[_Step]) -> float:
    return fmean(sum(step.losses) for step in steps)
