"""A run's files: checked before training, written unless the model is worse, and rescued if the run fails."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from warnings import warn

from onert_train.adapt.adapter_files import is_folder, require_writable
from onert_train.data import Dataset
from onert_train.files.atomic import staged_file
from onert_train.ir.errors import Error, FileError, NonFiniteError, OptionError, WorseModelError
from onert_train.ir.text import size
from onert_train.metrics.base import MetricList
from onert_train.model.model import Model, destination
from onert_train.tasks.job.job import Job
from onert_train.training.checkpoints.autosave import previous
from onert_train.training.evaluation.guard import Comparison, deciding_scores
from onert_train.training.evaluation.scores import Scores
from onert_train.training.signals import Signals
from onert_train.training.trainer import Trainer


def check_destination(
    job: Job,
    name: str,
    write: Callable[[Path], object] = Path.touch,
    may_replace: str = "",
    as_folder: bool = False,
) -> None:
    """Tries `write` beside the option's path, if it has one, to test the suffix, permissions and free space."""
    if (path := getattr(job.options, name)) is None:
        return
    try:
        if any(other.resolve() == path.resolve() for other in job.paths(name, may_replace)):
            raise OptionError(
                f"`{name}` {path} would overwrite another file of this run. Choose another name."
            )
        if as_folder and path.is_file():
            raise FileError(f"`{name}` {path} is a file, and would be a folder. Choose another name.")
        if path.is_dir() and not as_folder and not (name == "export" and _is_package(path)):
            raise FileError(f"`{name}` {path} is a folder. Name a file in it.")
        if not path.parent.is_dir():
            raise FileError(f"`{name}` {path}: the folder {path.parent} does not exist. Make it first.")
        with staged_file(path) as staged:
            write(staged)
    except OSError as error:
        raise FileError(f"`{name}`: cannot write {path}: {error.strerror}") from None


def check_destinations(job: Job, model: Model) -> None:
    """Makes sure, before any training, that every result can be written."""
    options = job.options
    if options.export and not options.overwrite_source:
        destination(options.export, model, ", or add `overwrite_source=True`.")
    check_destination(job, "export", model.write, may_replace="model")
    for name in ("checkpoint", "save_adapter", "report", "log"):
        if path := getattr(options, name):
            as_folder = name == "save_adapter" and is_folder(model, path)
            check_destination(
                job, name, may_replace="resume" if name == "checkpoint" else "", as_folder=as_folder
            )
            destination(path, model)
    if not options.checkpoint and (options.checkpoint_every or options.resume is True):
        raise OptionError("`checkpoint_every`, and `resume` without a file, need `checkpoint`.")
    if isinstance(path := options.resume, Path) and not any(map(os.path.lexists, (path, previous(path)))):
        raise OptionError(f"`resume` {path} does not exist. Check the path.")


def check_adapter(job: Job, trainer: Trainer) -> None:
    if path := job.options.save_adapter:
        require_writable(trainer.engine.model, path, trainer.engine.state.weights)


def state_unsaved(job: Job, model: Model) -> None:
    if not job.options.pick("export", "save_adapter", "checkpoint"):
        suffix = path.suffix if (path := _source(job, model)).is_file() else ""
        job.fact("Not saved", "this run only measures", f"`export='tuned{suffix}'` writes the tuned model")


def _source(job: Job, model: Model) -> Path:
    given = job.options.model
    return given if isinstance(given, Path) else next(iter(model.file.paths), Path("model"))


class Judge(NamedTuple):
    """How the tuned model is compared with the original."""

    data: Dataset
    is_held_out: bool
    metrics: MetricList
    monitor: str | None  # The deciding score. None leaves it to the guard.
    before: Scores


class Delivery(NamedTuple):
    comparison: Comparison
    written: list[Path]
    not_written: str


def deliver(job: Job, trainer: Trainer, judge: Judge, faults: Sequence[str] = ()) -> Delivery:
    """Writes the tuned model and its adapter, unless they have `faults` or are worse on held-out data."""
    options, engine = job.options, trainer.engine
    written: list[Path] = []
    refused: list[tuple[Path, Comparison]] = []

    def note(label: str, path: Path, reason: str = "") -> None:
        written.append(path)
        job.fact(label, f"{path}, {size(path.stat().st_size)}" if path.is_file() else str(path), reason)

    def as_trained() -> Comparison:
        deciding = deciding_scores(engine.losses, judge.metrics, judge.monitor)
        after = trainer.evaluate(judge.data, metrics=judge.metrics)
        return Comparison(judge.before, after, deciding, engine.model.classes, faults)

    if options.checkpoint:
        hint = "`resume` with more `epochs` goes on from it" if options.epochs else ""
        job.fact("Checkpoint", str(options.checkpoint), hint)
    if faults and not options.force and (paths := options.pick("export", "save_adapter").values()):
        comparison = as_trained()
        return Delivery(comparison, [], _why_not([(path, comparison) for path in paths]))
    of_file = of_trainer = None
    if path := options.export:
        guard: dict[str, Any] = {"validation": judge.data, "metrics": judge.metrics, "monitor": judge.monitor}
        try:
            of_file = trainer.export(
                path, **options.pick("force", "overwrite_source"), **(guard if judge.is_held_out else {})
            )
            note("Exported", path, "opened again for the scores below" if of_file else "")
        except WorseModelError as error:
            refused.append((path, of_file := error.comparison))
    of_file = of_file and replace(of_file, other_faults=faults)
    if path := options.save_adapter:
        of_trainer = as_trained()
        if judge.is_held_out and of_trainer.is_worse and not options.force:
            refused.append((path, of_trainer))
        else:
            trainer.save_adapter(path)
            note("Adapter", path)
    return Delivery(of_file or of_trainer or as_trained(), written, _why_not(refused) if refused else "")


def _why_not(refused: Sequence[tuple[Path, Comparison]]) -> str:
    causes = " ".join(
        f"{path} was not written: on the held-out data it has {scores}." for path, scores in refused
    )
    advice = "Try a lower `learning_rate`, fewer layers with `trainable`, or more data"
    if any(scores.faults for _, scores in refused):
        advice = "Check the labels and the inputs' scaling, or give more data"
    return f"{causes} {advice}; `force=True` insists."


@contextmanager
def rescuing(job: Job, trainer: Trainer) -> Iterator[None]:
    """Keeps the steps so far if the block fails, also where the user asked for no checkpoint."""
    try:
        with Signals().watching():
            yield
    except BaseException as reason:
        if trainer.engine.state.updates and not job.is_rehearsal and (path := _rescue(job, trainer)):
            aim, more = "go on", ""
            if isinstance(reason, WorseModelError):
                aim, more = "write it anyway", f" `epochs={len(trainer.history) or 1}` `force=True`"
            elif isinstance(reason, NonFiniteError):
                aim, more = "go on past bad data", " `non_finite='skip'`"
            job.listener.on_section()
            # A note says that `fit` could not write its last checkpoint.
            label = "Saved earlier" if hasattr(reason, "__notes__") else "Saved"
            job.fact(label, f"to {aim}, add: `resume={str(path)!r}`{more}")
        raise


def _rescue(job: Job, trainer: Trainer) -> Path | None:
    if checkpoint := job.options.checkpoint:
        return checkpoint if checkpoint.is_file() else None
    beside = job.options.export or Path(_source(job, trainer.engine.model).absolute().name)
    names = (beside.with_name(f"{beside.stem}{f'-{number}' if number else ''}.ckpt") for number in count())
    path = next(name for name in names if not name.exists())
    try:
        with Signals().watching() as signals, signals:
            trainer.save_checkpoint(path)
    except Error as error:
        warn(f"the run so far could not be saved: {error}", stacklevel=2)
        return None
    return path


def _is_package(folder: Path) -> bool:
    from onert_train.formats.nnpackage.members import MANIFEST

    return (folder / MANIFEST).is_file()
