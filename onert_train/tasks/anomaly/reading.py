"""Reads data that may have labels, and marks the samples that are not normal."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from onert_train.data import Dataset, SampleView
from onert_train.data.classes import Labels
from onert_train.data.dataset import scaled_inputs
from onert_train.data.kinds import Inputs, NoLabelError, Split
from onert_train.data.matching import lost_levels, sized_for, tensor_specs
from onert_train.data.naming import ClassIndex, listed, words_in
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.source import Source
from onert_train.ir import FLOAT32, Array
from onert_train.ir.errors import DataError, OptionError
from onert_train.ir.text import count
from onert_train.model.model import Model
from onert_train.tasks.job.facts import state_inputs
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.reading import Files

_NORMAL = {"normal", "ok", "okay", "good", "healthy", "nominal", "benign", "inlier", "pass", "baseline"}


def opened(job: Job, model: Model) -> Source:
    """Opens the data with its labels, or without if it has none."""
    try:
        source = job.once(Files, model).source
        is_named = job.options.normal_label or any(map(is_normal_name, source.classes))
        if is_named or not any(each.are_file_names for each in source.main.labels()):
            return source
        del job.memo[Files]
    except NoLabelError:
        if job.options.labels is not None:
            raise
    data = job.options.data
    # Without labels a folder is read whole, and its test part may be abnormal.
    if job.purpose == "train" and isinstance(data, Path) and (data / "train").is_dir():
        data = data / "train"
    return Files(replace(job, options=replace(job.options, data=data), purpose="predict"), model).source


def is_normal_name(name: str) -> bool:
    return re.sub(r"[\W\d_]+$", "", " ".join(words_in(name))) in _NORMAL


def real_inputs(split: Split, model: Model, asked: Preprocessing) -> Inputs:
    """Reads the inputs as the real values that the output is compared with."""
    inputs = scaled_inputs(split, model, asked)
    [x], [tensor] = inputs.x, tensor_specs(sized_for(model, [inputs.x[0].shape]), "x")
    if tensor.quantization and tensor.is_quantized(x.dtype):
        scale, zero = tensor.quantization.scale.item(), tensor.quantization.zero_point.item()
        x = replace(x, scale=scale, offset=-zero * scale)
    return inputs._replace(x=[replace(x, dtype=tensor.dtype)])


def marked(job: Job, split: Split, model: Model, asked: Preprocessing) -> Dataset:
    """Returns all the samples, with a target of 1 for the abnormal ones."""
    inputs = real_inputs(split, model, asked)
    if fault := lost_levels(inputs.x, inputs.preprocessing, model):
        raise OptionError(fault)
    state_inputs(job, inputs, model)
    [x], normal = inputs.x, list[str]()
    is_abnormal = np.zeros(len(x), bool)
    for labels in split.labels():
        # Arrays (x, x) are how other tools train an autoencoder.
        if labels.stored.shape == x.stored.shape and labels.stored.shape[1:]:
            continue
        if not labels.classes or labels.stored.shape not in ((len(x),), (len(x), 1)):
            raise DataError(
                f"the labels in {labels.origin} must give each of the {len(x):,} samples one class, such as normal "
                "or abnormal. Correct them, or leave them out."
            )
        normal = _normal_classes(job, model, labels)
        is_abnormal = ~np.isin(labels.classes, normal)[labels.codes()]
        found = f"{count(int((~is_abnormal).sum()), 'normal sample')} and {is_abnormal.sum():,} abnormal"
        reason = f"normal is {listed(normal)}; `normal_label` changes it" if normal else ""
        job.fact("Labels", f"{labels.origin}: {found}", reason)
    data = Dataset([x], [SampleView(is_abnormal, x.origin, FLOAT32, ())])
    data.fields, data.groups = ("is_abnormal",), inputs.groups
    data.preprocessing = inputs.preprocessing.as_json() | ({"normal_label": normal} if normal else {})
    return data


def abnormal(data: Dataset) -> Array:
    return np.asarray(data.y[0][:] == 1)


def _normal_classes(job: Job, model: Model, labels: Labels) -> list[str]:
    classes, given, saved = labels.classes, job.options.normal_label, model.preprocessing.get("normal_label")
    index = ClassIndex([str(name) for name in given or (saved if isinstance(saved, list) else ())])
    if found := [name for name in classes if name in index]:
        return found
    if given and job.purpose == "train":
        raise DataError(f"`normal_label` is {listed(given)}, but {labels.origin} has only {listed(classes)}.")
    if given:
        return []
    if found := [name for name in classes if is_normal_name(name)]:
        return found
    if saved and len(classes) == 1 and job.purpose != "train":
        return []
    if len(classes) == 1:
        return list(classes)
    # 0 is normal by custom, but some data sets have it the other way round.
    is_flag = [name.lower() for name in classes] in (["0", "1"], ["false", "true"])
    if is_flag and labels.codes().mean() < 0.5:
        return [classes[0]]
    raise DataError(
        f"cannot tell which of the labels in {labels.origin} mean normal: {listed(classes)}. "
        "Name them with `normal_label`."
    )
