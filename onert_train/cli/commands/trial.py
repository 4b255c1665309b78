"""A model with the flags' settings, run on random data: what the commands without data share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import onert_train as ot
from onert_train.cli.output.display import table
from onert_train.compiler.artifact import Plan
from onert_train.data.batching import TensorSpec
from onert_train.formats.gguf.reader import gguf_of, random_inputs
from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.ir.text import size
from onert_train.ir.types import UNKNOWN
from onert_train.observers import Observer
from onert_train.runtime.specializations import Specialization
from onert_train.tasks.chat.reading import ROW
from onert_train.tasks.chat.task import RANK
from onert_train.tasks.job import optimizer, setup
from onert_train.tasks.job.facts import state_model
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import names_in
from onert_train.tasks.task import named_losses
from onert_train.training.default_losses import Choice

STEP_FLAGS = (*names_in("model", "loss", "training step", "optimizer"), "input_shape")
TRIAL_FLAGS = (*STEP_FLAGS, *names_in("runtime", "placement"))
# So low that no number of steps on random data drives the weights to an overflow.
_LEARNING_RATE = 1e-12


class Trial:
    """Inference if there are no losses, and otherwise a training step."""

    def __init__(self, job: Job, model: ot.Model, losses: Sequence[Choice]) -> None:
        require_static(model)
        self._job, self._model = job, model
        self._losses = named_losses(job, [loss.name for loss in losses])
        self._runtime = setup.runtime_keywords(job, model, self._losses)

    def trainer(self, observers: Sequence[Observer]) -> ot.Trainer:
        rule = optimizer.make(self._job.options, _LEARNING_RATE)
        return setup.make_trainer(
            self._job, self._model, self._losses, rule, observers=observers, **self._runtime
        )

    def runner(self, observers: Sequence[Observer]) -> Callable[[], object]:
        """Returns a function that runs one batch."""
        graph = self._model.graph
        if not self._losses:
            session = ot.Session(self._model, observers=observers, **self._runtime)
            return partial(
                session.run, self._inputs(Specialization.of(graph).tensor_specs("input", graph.inputs))
            )
        trainer = self.trainer(observers)
        spec = trainer.engine.spec
        return partial(trainer.step, self._inputs(spec.inputs), self._batch(spec.targets))

    def _inputs(self, wanted: Sequence[TensorSpec]) -> list[Array]:
        if file := gguf_of(self._model):
            shape = (self._job.options.batch_size, *wanted[0].sample_shape)
            return random_inputs(file, shape, np.random.default_rng(0))
        return self._batch(wanted)

    def _batch(self, wanted: Sequence[TensorSpec]) -> list[Array]:
        """Draws numbers from 0 to 1. Integers become 0, which is valid as any index or class."""
        random, samples = np.random.default_rng(0), self._job.options.batch_size
        return [random.random((samples, *x.sample_shape), np.float32).astype(x.dtype) for x in wanted]


def require_static(model: ot.Model) -> None:
    if any(type.is_dynamic for type in model.graph.types(model.graph.inputs)):
        raise OptionError(f"no input size that was tried fits {model.name}. Give one with --input-shape.")


def open_without_data(job: Job) -> ot.Model:
    """Opens and describes the model, whose dynamic dimensions no data will settle."""
    return _described(job, setup.open_model(job))


def _described(job: Job, model: ot.Model) -> ot.Model:
    state_model(job, model)
    is_dynamic = any(UNKNOWN in type.shape[1:] for type in model.input_types)
    if is_dynamic and not job.options.input_shape and job.options.data is None:
        job.caution(
            "The file has dynamic dimensions, and these are only some sizes that fit. --input-shape sets them."
        )
    return model


def open_for_training(job: Job) -> ot.Model:
    """Opens the model without data. A language model gets the step that the task `chat` would usually run."""
    model = setup.open_model(job)
    if not gguf_of(model):
        return _described(job, model)
    usual = {"loss": "sparse_categorical_crossentropy", "batch_size": 1, "input_shape": f"1x{ROW}"}
    has_choice = model.is_adapted or "trainable" in job.options.given
    job.options = job.options.with_defaults(usual | ({} if has_choice else {"lora": RANK}))
    return setup.with_adapters(job, open_without_data(job))


def state_step(job: Job, plan: Plan) -> None:
    batches = f"batches of {job.options.batch_size} in micro-batches of {plan.slice_size}"
    job.fact("Step", f"{job.options.optimizer}, {batches}, {plan.lanes} at a time")


def show_kinds(plan: Plan) -> None:
    kinds = plan.bytes_by_kind.items()
    rows = [(kind, size(nbytes), f"{nbytes / plan.peak_bytes:.0%}") for kind, nbytes in kinds if nbytes]
    table(("Memory for", "Size", "Share"), rows, right=(1, 2))
