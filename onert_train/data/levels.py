"""Notices a scaling that does not suit a quantized input's range."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onert_train.data.matching import tensor_specs
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.view import SampleView
from onert_train.ir.errors import OptionError
from onert_train.model.model import Model

_SAMPLES = 16
_VALUES = 1 << 16
_FEW_LEVELS = 8


def lost_levels(x: Sequence[SampleView], used: Preprocessing, model: Model) -> str | None:
    """Describes the fault, if the scaled samples fall on a few of an input's levels or mostly beyond them."""
    for samples, tensor in zip(x, tensor_specs(model, "x"), strict=True):
        quantization = tensor.quantization
        if not (used.has_scaling and quantization and samples.dtype.kind == "f" and len(samples)):
            continue
        values = samples[:: -(-len(samples) // _SAMPLES)].ravel()
        values = np.unique(values[:: len(values) // _VALUES | 1])
        values = values[np.isfinite(values)]
        if quantization.scale.size != 1 or len(values) < 2 * _FEW_LEVELS:
            continue
        low, high = (bound.item() for bound in quantization.bounds)
        levels = len(np.unique(quantization.stored(values)))
        beyond = np.mean((values < low) | (values > high))
        if levels <= _FEW_LEVELS or beyond > 0.5:
            effect = f"{levels} level(s) remain" if levels <= _FEW_LEVELS else f"{beyond:.0%} are clipped"
            return (
                f"the model's input is quantized from {low:.4g} to {high:.4g}, but the scaling gives values from "
                f"{values[0]:.4g} to {values[-1]:.4g}, of which {effect}. Give a --scale and --offset that fill "
                "that range. Images fill it by themselves if no scaling is given or saved."
            )
    return None


def require_levels(x: Sequence[SampleView], used: Preprocessing, model: Model) -> None:
    if fault := lost_levels(x, used, model):
        raise OptionError(fault)
