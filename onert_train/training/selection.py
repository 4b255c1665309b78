"""Turns `trainable=` into a list of weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import TypeAlias

import numpy as np

from onert_train.compiler.weights import Weight, find_weights
from onert_train.ir.errors import OptionError
from onert_train.ir.model import Model
from onert_train.training.loading import require_model

Trainable: TypeAlias = str | int | Iterable[str | int]

_NAMES_LISTED = 8


def list_weights(model: Model) -> list[Weight]:
    """The model's weights. `trainable="all"` means those whose `frozen_because` is None."""
    return find_weights(require_model(model).graph.pruned())


def select_weights(model: Model, trainable: Trainable) -> list[Weight]:
    """What any of the selectors picks, in the model's order. May be empty."""
    weights = list_weights(model)
    trainable = trainable.tolist() if isinstance(trainable, np.ndarray) else trainable
    selectors = (
        list(trainable) if isinstance(trainable, Iterable) and not isinstance(trainable, str) else [trainable]
    )
    chosen = {
        weight.name for selector in selectors for weight in _select(selector, weights, len(model.layers))
    }
    return [weight for weight in weights if weight.name in chosen]


def refuse_empty(model: Model, trainable: Trainable) -> OptionError:
    positions = [layer.position for w in list_weights(model) if not w.frozen_because for layer in w.layers]
    if not positions:
        return OptionError(f"{model.name} has no floating-point weights that can be trained")
    return OptionError(
        f"trainable={trainable!r} selects no weights. The last operator that has any is number {max(positions)}, "
        f"which 'last:{len(model.layers) - max(positions)}' reaches; `onert-train inspect` lists them all"
    )


def _select(selector: object, weights: Sequence[Weight], layer_count: int) -> list[Weight]:
    usual = [weight for weight in weights if weight.frozen_because is None]

    def in_layers(positions: range) -> list[Weight]:
        return [weight for weight in usual if any(layer.position in positions for layer in weight.layers)]

    if isinstance(selector, Integral) and not isinstance(selector, bool):
        if not -layer_count <= int(selector) < layer_count:
            raise OptionError(f"there is no operator {selector}; the model's are 0 to {layer_count - 1}")
        position = int(selector) % layer_count
        return in_layers(range(position, position + 1))
    if not isinstance(selector, str):
        raise OptionError(
            f"trainable takes 'all', 'last:N', 'biases', names and operator numbers, not {selector!r}"
        )
    if selector == "all":
        return usual
    if selector == "biases":
        return [weight for weight in usual if weight.kind in ("bias", "offset")]
    if named := [weight for weight in weights if weight.name == selector]:
        return named
    if selector.startswith("last:"):
        count = selector.removeprefix("last:")
        if not (count.isdecimal() and len(count) < 10 and int(count) <= layer_count):
            raise OptionError(f"{selector!r} needs a number of operators from 1 to {layer_count}")
        return in_layers(range(layer_count - int(count), layer_count))
    matches = [weight for weight in usual if _is_named_like(weight, selector)]
    if not matches and usual:
        names = ", ".join(repr(weight.name) for weight in usual[:_NAMES_LISTED])
        raise OptionError(
            f"no weight or layer is named like {selector!r}. The weights include {names}; "
            "`onert-train inspect` lists them all"
        )
    return matches


def _is_named_like(weight: Weight, pattern: str) -> bool:
    """By its own name or a layer's, whole or up to a slash."""
    names = (weight.name, *(layer.name for layer in weight.layers))
    return any(
        name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for name in names
    )
