"""The base of the high-level sessions."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from onert_train.compat.errors import OnertValueError, translated
from onert_train.compat.records import tensorinfo
from onert_train.compat.session import nnfw_session
from onert_train.compat.tensors import as_array
from onert_train.ir import Array

__all__ = ["BaseSession", "num_elems", "tensorinfo"]


def num_elems(tensor_info: tensorinfo) -> int:
    return prod(tensor_info.dims)


class BaseSession:
    """Forwards the attributes that it lacks to the low-level `session`."""

    def __init__(self, backend_session: nnfw_session) -> None:
        self.session = backend_session
        self.inputs: list[Array] = []
        self.outputs: list[Array] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(nnfw_session, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.session, name)

    def get_inputs_tensorinfo(self) -> list[tensorinfo]:
        return list(map(self.session.input_tensorinfo, range(self.session.input_size())))

    def get_outputs_tensorinfo(self) -> list[tensorinfo]:
        return list(map(self.session.output_tensorinfo, range(self.session.output_size())))

    @translated()
    def set_inputs(self, size: int, inputs_array: Sequence[Any] = ()) -> None:
        """Binds the first `size` inputs, cast to the model's types. Those that are not given are zeros."""
        self.inputs = []
        for at in range(size):
            info = self.session.input_tensorinfo(at)
            if at < len(inputs_array):
                array = _cast(f"input {at}", inputs_array[at], info)
            else:
                array = np.zeros(info.dims, info.dtype)
            self.session.set_input(at, array)
            self.inputs.append(array)


def _cast(role: str, given: Any, info: tensorinfo) -> Array:
    array = as_array(role, given)
    with np.errstate(invalid="ignore"):
        cast = np.array(array, info.dtype)
    if cast.dtype.kind != "f" and (cast != array).any():
        raise OnertValueError(
            f"{role} is {info.dtype}, which cannot hold {array[cast != array][0]}. Convert it first"
        )
    return cast
