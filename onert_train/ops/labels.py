"""Operations on class labels."""

from __future__ import annotations

from dataclasses import dataclass

from onert_train.ir import DType, Op, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_axis, require_float, require_type


@dataclass(frozen=True)
class OneHot(Op):
    """Adds a last axis of size `depth`. An index outside it gives a row of zeros."""

    depth: int
    dtype: DType

    def infer(self, indices: TensorType) -> TensorType:
        if indices.dtype.kind not in "iu":
            raise ShapeError(f"the indices must be integers, but are {indices}")
        return TensorType(self.dtype, (*indices.shape, self.depth))


class SameArgMax(Op):
    """1 where the first maxima along the last axis of two tensors are in the same place, else 0.

    The last axis stays, with size 1.
    """

    def infer(self, scores: TensorType, targets: TensorType) -> TensorType:
        require_axis(scores, 0)
        require_float(scores)
        require_type(targets, scores, "targets")
        if scores.shape[-1] == 0:
            raise ShapeError(f"the last axis of {scores} is empty")
        return scores.with_shape((*scores.shape[:-1], 1))
