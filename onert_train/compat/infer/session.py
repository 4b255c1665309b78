"""The high-level inference session."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal, overload

from onert_train.compat.common import BaseSession
from onert_train.compat.errors import OnertValueError, translated
from onert_train.compat.session import nnfw_session
from onert_train.compat.tensors import as_array, is_reshaped
from onert_train.compat.watching import Stopwatch
from onert_train.ir import Array


class session(BaseSession):
    def __init__(self, path: str | os.PathLike[str], backends: str | None = None) -> None:
        super().__init__(nnfw_session(path, backends))
        self._prepared = False

    @overload
    def infer(self, inputs_array: Sequence[Any], *, measure: Literal[False] = False) -> list[Array]: ...

    @overload
    def infer(
        self, inputs_array: Sequence[Any], *, measure: Literal[True]
    ) -> tuple[list[Array], dict[str, float]]: ...

    def infer(
        self, inputs_array: Sequence[Any], *, measure: bool = False
    ) -> list[Array] | tuple[list[Array], dict[str, float]]:
        """Returns the outputs for one array per input. `measure` adds the milliseconds of each phase."""
        low, watch, times = self.session, Stopwatch(), {}
        if not isinstance(inputs_array, list | tuple) or len(inputs_array) != low.input_size():
            raise OnertValueError(f"expected a list of {low.input_size()} array(s), one for each input")
        if not self._prepared:
            low.prepare()
            self._prepared, times["prepare_time_ms"] = True, watch.lap()
        self._adopt_shapes(inputs_array)
        self.set_inputs(len(inputs_array), inputs_array)
        times["input_time_ms"] = watch.lap()
        low.run()
        times["run_time_ms"] = watch.lap()
        self.outputs = list(map(low.get_output, range(low.output_size())))
        times["output_time_ms"] = watch.lap()
        return (self.outputs, times) if measure else self.outputs

    @translated()
    def _adopt_shapes(self, inputs: Sequence[Any]) -> None:
        for at, info in enumerate(self.get_inputs_tensorinfo()):
            shape, present = as_array(f"input {at}", inputs[at]).shape, tuple(info.dims)
            if len(shape) == info.rank:
                info.dims = shape
            elif shape and present and is_reshaped(shape[1:], present[1:]):
                info.dims = (shape[0], *present[1:])
            if tuple(info.dims) != present:
                self.session.set_input_tensorinfo(at, info)
