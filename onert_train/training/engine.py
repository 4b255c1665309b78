"""What a trainer is made of: its state, and the compiled steps that change it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from threading import RLock
from typing import TYPE_CHECKING, Any
from warnings import warn

from onert_train.adapt import selectors
from onert_train.compiler.artifact import Plan
from onert_train.compiler.memory.allowance import Allowance
from onert_train.compiler.memory.budget import OPTIMIZER_IN_BACKWARD
from onert_train.compiler.memory.limit import with_rounding, within_limit
from onert_train.compiler.memory.room import require_room
from onert_train.compiler.pipeline import collector_paused
from onert_train.compiler.target import Target
from onert_train.files.snapshots import originals, require_unchanged
from onert_train.ir.errors import NonFiniteError, OptionError
from onert_train.ir.types import UNKNOWN
from onert_train.losses import Losses
from onert_train.model.model import Model, require_model
from onert_train.ops.low_precision import FORMATS
from onert_train.optimizers import Optimizer
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.executors.trainable import StepResult
from onert_train.runtime.specializations import Specializations
from onert_train.training.calibration import Calibration
from onert_train.training.diagnosis import non_finite_cause
from onert_train.training.loading.loaders import Batch, DataLoader
from onert_train.training.spec import TrainingSpec
from onert_train.training.state import TrainState
from onert_train.training.steps import CompiledSteps

if TYPE_CHECKING:
    from onert_train.training.checkpoints.manager import Checkpoints
    from onert_train.training.evaluation.evaluator import Evaluator


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """The arguments of `Trainer`."""

    model: Model
    loss: Losses
    optimizer: Optimizer
    batch_size: int
    trainable: selectors.Trainable
    freeze: selectors.Trainable
    rate_factors: Mapping[Any, float] | None
    seed: int
    batch_norm: str
    dropout: bool
    saved_activations: str
    non_finite: str
    target: Target

    def __post_init__(self) -> None:
        choices = {
            "batch_norm": ("stored", "update"),
            "saved_activations": ("float32", *FORMATS),
            "non_finite": ("stop", "skip"),
        }
        for name, (*others, last) in choices.items():
            if not isinstance(value := getattr(self, name), str) or value not in (*others, last):
                listed = ", ".join(map(repr, others))
                raise OptionError(f"{name} must be {listed} or {last!r}, but is {value!r}")


class Engine:
    """Runs steps on one `TrainState`. Hold `lock` to read or change that state."""

    @collector_paused()
    def __init__(self, settings: TrainerSettings, lock: RLock | None = None) -> None:
        model = require_model(settings.model)
        target = within_limit(settings.target, model.graph)
        settings = replace(settings, target=target)  # A rebuilt engine takes this one's place in memory.
        self._originals = originals(model.graph)
        self.require_source_unchanged()
        self.settings, self.lock, self.allowance = settings, lock or RLock(), Allowance(target.memory_budget)
        self.model = model  # It gains the classes and preprocessing of the data.
        self.optimizer, self.batch_size, self.seed = settings.optimizer, settings.batch_size, settings.seed
        trainable = selectors.with_frozen(settings.trainable, settings.freeze)
        self.spec = spec = TrainingSpec(
            model, settings.loss, trainable, target, updates_statistics=settings.batch_norm == "update"
        )
        target = with_rounding(target, [spec.initial_weights[name].nbytes for name in spec.rounded_weights])
        self.losses = spec.objective.losses
        self.state = TrainState(
            spec,
            self.optimizer,
            selectors.rate_factors(model, settings.rate_factors, spec.initial_weights),
            self.allowance,
            skips=settings.non_finite == "skip",
        )
        self.factory = factory = ExecutorFactory(target, self.state.variables)
        modes = self.batch_size, settings.dropout, settings.saved_activations, self.state.full_update
        self.steps = Specializations(
            model, lambda each: CompiledSteps(spec.at(each), factory, *modes), factory, self.lock
        )
        self.calibration = Calibration(spec, self.state, factory, self.allowance)
        self._latest: CompiledSteps | None = None
        self._has_skipped = False
        self.choices: dict[str, str] = {}  # A recipe's, which checkpoints keep among the settings.
        self._checked_data: set[str] = set()
        has_fixed_samples = all(UNKNOWN not in shape[1:] for shape in model.dynamic_shapes)
        is_too_large = factory.target.memory_limit and (
            factory.target.weight_bytes + factory.target.state_bytes > factory.target.memory_limit.left
        )
        if (
            is_too_large
            or not model.dynamic_shapes
            or (has_fixed_samples and not self.allowance.is_unlimited)
        ):
            _ = self.plan  # Where no data is needed to compile, faults show at once.
        require_room(factory.target, model.graph, factory.target.weight_bytes + factory.target.state_bytes)
        self.state.fill(paged=bool(is_too_large))

    def rebuilt(self, **changes: Any) -> Engine:
        """Returns an engine with a fresh state and other settings, which shares this one's lock."""
        other = Engine(replace(self.settings, **changes), self.lock)
        other.model = self.model
        return other

    @property
    def plan(self) -> Plan:
        with self.lock:
            return (self._latest or self.steps.for_own_shapes(self.batch_size)).plan

    def cache_bytes(self) -> int:
        """Returns the memory that cached features may take."""
        step = None if self.model.dynamic_shapes or self.allowance.is_unlimited else self.plan.peak_bytes
        return Allowance(self.factory.target.memory_budget).cache_bytes(step)

    @cached_property
    def evaluator(self) -> Evaluator:
        from onert_train.training.evaluation.evaluator import Evaluator

        return Evaluator(
            self.settings.model, self.steps, self.losses, self.batch_size, self.allowance, self.lock
        )

    @cached_property
    def checkpoints(self) -> Checkpoints:
        from onert_train.training.checkpoints.manager import Checkpoints

        return Checkpoints(self.model, self.state, self.optimizer, self.seed)

    @property
    def dropout_key(self) -> tuple[int, int]:
        return self.seed, self.state.steps

    def require_source_unchanged(self) -> None:
        """Raises an error if a file that frozen weights are mapped from has been written again."""
        require_unchanged(self._originals)

    def loader(self, x: Any, y: Any = None, sample_weights: Any = None) -> DataLoader:
        self.require_source_unchanged()
        return self.evaluator.loader(x, y, sample_weights)

    def step(self, batch: Batch) -> StepResult | None:
        """Trains on a batch. Returns None if it was skipped for a NaN or an overflow."""
        self.require_source_unchanged()
        with self.lock:
            self._latest = (batch.uncached or batch).steps
            try:
                result = batch.train(self.state.begin_step(), self.dropout_key)
            except NonFiniteError:
                if not self.state.full_update.is_all_or_nothing:
                    raise NonFiniteError(self._explain_non_finite(batch)) from None
                if not self._has_skipped:
                    explanation = self._explain_non_finite(batch)
                    warn(f"{explanation}. Later such batches are skipped silently", stacklevel=3)
                self._has_skipped = True
                self.state.skip_step()
                return None
            self.state.end_step()
            self.calibration.follow(batch.steps.spec, batch.columns, batch.size)
        return result

    @contextmanager
    def parked(self) -> Iterator[ExecutorFactory]:
        """Yields a factory for other models. Under a limit, they get the room of the state, which waits on disk."""
        if self.factory.target.memory_limit is None:
            yield self.factory
            return
        self.factory.make_room()
        variables, other = self.state.variables, ExecutorFactory(self.factory.target)
        variables.arrange(paged=variables.pageable)  # The next step fetches what it needs.
        try:
            yield other
        finally:
            other.make_room()

    def calibrate(self, data: Any) -> None:
        """Measures the quantized ranges on `data`, for weights that were set and not trained."""
        self.calibration.measure(self.loader(data))

    def note_data(self, data: Any, digest: str) -> None:
        """Checks a `Dataset`'s class order, once per digest, and keeps its classes and preprocessing for the export."""
        if getattr(data, "preprocessing", None) is None:
            return
        from onert_train.data import Dataset
        from onert_train.training.answers import require_class_order

        if isinstance(data, Dataset) and digest not in self._checked_data:
            factory, spec = self.factory.beside(observers=()), self.spec
            predictors = Specializations(
                self.model, lambda each: CompiledSteps(spec.at(each), factory, 1).predictor
            )
            require_class_order(self.model, data, predictors)
            self._checked_data.add(digest)
        classes = getattr(data, "classes", ()) or self.model.classes
        self.model = self.checkpoints.model = replace(
            self.model, classes=classes, preprocessing=data.preprocessing
        )

    def _explain_non_finite(self, batch: Batch) -> str:
        what = f"step {self.state.steps + 1} gave a NaN or overflowing loss or gradient, and was not applied"
        if OPTIMIZER_IN_BACKWARD in batch.steps.plan.choices:
            what += (
                " in full (the optimizer runs in the backward pass, so some weights may have been updated)"
            )
        return f"{what}: {non_finite_cause(batch, self.dropout_key)}"
