"""Trains as the options say, and by the task's recipe wherever they are silent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, get_args
from weakref import ref

import numpy as np

from onert_train.adapt.selectors import list_weights
from onert_train.compiler.observer import Observer
from onert_train.data import Dataset
from onert_train.files.resident import give_back, present_limit
from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.ir.types import ceil_div
from onert_train.metrics.base import Metric, MetricList
from onert_train.metrics.streaming import TOTALS, Kind, applies, higher_is_better
from onert_train.model.model import Model
from onert_train.tasks.job import facts, limit, optimizer, setup
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.reporting import Curve
from onert_train.tasks.job.saving import Judge
from onert_train.tasks.recipe.rates import Plateaus, choose_rate, keeps_within_noise, untried_rate
from onert_train.tasks.task import DecidingScore, Task
from onert_train.training.evaluation.scores import Scorer
from onert_train.training.fit.loop import History
from onert_train.training.trainer import Callback, Trainer

_CHOSEN_RATE = "chosen learning rate"


class Training:
    """A trainer, with the choices for its `fit`. Making it runs the trials of the learning rate."""

    def __init__(
        self,
        job: Job,
        task: Task,
        model: Model,
        train: Dataset,
        held_out: Dataset | None,
        observers: Sequence[Observer],
    ) -> None:
        self._job, self._model, self._train, self._held_out = job, model, train, held_out
        self._losses = task.losses(job, model, train)
        options, self._recipe = job.options, task.recipe(job, model)
        self._is_manual = optimizer.is_given(options)
        self._choose_duration()
        self._deciding: DecidingScore | None = None
        if held_out is not None and not (self._is_manual or options.monitor or options.patience):
            self._deciding = task.deciding_score(job, model, held_out, self._losses[0])
        self._monitor = f"val_{self._deciding.name}" if self._deciding else self._watched
        self._metrics = _with_monitored([*options.metrics, *task.metrics(job, model)], self._monitor)
        Scorer(self._losses, self._metrics)  # A wrong name must cost no trials.
        self._runtime = setup.runtime_keywords(job, model, self._losses)
        self._initial = self._initial_weights(task)
        self._callbacks: list[Callback] = []
        self._keep: Any = None
        self._scales: dict[str, Array] = {}
        self.rate = optimizer.peak_rate(options)  # Until the recipe chooses.
        self.curve = Curve(train.size, {})

        optimizer.check(options, train.size, self._epochs)
        self.trainer = (self._manual_trainer if self._is_manual else self._recipe_trainer)(observers)
        self.trainer.engine.choices = {**self.trainer.engine.choices, **limit.to_remember(job)}
        for group, factor in (options.lr_factor or {}).items():
            job.fact("", f"times {factor:g} for {group}")
        self._state_epochs()
        facts.state_trained(job, self.trainer, list_weights(model))
        facts.state_memory(job, self.trainer.plan)

    def start(self) -> Judge:
        """Scores the model as it came, and gives the trainer the task's initial weights."""
        is_held_out, options = self._held_out is not None, self._job.options
        data = self._train if self._held_out is None else self._held_out
        extras = ["confusion", TOTALS] if options.report else [TOTALS]
        metrics = [
            *self._metrics,
            *(x for x in extras if any(applies(x, loss.kind) for loss in self._losses)),
        ]
        # The last epoch, the task's own checks, the guard and the report score these samples again.
        with self._job.clock.rehearsing((5 if is_held_out else 2) + 2 * bool(options.report)):
            before = untuned = self.trainer.evaluate(data, metrics=metrics)
        if self._initial:
            untuned = self._initialized(self.trainer).evaluate(data, metrics=metrics)
        if deciding := self._deciding:
            rises = higher_is_better(deciding.name, metrics)
            self._keep = keeps_within_noise(
                rises, np.array(deciding.samples), before[deciding.name], deciding.slack
            )
        facts.state_scores(self._job, "Start" if self._initial else "Before", untuned)
        self.curve.start = untuned if is_held_out else {}
        # The guard judges by the score that chose the epoch. One on the training data cannot judge.
        decides = self._monitor.startswith("val_") and (options.monitor or self._monitor != "val_loss")
        return Judge(data, is_held_out, metrics, self._monitor if decides else None, before)

    def fit(self, progress: bool) -> History:
        options = self._job.options
        self._job.listener.on_section()
        history = self.trainer.fit(
            self._train,
            epochs=self._epochs,
            validation=self._held_out,
            metrics=() if self._held_out is None else self._metrics,
            patience=self._patience,
            monitor=self._monitor if self._patience else None,
            baseline=not self._is_manual and self._monitor.startswith("val_"),
            keep=self._keep,
            callbacks=[*self._callbacks, *([self.curve] if options.report else [])],
            time_limit=self._job.clock.for_training(),
            progress=progress,
            **options.pick("log", "cache", "checkpoint", "checkpoint_every", "resume"),
        )
        self._job.listener.on_section()
        if history.is_out_of_time:
            more = (
                "`resume` goes on from the checkpoint"
                if options.checkpoint
                else "with `checkpoint`, it could go on"
            )
            self._job.fact(
                "Stopped", f"by `time_limit`, in epoch {history.epochs.stop - 1} of {self._epochs}", more
            )
        return history

    def _state_epochs(self) -> None:
        job, options = self._job, self._job.options
        if not (options.epochs or self._is_manual) and self._recipe.fewest_epochs == self._recipe.most_epochs:
            job.fact("Epochs", f"{self._epochs}, by the size of the data", "`epochs` sets them")
        elif not (options.epochs or self._is_manual):
            kind = "held-out" if self._watched.startswith("val_") else "training"
            job.fact(
                "Epochs", f"until the {kind} scores stop improving, keeping the best", "`epochs` sets them"
            )

    def _course(self) -> str:
        return "falling to zero" if self._recipe.updates else "lower when progress stalls"

    def _initial_weights(self, task: Task) -> Mapping[str, Array]:
        has_trials = len(self._recipe.rates) > 1 and not self._is_manual
        if present_limit() < inf and (has_trials or type(task).initial_weights is not Task.initial_weights):
            # The step needs most, so its refusal comes before any long work, with a figure for the whole job.
            _ = self._trainer(optimizer.make(self._job.options, 1e-3)).plan
            give_back()
        return task.initial_weights(self._job, self._model, self._train, self._losses[0])

    def _choose_duration(self) -> None:
        options, is_validated = self._job.options, self._held_out is not None
        self._watched = options.monitor or ("val_loss" if is_validated or options.patience else "loss")
        if self._watched.startswith("val_") and not is_validated:
            raise OptionError("`patience` needs validation data. Hold some out, or add `monitor='loss'`.")
        most = self._recipe.most_epochs if is_validated else self._recipe.most_epochs_unvalidated
        if planned := self._recipe.updates:
            samples = planned * options.batch_size * options.accumulate
            most = min(max(ceil_div(samples, self._train.size), self._recipe.fewest_epochs), most)
        self._epochs = options.epochs or (1 if self._is_manual else most)
        self._patience = options.patience or (None if self._is_manual else self._epochs + 1)
        if options.monitor and not self._patience:
            raise OptionError("`monitor` names the score for early stopping. Add `patience`.")

    def _manual_trainer(self, observers: Sequence[Observer]) -> Trainer:
        rule, description = optimizer.for_training(self._job.options, self._train.size, self._epochs)
        self._job.fact("Optimizer", description)
        return self._trainer(rule, observers)

    def _recipe_trainer(self, observers: Sequence[Observer]) -> Trainer:
        options, rates = self._job.options, self._recipe.rates
        samples = options.batch_size * options.accumulate
        chosen = _saved_rate(self._job, rates) or choose_rate(
            lambda schedule: self._initialized(self._trainer(optimizer.make(options, schedule))),
            rates,
            self._train,
            samples,
            options.seed,
            self._job.clock.end_of_trials(),
        )
        self.rate = rate = chosen or untried_rate(rates)
        ends_run = not (options.epochs or options.patience)
        updates = ceil_div(self._train.size, samples)
        plateaus = Plateaus(rate, [self._watched, self._monitor], self._metrics, updates, ends_run)
        plateaus.horizon = updates * self._epochs if self._recipe.updates else inf
        if self._recipe.warmup:
            plateaus.warmup = max(self._recipe.warmup * updates * self._epochs, 1)
        description = optimizer.description(options, f"learning rate {rate:g}, {self._course()}")
        source = "chosen in short trials" if len(rates) > 1 else "the task's own"
        source = source if chosen else "a gentle one, since `time_limit` leaves no time for trials"
        self._job.fact("Optimizer", description, f"{source}; `learning_rate` sets it")
        trainer = self._trainer(optimizer.make(options, plateaus), observers)
        trainer.engine.choices = {_CHOSEN_RATE: repr(rate)}
        owner = ref(trainer)  # It holds the schedule, and a cycle would keep its memory.
        plateaus.history, self._callbacks = lambda: getattr(owner(), "history", []), [plateaus]
        return trainer

    def _trainer(self, rule: Any, observers: Sequence[Observer] = ()) -> Trainer:
        return setup.make_trainer(
            self._job, self._model, self._losses, rule, observers=observers, **self._runtime
        )

    def _initialized(self, trainer: Trainer) -> Trainer:
        if self._initial:
            trainer.set_weights(self._initial)
            state = trainer.engine.state
            if not self._scales:  # Every trial would measure the same.
                trainer.engine.calibrate(self._train)
                self._scales = {name: array.copy() for name, array in state.scales.items()}
            state.set_weights(self._scales)
        return trainer


def _saved_rate(job: Job, rates: Sequence[float]) -> float | None:
    """Returns what the trials chose in the run that is resumed. A time limit may have cut them short."""
    saved = job.resumed_choices.get(_CHOSEN_RATE)
    return next((rate for rate in rates if repr(rate) == saved), None)


def _with_monitored(metrics: MetricList, monitor: str) -> MetricList:
    name = monitor.removeprefix("val_")
    known = [
        x for each in ("accuracy", *metrics) for x in (each.names if isinstance(each, Metric) else [each])
    ]
    is_missing = name not in known and any(applies(name, kind) for kind in get_args(Kind))
    return [*metrics, name] if is_missing else metrics
