"""Finds which weights a checkpoint's run trained, since the rules that select them change between releases."""

from __future__ import annotations

from collections import defaultdict
from itertools import combinations, islice
from math import prod
from pathlib import Path

import numpy as np

from onert_train.adapt.selectors import Trainable, list_weights
from onert_train.formats.state.c_state import StateLayout, is_c_state, read_c_state
from onert_train.formats.state.checkpoint import saved_weights
from onert_train.training.checkpoints.manager import Checkpoints
from onert_train.training.checkpoints.onert_files import is_onert_checkpoint, trained_by_onert
from onert_train.training.state import TrainState

_MOST_GUESSES = 4096


def saved_selection(
    checkpoints: Checkpoints, trainable: Trainable, state: TrainState, path: Path
) -> list[str]:
    """Returns the checkpoint's weights, if they are not the trainer's and `trainable` leaves the choice open."""
    model, ours, is_old = checkpoints.model, set(state.weights), True
    if is_onerts := is_onert_checkpoint(path):
        saved = trained_by_onert(model, path)
    elif is_c_state(path):
        saved = _trained_in_c(checkpoints, state, read_c_state(path).identities[0])
    else:
        saved, is_old = saved_weights(path)
    if saved == ours:
        return []
    weights = {x.name: x for x in list_weights(model)}
    kernels = {name for name, x in weights.items() if x.kind == "kernel" and not x.frozen_because}
    kernels -= {x.tie.original for x in weights.values() if x.tie}  # A copy's layer selects these too.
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


def _trained_in_c(checkpoints: Checkpoints, state: TrainState, identity: bytes) -> set[str]:
    """Finds the set behind a hash, which is all that the state has. Rules move whole kinds of constants in or out."""
    ours, weights = set(state.weights), list_weights(checkpoints.model)
    others = {name: x for name, x in {**state.constants(), **state.scales}.items() if name not in ours}
    zero = np.zeros((), next(iter(state.weights.values())).dtype)
    arrays = {x.name: np.broadcast_to(zero, x.shape) for x in weights} | state.weights
    layers = {layer for x in weights if x.name in ours for layer in x.layers}
    first = min(layer.position for layer in layers)
    kinds: dict[object, set[str]] = defaultdict(set)
    for x in weights:
        is_plain = x.role == "learned" and x.is_direct and prod(x.shape) > 1 and not x.is_joined
        if not is_plain and (x.name in ours or x.role != "learned"):
            reason = x.role if x.tie else x.frozen_because
            kinds[reason, x.kind, x.is_direct, prod(x.shape) > 1, x.layers[-1].position < first].add(x.name)
    moves = (each for count in range(len(kinds) + 1) for each in combinations(kinds.values(), count))
    for moved in islice(moves, _MOST_GUESSES):
        names = ours ^ set[str]().union(*moved)
        layout = StateLayout({name: arrays[name] for name in names} | others, {}, checkpoints.c_model, "")
        if layout.identities[0] == identity:
            return names
    return ours
