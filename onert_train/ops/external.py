"""An operation whose arithmetic comes from another library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from onert_train.ir import Op, TensorType


@dataclass(frozen=True)
class JaxCall(Op):
    """Calls a jitted function of arrays. `xla` makes it part of a sequence; `builtin` calls it on host memory."""

    label: str
    function: Callable[..., Sequence[Any]] = field(repr=False)
    outputs: tuple[TensorType, ...] = field(repr=False)
    overwrites: int = 0

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.outputs
