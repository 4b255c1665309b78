"""Recognises the model that an adapter was trained on."""

from __future__ import annotations

from hashlib import sha256

import numpy as np

from onert_train.backends.memory import give_back_pages
from onert_train.compiler.weights import find_weights
from onert_train.formats.adapter import Adapter
from onert_train.ir import Graph, Operand
from onert_train.ir.model import Model

_DIGITS = 16


def named_constants(graph: Graph) -> dict[str, Operand]:
    return {x.name: x for x in graph.operands if x.name and x.data is not None}


def weight_digests(model: Model) -> dict[str, str]:
    """Of each weight but a new head's."""
    constants = named_constants(model.graph)
    names = (weight.name for weight in find_weights(model.graph))
    return {name: _digest(constants[name]) for name in names if name in constants and name not in model.added}


def difference(model: Model, adapter: Adapter) -> str | None:
    """Why the adapter is not this model's, and what to do."""
    constants, advice = named_constants(model.graph), "Give the model that it was trained on"
    for name, digest in adapter.base.items():
        if name in constants and _digest(constants[name]) != digest:
            return f"the model has other values in {name!r}. {advice}, and not a merged export"
    missing = [name for name in adapter.base if name not in constants]
    if list(model.head_calls) != adapter.head:
        return (
            f"the model has a new head, and the adapter has {'another' if adapter.head else 'none'}. {advice}"
        )
    return f"the model has no weight {missing[0]!r}. {advice}, with the same signature" if missing else None


def _digest(weight: Operand) -> str:
    assert weight.data is not None
    digest, own = sha256(f"{weight.data.dtype.name}{weight.data.shape}".encode()), weight.quantization
    for array in (weight.data, *((own.scale, own.zero_point) if own else ())):
        digest.update(np.ascontiguousarray(array).data)
    give_back_pages([weight.data])
    return digest.hexdigest()[:_DIGITS]
