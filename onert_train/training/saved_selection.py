"""Finds which weights a checkpoint's run trained, since the rules that select them change between releases."""

from __future__ import annotations

from pathlib import Path

from onert_train.formats.c_state import is_c_state
from onert_train.formats.checkpoint import saved_weights
from onert_train.ir.model import Model
from onert_train.training.onert_files import is_onert_checkpoint, trained_by_onert
from onert_train.training.selection import Trainable, list_weights
from onert_train.training.state import State


def saved_selection(model: Model, trainable: Trainable, state: State, path: Path) -> list[str]:
    """Returns the checkpoint's weights, if they are not the trainer's and `trainable` leaves the choice open."""
    if is_c_state(path):
        return []
    ours, is_onerts = set(state.weights), is_onert_checkpoint(path)
    saved, is_old = (trained_by_onert(model, path), True) if is_onerts else saved_weights(path)
    if saved == ours:
        return []
    weights = {x.name: x for x in list_weights(model)}
    kernels = {name for name, x in weights.items() if x.kind == "kernel" and not x.frozen_because}
    if is_onerts and not (saved & kernels and saved >= ours & kernels):
        saved |= ours  # It holds every layer, so those that its run froze can train now.
    # Statistics and scales are saved beside the weights.
    statistics = state.constants().keys() - ours
    statistics |= {name for name, x in weights.items() if x.kind == "statistic"} - ours
    saved = (saved & weights.keys()) - statistics
    selectors = list(trainable) if isinstance(trainable, list | tuple) else [trainable]
    # A group such as "last:4" holds the layers that it did in release 0.1.0, but perhaps other constants of theirs.
    is_group = all(isinstance(x, int | str) and x not in weights for x in selectors)
    has_same_layers = bool(saved & ours & kernels) and kernels.isdisjoint(saved ^ ours)
    if not (selectors == ["auto"] or (is_old and (selectors == ["all"] or (is_group and has_same_layers)))):
        return []
    return [] if saved == ours else [name for name in weights if name in saved]
