"""One device's work for one message: it checks the terms, and then trains for a round or evaluates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from logging import getLogger
from typing import Any

import numpy as np
from flwr.app import MetricRecord, RecordDict

from onert_train.federated import arrays
from onert_train.federated.request import Request
from onert_train.federated.terms import Refusal, Terms, peer_key
from onert_train.ir.errors import BudgetError, DataError, Error, OptionError
from onert_train.ir.text import printable, size
from onert_train.metrics.base import MetricList
from onert_train.training.trainer import Callback, Trainer

LOG = getLogger("flwr")
_DRIFT = 4 * 2**20  # What Flower holds differs from one message to the next.


@dataclass(frozen=True)
class Node:
    """What one device trains, and on what. `data` and `validation` are as `fit` takes them without `y`."""

    trainer: Trainer
    data: Any
    validation: Any = None
    _: KW_ONLY
    metrics: MetricList = ()
    callbacks: Sequence[Callback] = ()


@contextmanager
def private() -> Iterator[None]:
    """Keeps errors in the node's own log, since any of them may quote its data or its paths."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        LOG.error("%s", error, exc_info=not isinstance(error, Error))
        least = error.smallest_bytes if isinstance(error, BudgetError) else 0
        needs = f". It needs a bound on memory of {size(least + _DRIFT)}" if least else ""
        raise Refusal(
            f"the node failed with {type(error).__name__}, which its own log explains{needs}"
        ) from None


def answer_adjusted(node: Node, request: Request) -> RecordDict:
    """Answers with a second trainer, if the request needs another optimizer than the node's own."""
    engine, optimizer = node.trainer.engine, request.optimizer(node.trainer.optimizer)
    if optimizer is engine.optimizer:
        return answer(node, request)
    with engine.parked():
        other = copy(node.trainer)
        with private():
            other.engine = engine.rebuilt(optimizer=optimizer)
        reply = answer(replace(node, trainer=other), request)
        del other  # Its room goes back to the node's own trainer.
    return reply


def answer(node: Node, request: Request, task: str = "", **fitting: Any) -> RecordDict:
    """Makes the reply's content. `fitting` are keywords of `fit`."""
    trainer = node.trainer
    if request.round is None and node.validation is None:
        raise DataError("this node has no validation data. Give it some, or the strategy fraction_evaluate=0")
    arrays.require_names(trainer, request.arrays)
    agreed = _agree(node, request.terms, task) if request.terms else {}
    arrays.load(trainer, request.arrays)
    with private():
        # Quantized ranges do not travel, since a strategy's arithmetic would not leave them valid.
        trainer.engine.calibrate(node.data)
        if request.round is None:
            scores = trainer.evaluate(node.validation, metrics=node.metrics)
            return RecordDict({"metrics": _metrics("eval", scores, scores.samples, agreed)})
        last, samples = _train(
            node, request.round, {**fitting, "epochs": request.epochs or fitting.get("epochs", 1)}
        )
    if not trainer.engine.state.updates:
        raise OptionError(
            f"the round ended before the first update: the optimizer accumulates {trainer.optimizer.accumulate} "
            "batches. Lower `accumulate`, or raise `epochs`"
        )
    trainer.engine.factory.make_room()
    trained = arrays.record_of(trainer, request.arrays)
    return RecordDict({request.key: trained, "metrics": _metrics("train", last, samples, agreed)})


def _agree(node: Node, terms: Terms, task: str) -> dict[str, int]:
    """Checks the node against the server. Returns a metric for whatever only other nodes can contradict."""
    with private():
        own = replace(Terms.of(node.trainer, node.data), task=task)
    try:
        terms.require(own, "the node")
    except Refusal:
        LOG.error("%s", printable(f"This node has the classes {own.classes} and {own.preprocessing}"))
        raise
    if not (unstated := terms.left_open(own)):
        return {}
    LOG.info(
        "The server's model does not state this node's %s. If another node differs in that, Flower ends the run "
        'with "All MetricRecords must have the same keys"',
        printable(f"{unstated!s:.500}"),
    )
    return {peer_key(unstated): 1}


def _train(node: Node, number: int, fitting: Mapping[str, Any]) -> tuple[dict[str, float], int]:
    """Returns the last epoch's scores, and the number of samples."""
    engine, counter = node.trainer.engine, _SampleCounter()
    # Each round has a new trainer, which would otherwise shuffle, augment and drop out as the last one did.
    seed = engine.seed
    engine.seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
    try:
        history = node.trainer.fit(node.data, callbacks=[counter, *node.callbacks], progress=False, **fitting)
    finally:
        engine.seed = seed
    return {name: x[-1] for name, x in history.items() if name not in ("seconds", "skipped")}, counter.most


def _metrics(prefix: str, scores: Mapping[str, float], samples: int, more: Mapping[str, int]) -> MetricRecord:
    named = {f"{prefix}_{name}": float(x) for name, x in scores.items()}
    return MetricRecord({"num-examples": samples, **named, **more})


class _SampleCounter(Callback):
    """Counts the samples of the longest epoch, which an iterable tells in no other way."""

    most = _so_far = 0

    def on_step(self, trainer: Trainer, record: Mapping[str, float]) -> None:
        self._so_far += int(record["samples"])

    def on_epoch(self, trainer: Trainer, record: Mapping[str, float]) -> None:
        self.most, self._so_far = max(self.most, self._so_far), 0
