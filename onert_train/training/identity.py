"""Recognises the model that an adapter was trained on, and gives it the head that it had."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256

import numpy as np

from onert_train.backends.memory import give_back_pages
from onert_train.compiler.weights import find_weights
from onert_train.formats.adapter import Adapter
from onert_train.ir import Graph, Operand
from onert_train.ir.errors import Error
from onert_train.ir.model import Model
from onert_train.ir.notes import class_counts

_DIGITS = 16


def named_constants(graph: Graph) -> dict[str, Operand]:
    return {x.name: x for x in graph.operands if x.name and x.data is not None}


def weight_digests(model: Model) -> dict[str, str]:
    """Of each weight but a new head's."""
    constants = named_constants(model.graph)
    names = (weight.name for weight in find_weights(model.graph))
    return {name: _digest(constants[name]) for name in names if name in constants and name not in model.added}


def head_of(model: Model) -> dict[str, object]:
    """What tells one new head from another, at any input shapes and whatever its weights. Empty if it has none."""
    if not model.added:
        return {}
    graph, constants = model.graph, named_constants(model.graph)
    structure = (
        [layer.kind for layer in model.layers],
        # A mask is read last by the head.
        [
            max((graph.operations[at].origin.position for at in graph.users[x]), default=-1)
            for x in graph.inputs
        ],
        sorted(
            {
                own.key
                for x in graph.operands
                if (own := x.quantization) and x.data is None and not own.scale.ndim
            }
        ),
    )
    return {
        "shapes": {name: list(constants[name].type.shape) for name in model.added},
        "structure": sha256(json.dumps(structure).encode()).hexdigest()[:_DIGITS],
    }


def with_head_of(model: Model, adapter: Adapter) -> Model:
    """The model with a head like the adapter's, if one call makes that. Otherwise as it is."""
    if adapter.head and not model.added:
        for make in _head_calls(model, adapter.head["shapes"]):
            with suppress(Error):
                if head_of(headed := make()) == adapter.head:
                    return headed
    return model


def difference(model: Model, adapter: Adapter) -> str | None:
    """Why the adapter is not this model's, and what to do."""
    constants, advice = named_constants(model.graph), "Give the model that it was trained on"
    for name, digest in adapter.base.items():
        if name in constants and _digest(constants[name]) != digest:
            return f"the model has other values in {name!r}. {advice}, and not a merged export"
    missing = [name for name in adapter.base if name not in constants]
    if head_of(model) != adapter.head and len(missing) < max(len(adapter.base), 1):
        if not adapter.head:
            return f"the model has a new head, and the adapter has none. {advice}"
        return (
            f"it was trained with a new head of the shapes {list(adapter.head['shapes'].values())}, which the model "
            "lacks. Give the original model, or first call ot.replace_head, ot.add_classes or ot.add_head as then"
        )
    return f"the model has no weight {missing[0]!r}. {advice}, with the same signature" if missing else None


def _head_calls(model: Model, shapes: Mapping[str, list[int]]) -> Iterator[Callable[[], Model]]:
    from onert_train.training.heads import add_classes, add_head, replace_head

    graph = model.graph
    # The number of classes is a size of the kernel and of the bias.
    for count in sorted(set.intersection(*map(set, shapes.values())), key=lambda size: (size == 1, size)):
        for output in range(len(graph.outputs)) if len(graph.outputs) > 1 else [None]:
            yield partial(replace_head, model, count, output=output)
            for old in class_counts(graph):
                yield partial(add_classes, model, count - old, output=output)
            for mask in (None, *(graph.operands[x].name for x in graph.inputs)):
                yield partial(add_head, model, count, mask=mask, output=output)
            yield partial(add_head, model, count, pool="first", output=output)


def _digest(weight: Operand) -> str:
    assert weight.data is not None
    digest, own = sha256(f"{weight.data.dtype.name}{weight.data.shape}".encode()), weight.quantization
    for array in (weight.data, *((own.scale, own.zero_point) if own else ())):
        digest.update(np.ascontiguousarray(array).data)
    give_back_pages([weight.data])
    return digest.hexdigest()[:_DIGITS]
