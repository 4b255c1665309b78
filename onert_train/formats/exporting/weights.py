"""Checks the weights that an exporter is given."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onert_train.formats.exporting.quantization import narrowed
from onert_train.ir import Array, TensorType
from onert_train.ir.errors import OptionError
from onert_train.ir.quantization import without_parameters


def checked_weights(weights: Mapping[str, Array], types: Mapping[str, TensorType]) -> dict[str, Array]:
    """Each weight as a dense array of the type that the model has for it."""
    checked = {}
    for name, weight in without_parameters(weights).items():
        if name not in types:
            raise OptionError(f"the model has no constant named {name!r}. Use the names of its weights.")
        array, expected = np.asarray(weight), types[name]
        if array.shape != expected.shape or not np.can_cast(array.dtype, expected.dtype, "same_kind"):
            raise OptionError(f"{name!r} is {expected} in the model, but was given as {TensorType.of(array)}")
        checked[name] = narrowed(array, expected.dtype)
    return checked
