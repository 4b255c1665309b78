"""Follows where a tensor's elements lie in another, through reshapes, transposes, slices and broadcasts."""

from __future__ import annotations

from math import prod
from typing import NamedTuple, TypeAlias

from onert_train.ir import Op, Shape
from onert_train.ops.base import reordered
from onert_train.ops.movement import BroadcastTo, Slice, Transpose

# Nested loops, each a size and a stride, with the outermost first.
Levels: TypeAlias = tuple[tuple[int, int], ...]


class StridedView(NamedTuple):
    """Visits one or more elements in order. An axis may take several levels, so any reshape keeps a view."""

    offset: int
    levels: Levels

    @staticmethod
    def dense(shape: Shape) -> StridedView:
        return StridedView(0, ((prod(shape), 1),))

    def axes(self, shape: Shape) -> list[Levels] | None:
        """Deals the levels to the axes, if none of them ends partway through a level's step."""
        left: list[tuple[int, int]] = []
        for size, stride in self.levels:
            if left and left[-1][1] == size * stride:
                left[-1] = (left[-1][0] * size, stride)
            elif size > 1:
                left.append((size, stride))
        axes: list[Levels] = []
        for wanted in reversed(shape):
            own: Levels = ()
            while wanted > 1:
                size, stride = left.pop()
                if max(size, wanted) % (taken := min(size, wanted)):
                    return None
                if taken < size:
                    left.append((size // taken, stride * taken))
                own, wanted = ((taken, stride), *own), wanted // taken
            axes.append(own)
        return axes[::-1]

    def moved(self, op: Op, shape: Shape) -> StridedView | None:
        """Returns the view of what `op` makes of this tensor of `shape`."""
        if op.is_view:
            return self
        if (axes := self.axes(shape)) is None:
            return None
        offset = self.offset
        if isinstance(op, Transpose):
            axes = list(reordered(axes, op.order))
        elif isinstance(op, BroadcastTo):
            padded = [()] * (len(op.shape) - len(shape)) + axes
            axes = [own or ((size, 0),) for own, size in zip(padded, op.shape, strict=True)]
        elif isinstance(op, Slice):
            for axis, taken in enumerate(op.ranges):
                if taken != range(shape[axis]):
                    if len(axes[axis]) != 1 or not taken:
                        return None
                    ((_, stride),) = axes[axis]
                    offset, axes[axis] = offset + taken.start * stride, ((len(taken), taken.step * stride),)
        return StridedView(offset, sum(axes, ()))
