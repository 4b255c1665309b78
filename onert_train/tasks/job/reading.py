"""The standard readers' way from a job's data to training and held-out samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, cast

import numpy as np

from onert_train.data import Dataset, SampleView
from onert_train.data.dataset import assemble, assemble_like
from onert_train.data.kinds import Split
from onert_train.data.source import Reading, open_source
from onert_train.data.split import digests
from onert_train.ir.errors import DataError, OptionError
from onert_train.ir.text import count
from onert_train.model.model import Model
from onert_train.tasks.job.facts import shown_type, state_cautions, state_inputs
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import TABLE
from onert_train.training.checkpoints.provenance import was_trained_on

_DEFAULT_SPLIT = 0.1


class Files:
    """A job's data, read or listed once. The model may get another head before it is matched to it."""

    def __init__(self, job: Job, model: Model) -> None:
        data, labels = job.options.data, job.options.labels
        if isinstance(data, np.ndarray | list) and (labels is not None or job.purpose == "predict"):
            data, labels = (data, labels), None
        self.source = source = open_source(
            data,
            model,
            _reading(job),
            labels=labels,
            has_labels=job.purpose != "predict",
            prefers_held_out=job.purpose == "evaluate",
        )
        self.assembled = cache(lambda model: assemble(source.main, model, source.preprocessing))


def _reading(job: Job) -> Reading:
    return cast(Reading, job.options.pick(*(name for name in Reading.__annotations__ if name in TABLE)))


def head_classes(job: Job, model: Model) -> Sequence[str]:
    """Returns the classes that a new or widened head must have."""
    return job.classes or job.once(Files, model).source.classes


def read(job: Job, model: Model) -> Dataset:
    """Matches the job's data to the model, and states how its inputs and labels were understood."""
    opened = job.once(Files, model)
    (data, inputs), main = opened.assembled(model), opened.source.main
    state_inputs(job, inputs, model)
    for labels in () if data.fields else main.labels():
        if main.kind == "sample" or (job.options.labels is not None and not labels.names):
            job.fact("Labels", f"{labels.origin}: {shown_type(labels.stored.dtype, labels.stored.shape)}")
        elif main.kind == "file" and labels.origin == data.x[0].origin:
            job.fact("Labels", "the folders' names")
        elif labels.stored.shape[1:]:
            kind = "classes, each 0 or 1" if labels.headings else "numbers"
            job.fact("Labels", f"{labels.origin}: {labels.stored.shape[1]:,} {kind}")
        else:
            job.fact("Labels", f"{labels.origin}: a column of {'names' if labels.names else 'numbers'}")
    return data


def read_held_out(
    job: Job, model: Model, train: Dataset, adapt: Callable[[Split], Split] = lambda part: part
) -> Dataset | None:
    """Reads `validation`, or else the held-out part that came with the data, as the training data was read."""
    part, reason = job.once(Files, model).source.held_out, "found with the data; `validation` changes it"
    if job.options.validation is not None:
        like, reading = replace(model, preprocessing=train.preprocessing), _reading(job)
        if "columns" in train.preprocessing:  # A position may mean another column here, so names take over.
            reading["label_column"] = reading["ignore_columns"] = None
        part, reason = open_source(job.options.validation, like, reading, prefers_held_out=True).main, ""
    if part is None:
        return None
    validation, inputs = assemble_like(train, adapt(part), model)
    job.fact("Validation", f"{validation.x[0].origin}: {count(validation.size, 'sample')}", reason)
    state_cautions(job, inputs)
    _state_mixed_types(job, train, validation)
    return validation


def dataset(
    x: Any, y: Any, classes: Sequence[str] = (), preprocessing: Mapping[str, Any] | None = None
) -> Dataset:
    """Wraps arrays, or lists of them, that are as the model and the loss take them. For a task's own reader."""

    def views(arrays: Any, role: str) -> list[SampleView]:
        each = map(np.asarray, arrays if isinstance(arrays, list | tuple) else [arrays])
        return [SampleView(array, f"the {role}", array.dtype, array.shape[1:]) for array in each]

    data = Dataset(views(x, "inputs"), views(y, "labels"))
    if len(sizes := {len(each) for each in data.x + data.y}) != 1:
        raise DataError(f"inputs and labels must pair up one to one, but have {sorted(sizes)} samples.")
    data.classes, data.preprocessing = tuple(classes), dict(preprocessing or {})
    return data


def split(job: Job, data: Dataset) -> tuple[Dataset, Dataset | None]:
    """Holds out a part of the data, as far as it has samples to spare."""
    options, fraction = job.options, job.options.validation_split
    numbers, seed, in_order = data.class_numbers(), options.seed, options.split_in_order
    if fraction is None and numbers is not None and len(np.unique(numbers)) == data.size:
        job.fact("Validation", "none", "each class has only one sample")
        return data, None
    if fraction == 0:
        job.fact("Validation", "none")
        return data, None
    try:
        train, held = data.split(fraction or _DEFAULT_SPLIT, seed, in_order=in_order)
    except OptionError as error:
        if fraction is not None:
            raise
        job.fact("Validation", "none")
        job.caution(f"The result cannot be checked: {error}")
        return data, None
    resumed = options.checkpoint if options.resume is True else options.resume
    if resumed and (seen := was_trained_on(resumed, held.x)).any() and 2 * seen.sum() < held.size:
        # The ends of recordings shift as data is added. More than that is another split, which `fit` refuses.
        rows = np.arange(len(data.x[0].stored)) if data.x[0].rows is None else data.x[0].rows
        is_held = np.isin(rows, np.asarray(held.x[0].rows)[~seen])
        train, held = data.apart_from(is_held), held.subset(np.flatnonzero(~seen))
    how = "from the end" if in_order else "at random"
    kept = (
        "in whole groups"
        if data.groups is not None
        else "with their copies"
        if in_order
        else "with their neighbours"
    )
    job.fact(
        "Validation",
        f"{count(held.size, 'sample')} {how}, {kept}, leaving {train.size:,} to train on",
        "" if fraction else "the data has no test set; `validation_split` changes it",
    )
    return train, held


def without_copies(job: Job, validation: Dataset, train: Dataset) -> Dataset:
    """Leaves out the held-out samples that are trained on too, since they would flatter the scores."""
    is_copy = np.isin(digests(validation.x), digests(train.x))
    if is_copy.all():
        job.caution("All of them are in the training data too, so their scores say nothing of new samples.")
    elif is_copy.any():
        job.caution(f"{np.count_nonzero(is_copy):,} of them are in the training data too, and are left out.")
        return validation.subset(np.flatnonzero(~is_copy))
    return validation


def _state_mixed_types(job: Job, train: Dataset, validation: Dataset) -> None:
    """Points out floats beside integers, which have often been scaled already."""
    for ours, theirs in zip(train.x, validation.x, strict=True):
        if (ours.stored.dtype.kind == "f") != (theirs.stored.dtype.kind == "f"):
            types = (f"{x.origin} is {x.stored.dtype.name}" for x in (theirs, ours))
            job.caution(f"{' and '.join(types)}. Check that their values have the same range.")
