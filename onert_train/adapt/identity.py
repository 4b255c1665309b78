"""Digests of a model's weights, by which adapters and checkpoints know their model."""

from __future__ import annotations

import numpy as np

from onert_train.compiler.training.weights import find_weights
from onert_train.files.pages import evict_pages, in_pieces
from onert_train.ir import Graph, Operand
from onert_train.model.model import Model

_DIGITS = 16
_ROWS = 2


def named_constants(graph: Graph) -> dict[str, Operand]:
    return {x.name: x for x in graph.operands if x.name and x.data is not None}


def weight_digests(model: Model) -> dict[str, str]:
    """Returns a digest of each weight but a new head's."""
    constants = named_constants(model.graph)
    names = (weight.name for weight in find_weights(model.graph))
    return {
        name: digest_of(constants[name]) for name in names if name in constants and name not in model.added
    }


def digest_of(weight: Operand) -> str:
    from hashlib import sha256

    assert weight.data is not None
    digest, own = sha256(f"{weight.data.dtype.name}{weight.data.shape}".encode()), weight.quantization
    # A format that states roles has files of gigabytes. Training changes a tensor throughout, so rows will do.
    data = (
        weight.data[:: -(-len(weight.data) // _ROWS)] if weight.role and weight.data.ndim > 1 else weight.data
    )
    for array in (data, *((own.scale, own.zero_point) if own else ())):
        for piece in in_pieces([np.ascontiguousarray(array).reshape(-1).view(np.uint8).data]):
            digest.update(piece)
    evict_pages([weight.data])
    return digest.hexdigest()[:_DIGITS]
