"""onert's enums and plain records, under its own names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum


class _Code(IntEnum):
    __str__ = Enum.__str__  # The name, as onert prints it, rather than the number.

    def __format__(self, format_spec: str) -> str:
        return format(int(self), format_spec) if format_spec else str(self)


class loss(_Code):
    UNDEFINED = 0
    MEAN_SQUARED_ERROR = 1
    CATEGORICAL_CROSSENTROPY = 2


class loss_reduction(_Code):
    UNDEFINED = 0
    SUM_OVER_BATCH_SIZE = 1
    SUM = 2


class optimizer(_Code):
    UNDEFINED = 0
    SGD = 1
    ADAM = 2


class trainable_ops(_Code):
    INCORRECT_STATE = -2  # The set is not the last operators of the file.
    ALL = -1
    NONE = 0


class prepare_config(_Code):
    PREPARE_CONFIG_PROFILE = 0
    ENABLE_INTERNAL_OUTPUT_ALLOC = 1


@dataclass(slots=True)
class tensorinfo:
    dtype: str | None = None
    rank: int = 0
    dims: Sequence[int] = field(default_factory=list)

    def __setattr__(self, name: str, value: Sequence[int]) -> None:
        object.__setattr__(self, name, list(value) if name == "dims" else value)
        if name == "dims":
            self.rank = len(value)


_Loss = loss  # The field below hides the enum.


@dataclass(slots=True)
class lossinfo:
    loss: _Loss = _Loss.UNDEFINED
    reduction_type: loss_reduction = loss_reduction.UNDEFINED


@dataclass(slots=True)
class traininfo:
    learning_rate: float = 0.001
    batch_size: int = 1
    loss_info: lossinfo = field(
        default_factory=lambda: lossinfo(loss.MEAN_SQUARED_ERROR, loss_reduction.SUM_OVER_BATCH_SIZE)
    )
    opt: optimizer = optimizer.SGD
    num_of_trainable_ops: int = 0


def spoken(code: Enum) -> str:
    """Spells a setting as onert prints it: `sum over batch size`."""
    return code.name.lower().replace("_", " ")
