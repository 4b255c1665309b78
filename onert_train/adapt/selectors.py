"""Turns `trainable=` and `freeze=` into a list of weights."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from math import prod
from numbers import Integral
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from onert_train.compiler.training.weights import Weight, find_weights
from onert_train.ir import Graph
from onert_train.ir.errors import OptionError
from onert_train.model.model import Model, require_model
from onert_train.optimizers.settings import number

_NAMES_LISTED = 8
# `find_weights` remembers a graph by its identity.
_pruned = WeakKeyDictionary[Graph, Graph]()


@dataclass(frozen=True)
class Frozen:
    """Among selectors: takes what this one picks away from the others."""

    selector: object


Trainable: TypeAlias = str | int | Iterable[str | int | Frozen]


def with_frozen(trainable: Trainable, freeze: Trainable) -> Trainable:
    frozen = list(map(Frozen, _several(freeze)))
    return [*_several(trainable), *frozen] if frozen else trainable


def list_weights(model: Model) -> list[Weight]:
    """Returns the model's weights. `trainable="all"` means those whose `frozen_because` is None."""
    graph = require_model(model).graph
    if graph not in _pruned:
        _pruned[graph] = graph.pruned()
    return find_weights(graph if len(_pruned[graph].operations) == len(graph.operations) else _pruned[graph])


def select_weights(model: Model, trainable: Trainable, for_adapters: bool = False) -> list[Weight]:
    """Returns what any of the selectors picks, in the model's order. May be empty."""
    weights = list_weights(model)
    chosen = _selected(model, trainable, _thawed(weights, "stored") if for_adapters else weights)
    if not for_adapters and (stored := next((w for w in chosen if w.role == "stored"), None)):
        raise _needs_adapter(stored)
    return chosen


def _thawed(weights: Sequence[Weight], role: str) -> list[Weight]:
    return [replace(w, frozen_because=None) if w.role == role else w for w in weights]


def _needs_adapter(weight: Weight) -> OptionError:
    return OptionError(
        f"{weight.name!r} is {weight.frozen_because}. Give the model adapters, with `lora` or ot.add_lora"
    )


def _selected(model: Model, trainable: Trainable, weights: Sequence[Weight]) -> list[Weight]:
    chosen, frozen = set[str](), set[str]()
    for selector in _several(trainable):
        if isinstance(selector, Frozen):
            for weight in _select(selector.selector, weights, model):
                frozen.update([weight.name, *([weight.tie.original] if weight.tie else [])])
        else:
            chosen.update(weight.name for weight in _select(selector, weights, model))
    return [weight for weight in weights if weight.name in chosen and weight.name not in frozen]


def selects_all(model: Model, trainable: Trainable) -> bool:
    return _several(trainable) == ["all"] or (_several(trainable) == ["auto"] and not model.is_adapted)


def rate_factors(model: Model, given: Mapping[Any, float] | None, trained: Iterable[str]) -> dict[str, float]:
    """Returns each weight's learning rate factor. The last group that holds a weight decides."""
    if not isinstance(given, Mapping | None):
        raise OptionError(f"rate_factors must be a dictionary such as {{'first:10': 0.1}}, not {given!r}")
    factors, names = {}, set(trained)
    for selector, factor in (given or {}).items():
        group = [weight.name for weight in select_weights(model, selector) if weight.name in names]
        if not group:
            raise OptionError(
                f"the learning rate's group {selector!r} holds no weight that trains. Leave it out"
            )
        factors.update(dict.fromkeys(group, number(f"the learning rate's factor for {selector!r}", factor)))
    return {name: factor for name, factor in factors.items() if factor != 1}


def _several(given: Trainable) -> list[Any]:
    items = given.tolist() if isinstance(given, np.ndarray) else given
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def refuse_empty(model: Model, trainable: Trainable) -> OptionError:
    """Says why no weight that `trainable` selects can learn."""
    weights = list_weights(model)
    positions = [layer.position for w in weights if not w.frozen_because for layer in w.layers]
    meant = {weight.name for weight in _selected(model, trainable, _thawed(weights, "stored"))}
    if stored := next((w for w in weights if w.name in meant and w.role == "stored"), None):
        return _needs_adapter(stored)
    meant = {weight.name for weight in _selected(model, trainable, _thawed(weights, "unreached"))}
    if cut_off := next((w for w in weights if w.name in meant and w.role == "unreached"), None):
        return OptionError(
            f"nothing that is selected can learn, such as {cut_off.name!r}: {cut_off.frozen_because}, whose slope "
            "is zero. Train the layers after that operator, attach the loss before it, or export the model "
            "without it"
        )
    if not positions:
        largest = max(weights, key=lambda weight: prod(weight.shape), default=None)
        hint = f". {_frozen_hint(largest)}" if largest else ""
        return OptionError(f"{model.name} has no floating-point weights that can be trained{hint}")
    if any(isinstance(selector, Frozen) for selector in _several(trainable)):
        return OptionError("every weight that `trainable` selects is frozen too. Freeze fewer")
    thawed = [replace(w, frozen_because=None) if prod(w.shape) > 1 else w for w in weights]
    meant = {weight.name for weight in _selected(model, trainable, thawed)}
    hint = next((f"{_frozen_hint(weight)}. " for weight in weights if weight.name in meant), "")
    return OptionError(
        f"trainable={trainable!r} selects no weights. {hint}The last operator that has any is number {max(positions)}, "
        f"which 'last:{len(model.layers) - max(positions)}' reaches; `onert-train inspect` lists them all"
    )


def _frozen_hint(weight: Weight) -> str:
    return f"{weight.name!r} is frozen ({weight.frozen_because}), and trains only if given by that exact name"


def _select(selector: object, weights: Sequence[Weight], model: Model) -> list[Weight]:
    usual, layer_count = [weight for weight in weights if weight.frozen_because is None], len(model.layers)
    if selector == "auto":
        selector = "new" if model.is_adapted else "all"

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
    if selector == "new":
        if not model.added:
            raise OptionError(
                "'new' means the weights of a new head or of adapters, and this model was given none"
            )
        return [weight for weight in weights if weight.name in model.added]
    if (positions := _positions(selector, layer_count)) is not None:
        return in_layers(positions)
    if selector.startswith("kind:"):
        known = [weight for weight in weights if not weight.frozen_because or weight.role == "stored"]
        return [
            weight for weight in _of_kind(selector.removeprefix("kind:"), known) if not weight.frozen_because
        ]
    alike = [weight for weight in weights if _is_named_like(weight, selector)]
    meant = {weight.tie.original if weight.tie else weight.name for weight in alike}
    matches = [weight for weight in usual if weight.name in meant]
    if not alike and usual:
        names = ", ".join(repr(weight.name) for weight in usual[:_NAMES_LISTED])
        raise OptionError(
            f"no weight or layer is named like {selector!r}. The weights include {names}; "
            "`onert-train inspect` lists them all"
        )
    return matches


def _positions(selector: str, layer_count: int) -> range | None:
    if span := re.fullmatch(r"(\d{1,9})-(\d{1,9})", selector):
        if not int(span[1]) <= int(span[2]) < layer_count:
            raise OptionError(
                f"{selector!r} is no range of the model's operators, which are 0-{layer_count - 1}"
            )
        return range(int(span[1]), int(span[2]) + 1)
    end, colon, count = selector.partition(":")
    if not colon or end not in ("first", "last"):
        return None
    if not (count.isdecimal() and len(count) < 10 and int(count) <= layer_count):
        raise OptionError(f"{selector!r} needs a number of operators from 1 to {layer_count}")
    return range(int(count)) if end == "first" else range(layer_count - int(count), layer_count)


def _of_kind(kind: str, weights: Sequence[Weight]) -> list[Weight]:
    """Selects by the weight's own kind, or its layer's."""
    kinds = [(weight.kind, *(layer.kind for layer in weight.layers)) for weight in weights]
    found = [w for w, its in zip(weights, kinds, strict=True) if kind.lower() in map(str.lower, its)]
    if not found:
        known = ", ".join(sorted({each for its in kinds for each in its}))
        raise OptionError(f"no weight or layer with weights is of the kind {kind!r}; choose from {known}")
    return found


def _is_named_like(weight: Weight, pattern: str) -> bool:
    """Matches its own name or a layer's, whole or up to a slash."""
    names = (weight.name, *(layer.name for layer in weight.layers))
    return any(
        name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for name in names
    )
