"""Answers Flower's messages, to train for a round or to evaluate, and converts the weights in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import KW_ONLY, dataclass
from functools import partial
from logging import getLogger
from typing import Any

import flwr.app
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from flwr.common.constant import ErrorCode

from onert_train.federated.proximal import Proximal
from onert_train.ir.arguments import whole_number
from onert_train.ir.errors import DataError, Error, FileError, NonFiniteError, OptionError
from onert_train.optimizers.settings import number
from onert_train.training.trainer import Callback, Trainer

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
class Node:
    """What one device trains, and on what. `data` and `validation` are as `fit` takes them without `y`."""

    trainer: Trainer
    data: Any
    validation: Any = None
    _: KW_ONLY
    metrics: Sequence[str] = ()
    callbacks: Sequence[Callback] = ()


def client_app(make_node: Callable[[Context], Node], *, mods: Sequence[Mod] = ()) -> ClientApp:
    """Makes an app that trains and evaluates. `make_node` is called for each message."""
    if not callable(make_node):
        raise OptionError(
            f"client_app takes a function from Flower's Context to a Node, not a {type(make_node).__name__}"
        )
    app = ClientApp(mods=list(mods))
    app.train()(partial(_reply, _train, make_node))
    app.evaluate()(partial(_reply, _evaluate, make_node))
    return app


def _reply(
    work: Callable[[Node, RecordDict, Context], RecordDict],
    make_node: Callable[[Context], Node],
    message: Message,
    context: Context,
) -> Message:
    try:
        with _private():
            node = make_node(context)
        if not (isinstance(node, Node) and isinstance(node.trainer, Trainer)):
            raise OptionError("the function that was given to client_app must return Node(trainer, data)")
        return Message(work(node, message.content, context), reply_to=message)
    except Error as error:
        getLogger("flwr").error("%s", error)
        return Message(flwr.app.Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message)


@contextmanager
def _private() -> Iterator[None]:
    """Keeps errors that quote the node's data and paths in the node's own log."""
    try:
        yield
    except (DataError, FileError, NonFiniteError) as error:
        getLogger("flwr").error("%s", error)
        raise Error(f"the node failed with a {type(error).__name__}, which its own log explains") from None


def _train(node: Node, content: RecordDict, context: Context) -> RecordDict:
    trainer, config, (key, arrays) = node.trainer, _config(content), _arrays(content)
    epochs = whole_number("epochs", config.get("epochs", 1), 1)
    if "learning-rate" in config:
        trainer.optimizer.learning_rate = number("learning-rate", config["learning-rate"])
    if mu := number("proximal-mu", config.get("proximal-mu", 0)):
        trainer = copy(trainer)
        trainer.engine = trainer.engine.rebuilt(optimizer=Proximal(trainer.optimizer, mu))
    _load(trainer, arrays, node.data)
    # Each round has a new trainer, which would otherwise shuffle, augment and drop out as the last one did.
    seed, counter = trainer.engine.seed, _SampleCounter()
    trainer.engine.seed = int(np.random.SeedSequence([seed, _round(config, context)]).generate_state(1)[0])
    try:
        with _private():
            history = trainer.fit(
                node.data, epochs=epochs, callbacks=[counter, *node.callbacks], progress=False
            )
    finally:
        trainer.engine.seed = seed
    if not trainer.engine.state.updates:
        raise OptionError(
            f"the round ended before the first update: the optimizer accumulates {trainer.optimizer.accumulate} "
            "batches. Lower `accumulate`, or raise `epochs`"
        )
    scores = {name: values[-1] for name, values in history.items() if name not in ("seconds", "skipped")}
    trained = get_arrays(trainer)
    # FedAvgM and QFedAvg pair the arrays by position.
    ordered = ArrayRecord({name: trained[name] for name in arrays})
    return RecordDict({key: ordered, "metrics": _metrics("train", scores, counter.most)})


def _evaluate(node: Node, content: RecordDict, context: Context) -> RecordDict:
    if node.validation is None:
        raise DataError(
            "this node has no validation data. Give its Node some, or the strategy fraction_evaluate=0"
        )
    _load(node.trainer, _arrays(content)[1], node.data)
    with _private():
        scores = node.trainer.evaluate(node.validation, metrics=node.metrics)
    return RecordDict({"metrics": _metrics("eval", scores, scores.samples)})


def _load(trainer: Trainer, arrays: ArrayRecord, data: Any) -> None:
    set_arrays(trainer, arrays)
    # Quantized ranges do not travel, since a strategy's arithmetic would not leave them valid.
    with _private():
        trainer.engine.calibrate(data)


def _arrays(content: RecordDict) -> tuple[str, ArrayRecord]:
    if len(records := list(content.array_records.items())) != 1:
        raise OptionError(f"the message must hold one ArrayRecord, the weights, but holds {len(records)}")
    return records[0]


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


def _metrics(prefix: str, scores: Mapping[str, float], samples: int) -> MetricRecord:
    return MetricRecord(
        {"num-examples": samples, **{f"{prefix}_{name}": float(x) for name, x in scores.items()}}
    )


class _SampleCounter(Callback):
    """Counts the samples of the longest epoch, which an iterable tells in no other way."""

    most = _so_far = 0

    def on_step(self, trainer: Trainer, record: Mapping[str, float]) -> None:
        self._so_far += int(record["samples"])

    def on_epoch(self, trainer: Trainer, record: Mapping[str, float]) -> None:
        self.most, self._so_far = max(self.most, self._so_far), 0


def get_arrays(trainer: Trainer) -> ArrayRecord:
    """Returns the trainable weights by name and, with batch_norm="update", the running statistics."""
    with trainer.engine.lock:
        return ArrayRecord({name: Array(array) for name, array in trainer.engine.state.constants().items()})


def set_arrays(trainer: Trainer, arrays: ArrayRecord) -> None:
    """Sets the trainer's weights. All that `get_arrays` gives must be there."""
    if not isinstance(arrays, ArrayRecord):
        raise OptionError(
            f"expected Flower's ArrayRecord, such as a strategy's `result.arrays`, not a {type(arrays).__name__}"
        )
    if not arrays:
        raise OptionError(
            "there are no arrays. A strategy ends with none if no node has ever replied with weights; "
            "its log has the nodes' errors"
        )
    with trainer.engine.lock:
        if missing := [name for name in trainer.engine.state.constants() if name not in arrays]:
            raise OptionError(
                f"the arrays lack the weight {missing[0]!r}, and hold {next(iter(arrays))!r} first. "
                "Give the server and the nodes the same model, `trainable` and `batch_norm`"
            )
        weights = {}
        for name, array in arrays.items():
            try:
                weights[name] = array.numpy()
            except (TypeError, ValueError, EOFError) as error:
                raise OptionError(
                    f"the array {name!r} cannot be read ({error}). Make it from NumPy's"
                ) from None
        trainer.set_weights(weights)
