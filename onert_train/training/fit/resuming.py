"""Decides where a run starts: in the middle of an interrupted epoch, after it, or afresh."""

from __future__ import annotations

from dataclasses import replace
from warnings import warn

from onert_train.formats.state.checkpoint import Progress
from onert_train.training.checkpoints.provenance import RunData
from onert_train.training.engine import Engine
from onert_train.training.loading.loaders import DataLoader
from onert_train.training.state import TrainState

NOT_THE_SAME = "the run goes on, but not as an unbroken one would"


def begin_run(engine: Engine, data: DataLoader, given: RunData, is_resumed: bool, shuffles: bool) -> Progress:
    """Gives the state its progress. An epoch that was cut short goes on, if its samples come in the same order."""
    state = engine.state
    if is_resumed and (part := _changed_data(state, given)):
        warn(
            f"the {part} data has changed since the checkpoint, so a new run starts from its weights",
            stacklevel=4,
        )
        state.restore_best()
        state.adopt({}, None, 0)  # A schedule that has run out would learn nothing.
    order = {"data": data.fingerprint, "shuffling": str(shuffles)}
    old, new = state.progress, Progress(engine.seed, {**order, **_settings(engine)})
    if old is not None:
        if data.size is None and is_resumed:
            new.settings["data"] = old.settings.get("data", "")  # An iterable's first batch will tell.
        changed = [name for name, value in new.settings.items() if old.settings.get(name, value) != value]
        goes_on = old.seed == engine.seed and order.keys().isdisjoint(changed)
        goes_on &= not given.is_other_data(state.provenance, old)
        if changed and is_resumed:
            again = "" if goes_on or not old.position else f". Epoch {state.epochs + 1} starts again"
            warn(f"{NOT_THE_SAME}, since these have changed: {', '.join(changed)}{again}", stacklevel=4)
        new = replace(old, settings=new.settings) if goes_on else new
        new.history, new.has_ended = (old.history, old.has_ended) if is_resumed else ([], False)
    state.progress = new
    return new


def _changed_data(state: TrainState, given: RunData) -> str | None:
    if given.is_other_data(state.provenance, state.progress):
        return "training"
    # The best epoch's score cannot be compared with scores on other samples.
    is_comparable = state.best is None or state.provenance.validation in ("", given.validation.whole)
    return None if is_comparable else "validation"


def _settings(engine: Engine) -> dict[str, str]:
    """Lists what a resumed run must share with the first to give the same bits. Checkpoints store these keys."""
    target, numbers = engine.factory.target, vars(engine.optimizer).items()
    return {
        "batch size": str(engine.batch_size),
        "optimizer's settings": ", ".join(f"{name} {x}" for name, x in numbers if isinstance(x, int | float)),
        **engine.choices,
        "threads": str(target.threads),
        "backends": ", ".join(target.backends),
        "memory budget": str(target.memory_budget)
        if target.memory_limit is None
        else f"what a limit of {target.memory_limit.nbytes} leaves",
    }
