"""Operations on class labels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onert_train.ir import BatchAxes, DType, Op, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_axis, require_float, require_type
from onert_train.ops.indexing import require_indices


@dataclass(frozen=True)
class OneHot(Op):
    """Adds a last axis of size `depth`. An index outside it gives a row of zeros."""

    depth: int
    dtype: DType

    def infer(self, indices: TensorType) -> TensorType:
        require_indices(indices)
        return TensorType(self.dtype, (*indices.shape, self.depth))

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        return None if axes[0] is None else (self, axes[0])


class AgainstLabels(Op):
    """(scores, labels): one number for each row of scores. The last axis stays, with size 1."""

    def infer(self, scores: TensorType, labels: TensorType, *rest: TensorType) -> Any:
        require_indices(labels)
        require_type(labels, labels.with_shape(scores.shape[:-1]), "labels")
        return _one_per_row(scores)

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        return (self, axes[0]) if axes[0] is not None and len(set(axes)) == 1 else None


class IsArgMax(AgainstLabels):
    """1 where the label is the place of the row's first maximum, else 0."""


class SameArgMax(Op):
    """1 where the first maxima along the last axis of two tensors are in the same place, else 0.

    The last axis stays, with size 1.
    """

    def infer(self, scores: TensorType, targets: TensorType) -> TensorType:
        require_type(targets, scores, "targets")
        return _one_per_row(scores)


def _one_per_row(scores: TensorType) -> TensorType:
    require_axis(scores, 0)
    require_float(scores)
    if scores.shape[-1] == 0:
        raise ShapeError(f"the last axis of {scores} is empty")
    return scores.with_shape((*scores.shape[:-1], 1))
