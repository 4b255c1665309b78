"""A node that is set up as `finetune` is, with the classes, preprocessing and rate that the server has settled."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from flwr.app import RecordDict

from onert_train.data.naming import ClassIndex, listed
from onert_train.federated.node import LOG, Node, answer, private
from onert_train.federated.request import Request
from onert_train.federated.terms import Refusal, Terms
from onert_train.ir.errors import DataError, Error, OptionError
from onert_train.ir.progress import showing
from onert_train.ir.text import printable
from onert_train.optimizers import as_optimizer
from onert_train.tasks import Fact, Job, Listener
from onert_train.tasks.finetune import prepare
from onert_train.tasks.job import facts, limit, optimizer, reading, setup
from onert_train.tasks.job.clock import Clock
from onert_train.tasks.job.options import FINETUNE, Options, names_in

RATE, AUGMENT = "learning_rate", "augment"  # The keys of `Terms.defaults`.
# A strategy runs the rounds, so nothing stops them early, resumes them or plots them.
_NOT_FOR_FLEETS = ("patience", "monitor", "report", "log", "checkpoint", "checkpoint_every", "resume")
_FOR_THE_SERVER = ("export", "save_adapter", "overwrite_source", *names_in("observers"))


def fleet_options(given: Mapping[str, Any], refused: Collection[str] = ()) -> Options:
    options = Options.parse(given, FINETUNE)
    for name in options.given:
        if name in _NOT_FOR_FLEETS:
            raise OptionError(
                f"`{name}` has no use in a fleet, whose rounds the strategy runs. Leave it out."
            )
        if name in refused:
            raise OptionError(f"`{name}` is for the server. Leave it out on the nodes.")
    return options


class TaskNode:
    """A device's part in `finetune_fleet`. It takes what `finetune` does, and its data may lack some classes.

    `epochs` and `time_limit` are for each round.
    """

    def __init__(self, model: Any, data: Any, **options: Any) -> None:
        self._options = fleet_options({"model": model, "data": data, **options}, _FOR_THE_SERVER)

    def answer(self, request: Request) -> RecordDict:
        if (terms := request.terms) is None:
            raise OptionError("a TaskNode needs the arrays of `finetune_fleet` or `get_arrays`, all of them")
        options = self._options
        if AUGMENT in terms.defaults:
            options = Options.parse({AUGMENT: terms.defaults[AUGMENT], **options.given}, FINETUNE)
        job = Job(
            options, _Logger(), is_node=True, classes=terms.classes, clock=Clock(options.time_limit or inf)
        )
        with private(), showing(False):
            return limit.keep(job, partial(_run, request, terms))


def _run(request: Request, terms: Terms, job: Job) -> RecordDict:
    model = setup.open_model(job)
    changes_head = job.options.new_head or job.options.add_classes
    classes = model.classes or (() if changes_head else tuple(terms.classes))
    try:
        task, model, train, held_out = prepare(
            job, replace(model, classes=classes, preprocessing=terms.adopted_by(model))
        )
    except DataError as error:
        if not _has_unknown_class(job, terms):
            raise
        LOG.error("%s", error)
        raise Refusal(
            f"the node's data has a class that is not among the server's: {listed(terms.classes)}. "
            "Give the server samples of every class"
        ) from None
    losses, options = task.losses(job, model, train), job.options
    if optimizer.is_given(options) or request.round is None:
        rule = optimizer.for_training(options, train.size, request.epochs or options.epochs or 1)[0]
    elif (rate := terms.defaults.get(RATE, request.rate)) is not None:
        rule = optimizer.make(options, rate)
    else:
        raise Refusal("the server chose no learning rate for Adam. Give the nodes `learning_rate`")
    trainer = setup.make_trainer(
        job,
        model,
        losses,
        request.optimizer(as_optimizer(rule)),
        **setup.runtime_keywords(job, model, losses),
    )
    facts.state_memory(job, trainer.plan)
    limit.commit(job)
    node = Node(trainer, train, held_out, metrics=[*options.metrics, *task.metrics(job, model)])
    fitting = {**options.pick("epochs", "cache"), "time_limit": job.clock.for_training()}
    try:
        reply = answer(node, request, task.name, **fitting)
    except Error as error:  # It has withheld what it must.
        raise Refusal(str(error)) from None
    limit.state_peak(job)
    return reply


def _has_unknown_class(job: Job, terms: Terms) -> bool:
    files, index = job.memo.get(reading.Files), ClassIndex(terms.classes)
    found = files.source.classes if files and terms.classes else ()
    return any(name not in index and not name.isdecimal() for name in found)


class _Logger(Listener):
    """Tells the node's own log how its data was understood."""

    def on_fact(self, fact: Fact) -> None:
        LOG.info("%s", printable(f"{fact.label:<11} {fact.text}"))

    def on_caution(self, text: str) -> None:
        LOG.warning("%s", printable(text))
