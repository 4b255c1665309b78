"""Converts between a trainer's weights and Flower's records, which carry the terms beside them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from flwr.app import Array, ArrayRecord

from onert_train.federated.terms import PREFIX, Terms
from onert_train.files.pages import evict_pages
from onert_train.ir import FLOAT32
from onert_train.ir.errors import OptionError
from onert_train.training.trainer import Trainer

_ADVICE = "Give the server and the nodes the same model, `trainable` and `batch_norm`"


def get_arrays(trainer: Trainer) -> ArrayRecord:
    """Returns the trainable weights by name and, with batch_norm="update", the running statistics.

    The name of a last, empty array states the frozen weights, classes and preprocessing that nodes must have.
    """
    return with_terms(trainer, Terms.of(trainer))


def with_terms(trainer: Trainer, terms: Terms) -> ArrayRecord:
    return record_of(trainer, [*trainer.engine.state.constants(), terms.name])


def record_of(trainer: Trainer, names: Iterable[str]) -> ArrayRecord:
    """Keeps the order of the names, since some strategies pair arrays by position."""
    record = ArrayRecord()
    with trainer.engine.lock:
        weights = trainer.engine.state.constants()
        for name in names:
            record[name] = Array(x := np.zeros(0, FLOAT32) if name.startswith(PREFIX) else weights[name])
            evict_pages([x])
    return record


def set_arrays(trainer: Trainer, arrays: ArrayRecord) -> None:
    """Sets the trainer's weights. All that `get_arrays` gives must be there, and be meant for this model."""
    require_names(trainer, arrays)
    if terms := Terms.among(arrays):
        terms.require(Terms.of(trainer), "this trainer")
    load(trainer, arrays)


def require_names(trainer: Trainer, arrays: ArrayRecord) -> None:
    if not isinstance(arrays, ArrayRecord):
        raise OptionError(
            f"expected Flower's ArrayRecord, such as a strategy's `result.arrays`, not a {type(arrays).__name__}"
        )
    if not (names := _weights_among(arrays)):
        raise OptionError(
            "there are no arrays. A strategy ends with none if no node has ever replied with weights; "
            "its log has the nodes' errors"
        )
    own = trainer.engine.state.constants()
    if missing := [name for name in own if name not in arrays]:
        raise OptionError(
            f"the arrays lack the weight {missing[0]!r}, and hold {names[0]!r} first. {_ADVICE}"
        )
    if unknown := [name for name in names if name not in own]:
        raise OptionError(f"the trainer does not train the arrays' weight {unknown[0]!r}. {_ADVICE}")


def load(trainer: Trainer, arrays: ArrayRecord) -> None:
    weights = {}
    for name in _weights_among(arrays):
        try:
            weights[name] = arrays[name].numpy()
        except (TypeError, ValueError, EOFError) as error:
            raise OptionError(f"the array {name!r} cannot be read ({error}). Make it from NumPy's") from None
        if (
            weights[name].dtype == np.float64
        ):  # As FedAdam leaves them. All of them so would take twice the room.
            with np.errstate(over="ignore"):
                weights[name] = weights[name].astype(FLOAT32)
    trainer.set_weights(weights)


def _weights_among(arrays: ArrayRecord) -> list[str]:
    return [name for name in arrays if not name.startswith(PREFIX)]
