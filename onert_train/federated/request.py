"""What the server asks of a node in one message."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, RecordDict

from onert_train.federated.proximal import Proximal
from onert_train.federated.terms import Terms
from onert_train.ir.arguments import whole_number
from onert_train.ir.errors import OptionError
from onert_train.optimizers import Optimizer
from onert_train.optimizers.settings import number

# Other keys may be meant for a mod, so only those that are surely meant for the trainer are refused.
_MISSPELT = {
    "lr": "learning-rate",
    "learning_rate": "learning-rate",
    "local-epochs": "epochs",
    "local_epochs": "epochs",
    "proximal_mu": "proximal-mu",
}
_OWN_STATE = "onert_train"


@dataclass(frozen=True)
class Request:
    key: str  # Of the arrays among the message's records.
    arrays: ArrayRecord
    terms: Terms | None
    round: int | None = None  # None asks for scores, and no training.
    epochs: int | None = None
    rate: float | None = None
    mu: float = 0

    @staticmethod
    def to_evaluate(content: RecordDict, context: Context) -> Request:
        return Request(*_arrays(content))

    @staticmethod
    def to_train(content: RecordDict, context: Context) -> Request:
        config = _config(content)
        return Request(
            *_arrays(content),
            _round(config, context),
            whole_number("epochs", config["epochs"], 1) if "epochs" in config else None,
            number("learning-rate", config["learning-rate"]) if "learning-rate" in config else None,
            number("proximal-mu", config.get("proximal-mu", 0)),
        )

    def optimizer(self, own: Optimizer) -> Optimizer:
        if self.rate is not None:
            own.learning_rate = self.rate
        return Proximal(own, self.mu) if self.mu else own


def _arrays(content: RecordDict) -> tuple[str, ArrayRecord, Terms | None]:
    if len(records := list(content.array_records.items())) != 1:
        raise OptionError(f"the message must hold one ArrayRecord, the weights, but holds {len(records)}")
    return *records[0], Terms.among(records[0][1])


def _config(content: RecordDict) -> dict[str, Any]:
    config = {key: value for record in content.config_records.values() for key, value in record.items()}
    for wrong, right in _MISSPELT.items():
        if wrong in config and right not in config:
            raise OptionError(f"the config has {wrong!r}, which the node does not read. Call it {right!r}")
    return config


def _round(config: Mapping[str, Any], context: Context) -> int:
    """Returns the strategy's round number or, if it sends none, the node's own count."""
    own = context.state.config_records.setdefault(_OWN_STATE, ConfigRecord({"rounds": 0}))
    own["rounds"] = count = whole_number("rounds", own["rounds"], 0) + 1
    return whole_number("server-round", config.get("server-round", count), 0)
