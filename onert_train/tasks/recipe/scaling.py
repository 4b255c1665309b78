"""Checks a model that does not say how its pixels are scaled against the usual scalings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onert_train.data import Dataset
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.rows import value_range
from onert_train.ir import Array
from onert_train.ir.errors import BudgetError, DataError, UnsupportedError
from onert_train.model.model import Model
from onert_train.tasks.recipe.probe import fit_head
from onert_train.training.answers import class_sample, is_clearly_better, matched_outputs, predictions

_SCALINGS = {
    "`scale=1/255`": Preprocessing(scale=1 / 255),
    "`scale=2/255` `offset=-1`": Preprocessing(scale=2 / 255, offset=-1),
    "`scale=1/255` `mean=(0.485, 0.456, 0.406)` `std=(0.229, 0.224, 0.225)`": Preprocessing(
        scale=1 / 255, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    ),
}


def require_scaling(model: Model, data: Dataset, runtime: Mapping[str, Any]) -> None:
    """Refuses raw pixels if a usual scaling suits the model clearly better. Only the application knows which."""
    x, layout = data.x[0], data.x[0].layout
    if (
        len(data.x) > 1
        or Preprocessing.parse(data.preprocessing).has_scaling
        or not (x.stored.dtype == np.uint8 and x.dtype.kind == "f" and layout)
        or data.class_numbers() is None
    ):
        return
    sample, labels = class_sample(data)

    def correct(scaling: Preprocessing) -> Array:
        scaled = Dataset(scaling.scaled([replace(sample.x[0], augment=())]), sample.y)
        head = fit_head(model, scaled, None, runtime) if model.added else None
        if head:
            return head.correct
        answers = predictions(model, scaled, runtime)
        if data.classes and not model.classes:  # A wrong scaling hides the order of its classes.
            return np.asarray(answers == matched_outputs(labels, answers, len(data.classes))[0][labels])
        return np.asarray(answers == labels)

    try:
        if value_range(x.stored)[1] <= 1 or not (raw := correct(Preprocessing())).size or raw.all():
            return
        tried = {
            options: correct(each)
            for options, each in _SCALINGS.items()
            if not each.mean or layout.channels == 3
        }
    except (UnsupportedError, BudgetError):
        return
    if any(is_clearly_better(each, raw) and each.mean() > 0.05 + raw.mean() for each in tried.values()):
        rows = [f"  {each.mean():4.0%}  {options}" for options, each in {**tried, "`scale=1`": raw}.items()]
        raise DataError(
            "the model does not say how its pixels are scaled, and it does poorly on 0 to 255. Give the scaling that "
            "your application uses. The usual ones get so many samples right:\n" + "\n".join(rows)
        )
