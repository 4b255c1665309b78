"""onert's training settings: checked, printed, and to and from Circle+ metadata."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TypeVar

import numpy as np

from onert_train.compat.records import (
    loss,
    loss_reduction,
    lossinfo,
    optimizer,
    spoken,
    trainable_ops,
    traininfo,
)
from onert_train.formats.onert.circle_plus import TrainingInfo, read_training_info
from onert_train.ir.arguments import whole_number
from onert_train.ir.errors import OptionError
from onert_train.model.model import Model

Code = TypeVar("Code", loss, loss_reduction, optimizer)

_FLOAT32 = np.finfo(np.float32)


def stored_settings(model: Model) -> traininfo:
    """Reads the Circle+ settings. A model without any gives zeros and UNDEFINED."""
    if (stored := read_training_info(model)) is None:
        return traininfo(0.0, 0, lossinfo(), optimizer.UNDEFINED, 0)
    count, total = len(stored.trainable_ops), len(model.layers)
    if stored.trainable_ops != tuple(range(total - count, total)):
        count = trainable_ops.INCORRECT_STATE
    # Labels are one-hot here, and on those the sparse loss is the categorical one.
    kind = loss.MEAN_SQUARED_ERROR if stored.loss == "mse" else loss.CATEGORICAL_CROSSENTROPY
    reduction = loss_reduction.SUM if stored.reduction == "sum" else loss_reduction.SUM_OVER_BATCH_SIZE
    return traininfo(
        float(np.float32(stored.learning_rate)),
        stored.batch_size,
        lossinfo(kind, reduction),
        optimizer[stored.optimizer.upper()],
        int(trainable_ops.ALL if count == total else count),
    )


def checked(info: traininfo, model: Model) -> traininfo:
    """Returns a checked copy, with the learning rate rounded to float32 as onert holds it."""
    if not isinstance(info, traininfo):
        raise OptionError(f"expected a traininfo, but was given {info!r}")
    rate, count = info.learning_rate, info.num_of_trainable_ops
    if not isinstance(rate, Real) or not float(_FLOAT32.tiny) <= float(rate) <= float(_FLOAT32.max):
        raise OptionError(f"learning_rate must be a number above 0, but is {rate!r}")
    # -2 stands for the file's own set, where that is not the last operators.
    is_stored = (
        count == trainable_ops.INCORRECT_STATE and count == stored_settings(model).num_of_trainable_ops
    )
    return traininfo(
        float(np.float32(rate)),
        whole_number("batch_size", info.batch_size, 1),
        lossinfo(
            _defined(loss, info.loss_info.loss), _defined(loss_reduction, info.loss_info.reduction_type)
        ),
        _defined(optimizer, info.opt),
        int(count) if is_stored else whole_number("num_of_trainable_ops", count, -1, len(model.layers)),
    )


def _defined(codes: type[Code], given: int) -> Code:
    choices = [code for code in codes if code]
    if given not in choices:
        raise OptionError(f"the {codes.__name__} must be {' or '.join(map(str, choices))}, but is {given}")
    return codes(given)


def resolved(info: traininfo, model: Model, constants: Mapping[str, float]) -> TrainingInfo:
    """Spells out the trainable operators of checked settings. Adam's constants default to the file's."""
    stored, total, count = read_training_info(model), len(model.layers), info.num_of_trainable_ops
    positions: Sequence[int] = range(0 if count == trainable_ops.ALL else total - count, total)
    if stored and count == trainable_ops.INCORRECT_STATE:
        positions = stored.trainable_ops
    defaults = stored or TrainingInfo
    return TrainingInfo(
        "adam" if info.opt == optimizer.ADAM else "sgd",
        info.learning_rate,
        "mse" if info.loss_info.loss == loss.MEAN_SQUARED_ERROR else "categorical_crossentropy",
        "sum" if info.loss_info.reduction_type == loss_reduction.SUM else "mean",
        info.batch_size,
        tuple(positions),
        version=defaults.version,
        beta1=constants.get("beta1", defaults.beta1),
        beta2=constants.get("beta2", defaults.beta2),
        epsilon=constants.get("epsilon", defaults.epsilon),
    )


def parameter_block(info: traininfo, rate: str, loss_name: str, optimizer_name: str, width: int) -> str:
    rows = {
        "learning_rate": rate,
        "batch_size": info.batch_size,
        "loss_info": f"{{loss = {loss_name}, reduction = {spoken(info.loss_info.reduction_type)}}}",
        "optimizer": optimizer_name,
        "num_of_trainable_ops": info.num_of_trainable_ops,
    }
    lines = (f"- {name.ljust(width)} = {value}" for name, value in rows.items())
    return "\n".join(["== training parameter ==", *lines, "=" * 24])
