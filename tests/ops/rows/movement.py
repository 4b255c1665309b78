"""Rows for `onert_train.ops.movement`."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from onert_train.ops.elementwise import StopGradient
from onert_train.ops.movement import BroadcastTo, Concat, Copy, Pad, Reshape, Slice, SliceGradient, Transpose
from tests.ops.case import OpCase, Sample, integers, normal

SLICES = [
    ((), ()),
    ((3, 37), (range(3), range(2, 35))),
    ((2, 7, 6, 5), (range(2), range(1, 6), range(0, 6, 2), range(5))),
    ((4, 9), (range(4), range(8, -1, -1))),  # Down to index 0.
    ((7, 9), (range(6, 0, -2), range(7, -2, -3))),
    ((5, 3), (range(4, 5), range(0, 9, 7)[:1])),
    ((4, 3), (range(2, 2), range(3))),
    ((301, 257), (range(1, 300), range(3, 250))),
]


def grid(ranges):
    return np.ix_(*(np.array(taken, int) for taken in ranges))


ROWS = [
    OpCase(
        StopGradient,
        lambda op, x: lax.stop_gradient(x),
        [Sample(StopGradient(), normal(3, 37), smooth=False)],
    ),
    OpCase(
        Copy,
        lambda op, x: x,
        [Sample(Copy(), x) for x in (normal(), normal(0), normal(3, 37), normal(70_001), integers(5))],
    ),
    OpCase(
        Reshape,
        lambda op, x: jnp.reshape(x, op.shape),
        [
            Sample(Reshape((1, 24)), normal(1, 2, 3, 4)),
            Sample(Reshape((6, 4)), normal(2, 3, 4)),
            Sample(Reshape((2, 2, 3, 2)), normal(4, 6)),
            Sample(Reshape((3, 2)), normal(2, 3)),
            Sample(Reshape((5,)), normal(1, 5, 1)),
            Sample(Reshape(()), normal(1, 1)),
            Sample(Reshape((1,)), normal()),
            Sample(Reshape((0, 5)), normal(3, 0)),
            Sample(Reshape((6,)), integers(2, 3)),
        ],
        rejects=[
            (Sample(Reshape((4,)), normal(2, 3)), "has 6 elements, which do not fill the shape [4]"),
            (Sample(Reshape((-2, -3)), normal(2, 3)), "do not fill the shape [-2, -3]"),
        ],
    ),
    OpCase(
        Transpose,
        lambda op, x: jnp.transpose(x, op.order),
        [
            Sample(Transpose(()), normal()),
            Sample(Transpose((1, 0)), normal(19, 37)),
            Sample(Transpose((1, 2, 0)), normal(3, 3, 3)),  # Not its own inverse.
            Sample(Transpose((0, 3, 1, 2)), normal(2, 5, 3, 7)),
            Sample(Transpose((0, 2, 1, 3)), normal(2, 5, 1, 17)),
            Sample(Transpose((1, 0)), normal(301, 257)),
            Sample(Transpose((1, 0)), integers(2, 3)),
        ],
        rejects=[
            (Sample(Transpose((0, 0)), normal(2, 3)), "[0, 0] is not an order of the axes"),
            (Sample(Transpose((0,)), normal(2, 3)), "[0] is not an order of the axes"),
        ],
    ),
    OpCase(
        BroadcastTo,
        lambda op, x: jnp.broadcast_to(x, op.shape),
        [
            Sample(BroadcastTo((3, 37)), normal()),
            Sample(BroadcastTo((3, 37)), normal(37)),
            Sample(BroadcastTo((3, 37)), normal(3, 1)),
            Sample(BroadcastTo((2, 3, 4, 19)), normal(2, 1, 1, 19)),
            Sample(BroadcastTo((2, 1, 4)), normal(1, 1)),
            Sample(BroadcastTo((0, 3)), normal(1, 3)),
            Sample(BroadcastTo((701, 101)), normal(101)),
            Sample(BroadcastTo((2, 3)), integers(3)),
        ],
        rejects=[
            (Sample(BroadcastTo((1, 3)), normal(2, 3)), "does not broadcast to [1, 3]"),
            (Sample(BroadcastTo((4,)), normal(3)), "do not broadcast"),
        ],
    ),
    OpCase(
        Pad,
        lambda op, x: lax.pad(x, jnp.asarray(op.fill, x.dtype), [(*pair, 0) for pair in op.widths]),
        [
            Sample(Pad(()), normal()),
            Sample(Pad(((0, 0), (0, 1), (2, 1), (0, 0))), normal(2, 4, 5, 19)),
            Sample(Pad(((1, 2), (3, 0)), fill=-1.5), normal(3, 17)),
            Sample(Pad(((0, 0), (0, 0))), normal(2, 3)),
            Sample(Pad(((1, 1), (0, 0)), fill=2.0), normal(0, 3)),
            Sample(Pad(((1, 1), (0, 3))), normal(301, 257)),
            Sample(Pad(((1, 2),), fill=7), integers(3)),
        ],
        rejects=[
            (Sample(Pad(((1, 1),)), normal(2, 3)), "must have rank 1"),
            (Sample(Pad(((1, -1),)), normal(2)), "the padding [[1, -1]] is negative"),
        ],
    ),
    OpCase(
        Slice,
        lambda op, x: x[grid(op.ranges)],
        [
            *(Sample(Slice(ranges), normal(*shape)) for shape, ranges in SLICES),
            Sample(Slice((range(3, 0, -1),)), integers(5)),
        ],
        rejects=[
            (Sample(Slice((range(4),)), normal(3)), "range(0, 4) reaches outside axis 0"),
            (Sample(Slice((range(2, -2, -1),)), normal(3)), "reaches outside axis 0"),
            (Sample(Slice((range(2),)), normal(2, 3)), "must have rank 1"),
        ],
    ),
    OpCase(
        SliceGradient,
        lambda op, dy: jnp.zeros(op.shape, dy.dtype).at[grid(op.ranges)].set(dy),
        [Sample(SliceGradient(ranges, shape), normal(*map(len, ranges))) for shape, ranges in SLICES],
        rejects=[
            (Sample(SliceGradient((range(2),), (5,)), normal(3)), "does not fill"),
            (Sample(SliceGradient((range(4, 6),), (5,)), normal(2)), "reaches outside axis 0"),
        ],
    ),
    OpCase(
        Concat,
        lambda op, *parts: jnp.concatenate(parts, op.axis),
        [
            Sample(Concat(0), normal(3)),
            Sample(Concat(0), normal(2, 19), normal(1, 19)),
            Sample(Concat(2), normal(2, 3, 17), normal(2, 3, 1), normal(2, 3, 5)),
            Sample(Concat(1), normal(2, 2, 2), normal(2, 0, 2), normal(2, 2, 2)),
            Sample(Concat(1), normal(301, 130), normal(301, 127)),
            Sample(Concat(0), integers(2), integers(3)),
        ],
        rejects=[
            (Sample(Concat(0), normal(2, 3), normal(2, 4)), "differ outside axis 0"),
            (Sample(Concat(1), normal(2, 3), normal(2)), "differ outside axis 1"),
            (Sample(Concat(1), normal(2), normal(2)), "axis 1 does not exist"),
            (Sample(Concat(0), normal(2), integers(2)), "one element type"),
        ],
    ),
]
