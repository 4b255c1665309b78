"""A decoder's cache of keys and values, known by the names that applications feed it by."""

from __future__ import annotations

import re

import numpy as np

from onert_train.formats.onnx.parsing.file import Body, Declaration
from onert_train.ir import Array, Shape, TensorType

# The input with which a merged decoder chooses between its graph for the first tokens and that for later ones.
BRANCH = "use_cache_branch"
_PAST = re.compile(r"past(_key_values|_key|_value)?(_self)?[._]\d.*")
_PRESENT = re.compile(r"present(_key_values|_key|_value)?(_self)?[._]\d.*")


def cached_inputs(main: Body) -> list[Declaration]:
    """Lists the inputs that hold past keys and values, if the model can run with all of them empty."""
    found = [main.declarations[name] for name in main.inputs if _PAST.fullmatch(name)]
    needs_past = any("encoder" in x.name for x in found) and BRANCH not in main.inputs
    return [] if needs_past or not all(0 in empty_shape(x, 1) for x in found) else found


def empty_shape(declared: Declaration, batch: int) -> Shape:
    sizes = declared.sizes or ()
    first = int(len(sizes) == 5)  # Keys and values may be stacked in front of the batch.
    return tuple((batch if at == first else 0) if isinstance(x, str) else x for at, x in enumerate(sizes))


def empty_cache(main: Body, batch: int) -> dict[str, Array]:
    """Returns what the first run is given, beside its tokens."""
    arrays: dict[str, Array] = {}
    for declared in cached_inputs(main):
        (type := TensorType(declared.dtype, empty_shape(declared, batch))).check()
        arrays[declared.name] = np.zeros(type.shape, type.dtype)
    if arrays and BRANCH in main.inputs:
        arrays[BRANCH] = np.zeros(1, bool)
    return arrays


def is_present(name: str) -> bool:
    return bool(_PRESENT.fullmatch(name))
