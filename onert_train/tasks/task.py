"""What one kind of job needs. A task is one subclass of `Task`, and one entry in table.py."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from math import prod
from typing import Any, NamedTuple

from onert_train.data import Dataset
from onert_train.data.dataset import augmented, scaled_inputs
from onert_train.data.kinds import Inputs
from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.losses import Loss, resolve_loss
from onert_train.metrics.base import MetricList
from onert_train.model.model import Model
from onert_train.tasks.job import reading
from onert_train.tasks.job.facts import state_inputs, state_losses
from onert_train.tasks.job.job import Job, Listener
from onert_train.tasks.job.result import Predictions
from onert_train.tasks.recipe.rates import RATES
from onert_train.training.default_losses import Choice, infer_losses
from onert_train.training.trainer import Trainer


@dataclass(frozen=True)
class Recipe:
    """How a task trains wherever the user's options are silent."""

    # Defaults for any of `finetune`'s keywords, such as trainable, batch_size, augment or lora.
    options: Mapping[str, Any] = field(default_factory=dict)
    rates: Sequence[float] = RATES  # Rising. Short trials choose among them, unless there is only one.
    most_epochs: int = 100  # The run ends sooner when the held-out scores stall.
    most_epochs_unvalidated: int = 20
    # If set, the run is planned for about so many updates, within those bounds, and the rate falls to 0 on a cosine.
    updates: int = 0
    fewest_epochs: int = 5  # Of such a run.
    warmup: float = 0  # The share of its updates over which the rate rises.


class DecidingScore(NamedTuple):
    """The score that picks the epoch to keep, and by which the guard judges the export."""

    name: str  # "loss", "accuracy", a built-in metric, or one of the task's `metrics`.
    samples: Sequence[float]  # Those of each class that it averages over, or of all. They give its noise.
    slack: float = 0  # A later epoch's loss may exceed the best by this much more, and still be kept.


class Task:
    """One kind of job. Subclass it, override what differs, and pass an instance as `task`.

    Every hook has a default, and together they train a model as it is on labelled arrays, tables or images.
    A hook reads `job.options`, and says what it chose with `job.fact` and `job.caution`. `finetune` calls them in
    this order; `evaluate` calls those marked E, and `predict` those marked P:

        allows, fits      E P  whether the task suits the model and the data, when none is named
        recipe            E P  the defaults of the options, the learning rates and the epochs
        change_head            the model for the data's classes, with `new_head` or `add_classes`
        attach            E    the outputs that the loss attaches to
        read              E    raw files to a Dataset, whose classes and preprocessing the export records
        augment, read_held_out, split, check
        losses, metrics   E    what is minimised, and what else is measured
        initial_weights        a better start for a new head than random numbers
        deciding_score         what picks the best epoch, and guards the export
        record                 what else the export must tell the application
        faults                 what makes the model unfit to export, whatever its scores
        illustrate             real samples for the report
        predictions         P  answers that take more than one run of the model; or else
        read_inputs, rows   P  files without labels, and the outputs as a table
        masks               P  the outputs as images

    An instance serves many jobs, so it keeps no state: hooks share what they read through `job.once`.
    """

    name = "custom"
    data = "arrays, a table or images, with labels"  # What `onert-train inspect` says that it wants.
    unit = "sample"  # What its Dataset counts.
    is_general = False  # Whether it is inferred only when no more specific task fits.

    def allows(self, model: Model) -> bool:
        """Tells whether the model's inputs and outputs could serve this task."""
        return True

    def fits(self, job: Job, model: Model) -> str:
        """Says why this must be the job's task, or nothing. It should only glance at `job.options.data`."""
        return ""

    def recipe(self, job: Job, model: Model) -> Recipe:
        return Recipe()

    def change_head(self, job: Job, model: Model) -> Model:
        raise OptionError(
            f"the task {self.name} has no classes to change. Leave out `new_head` and `add_classes`."
        )

    def attach(self, job: Job, model: Model) -> Model:
        """Chooses the loss's outputs with `model.with_outputs`. The export keeps the file's own."""
        return model

    def read(self, job: Job, model: Model) -> Dataset:
        """Reads `job.options.data`. `ot.tasks.dataset` makes a Dataset of arrays."""
        return reading.read(job, model)

    def augment(self, job: Job, data: Dataset) -> Dataset:
        """Applies `job.options.augment`. Called only if that names any kinds."""
        return augmented(data, job.options.augment)

    def read_held_out(self, job: Job, model: Model, train: Dataset) -> Dataset | None:
        """Reads `job.options.validation`, or a part that came with the data. With None, the data is split."""
        if reading.Files in job.memo:
            return reading.read_held_out(job, model, train)
        if job.options.validation is None:
            return None
        # The task has its own reader, which finds the training data's classes and preprocessing in the model.
        other = Job(replace(job.options, data=job.options.validation, labels=None), Listener(), "evaluate")
        held_out = self.read(other, replace(model, classes=train.classes, preprocessing=train.preprocessing))
        job.fact("Validation", f"{held_out.size:,} samples")
        return held_out

    def split(self, job: Job, data: Dataset) -> tuple[Dataset, Dataset | None]:
        """Returns what to train on, and what is held out of the data."""
        return reading.split(job, data)

    def check(self, job: Job, model: Model, train: Dataset) -> None:
        """Raises an error if training would give a wrong model. `force` skips it."""

    def losses(self, job: Job, model: Model, data: Dataset) -> Sequence[Loss]:
        """Returns a loss for each output, or one for all."""
        state_losses(job, loss_choices(job, model, data))
        losses, options = plain_losses(job, model, data), job.options
        is_weighted = options.class_weights not in (None, "none") or options.label_smoothing
        if is_weighted and all(loss.kind == "regression" for loss in losses):
            name = loss_choices(job, model, data)[0].name
            raise OptionError(f"`class_weights` and `label_smoothing` need a cross-entropy, not {name}.")
        return losses

    def metrics(self, job: Job, model: Model) -> MetricList:
        """Returns the metrics, as names or objects, that are measured beside the user's."""
        return ()

    def initial_weights(self, job: Job, model: Model, train: Dataset, loss: Loss) -> Mapping[str, Array]:
        """Returns trainable weights, by name, that training starts from in place of the model's."""
        return {}

    def deciding_score(self, job: Job, model: Model, held_out: Dataset, loss: Loss) -> DecidingScore:
        return DecidingScore("loss", [held_out.size])

    def record(self, job: Job, trainer: Trainer, data: Dataset) -> Mapping[str, Any]:
        """Returns JSON values, such as a threshold, to add to the export's `preprocessing`.

        It is called after training, with the held-out data if there is any.
        """
        return {}

    def faults(self, job: Job, original: Model, trainer: Trainer, data: Dataset) -> list[str]:
        """Lists clauses such as "it merely copies its input". Any of them stops the export, unless it is forced."""
        return []

    def illustrate(self, job: Job, original: Model, trainer: Trainer, data: Dataset) -> str:
        """Returns a section for the report, made with `report.markup`. A plain string is shown as text."""
        return ""

    def predictions(self, job: Job, model: Model) -> Predictions | None:
        return None

    def read_inputs(self, job: Job, model: Model) -> tuple[str, Inputs]:
        """Reads data without labels. Returns what identifies a sample, such as "file", and the inputs."""
        source = job.once(reading.Files, model).source
        inputs = scaled_inputs(source.main, model, source.preprocessing)
        state_inputs(job, inputs, model)
        return source.main.kind, inputs

    def rows(self, job: Job, model: Model, batches: Iterable[list[Array]]) -> Iterator[list[object]]:
        """Yields a header, and then any number of rows for each sample. The first column is the sample's number."""
        samples = count()
        for number, outputs in enumerate(batches):
            flat = [y.reshape(len(y), prod(y.shape[1:])) for y in outputs]
            if not number:
                stems = ["y"] if len(flat) == 1 else [f"y{at}" for at in range(len(flat))]
                names = (
                    f"{stem}_{at}" for stem, y in zip(stems, flat, strict=True) for at in range(y.shape[1])
                )
                yield ["sample", *names]
            for parts in zip(*flat, strict=True):
                yield [next(samples), *chain(*parts)]

    def masks(
        self, job: Job, model: Model, inputs: Inputs, batches: Iterable[list[Array]]
    ) -> Iterator[bytes]:
        """Yields a PNG file's content for each sample."""
        raise OptionError(f"the task {self.name} makes no masks to fill a folder. End `out` in .csv or .npy.")


def loss_choices(job: Job, model: Model, data: Dataset | None = None) -> list[Choice]:
    """Names the user's losses, or else those that the outputs and the labels call for."""
    given = [
        Choice(each if isinstance(each, str) else type(each).__name__, "") for each in job.options.loss or ()
    ]
    return given or infer_losses(model, data and data.y)


def plain_losses(job: Job, model: Model, data: Dataset, **settings: Any) -> list[Loss]:
    """Makes the losses of `loss_choices`."""
    return named_losses(
        job, job.options.loss or [each.name for each in infer_losses(model, data.y)], **settings
    )


def named_losses(job: Job, losses: Sequence[str | Loss], **settings: Any) -> list[Loss]:
    """Makes losses, and gives these settings to the cross-entropies that have only a name."""
    settings["from_logits"] = job.options.from_logits
    pairs = zip(losses, map(resolve_loss, losses), strict=True)
    return [
        type(x)(**settings) if isinstance(given, str) and x.kind != "regression" else x for given, x in pairs
    ]
