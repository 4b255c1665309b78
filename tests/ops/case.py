"""What a row of the operation table holds, and the inputs that rows are written with."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onert_train.ir import FLOAT32, INT32, Op, TensorType


@dataclass(frozen=True)
class Input:
    """A recipe for an array, so that a test can draw as many different ones as it needs."""

    type: TensorType
    fill: Callable[[np.random.Generator], object]

    def draw(self, rng):
        return np.asarray(self.fill(rng)).astype(self.type.dtype)


def normal(*shape, mean=0.0, scale=1.0, dtype=FLOAT32):
    return Input(TensorType(np.dtype(dtype), shape), lambda rng: rng.normal(mean, scale, shape))


def positive(*shape):
    """Far enough from zero to divide by."""
    return Input(TensorType(FLOAT32, shape), lambda rng: rng.uniform(0.5, 3, shape))


def integers(*shape, low=-9, high=9, dtype=INT32):
    """Both bounds are included. With a floating-point `dtype`, this makes ties and lands on kinks."""
    return Input(TensorType(np.dtype(dtype), shape), lambda rng: rng.integers(low, high + 1, shape))


def given(values, dtype=FLOAT32):
    return Input(TensorType(np.dtype(dtype), np.shape(values)), lambda rng: values)


class Sample:
    """An operation and its inputs.

    `smooth` is false where finite differences mean nothing: at kinks, ties and infinities.
    `refused_by` names backends that need not run it, beyond what `test_backends.py` allows for its types.
    """

    def __init__(self, op: Op, *inputs: Input, smooth=True, refused_by=()):
        self.op, self.inputs, self.smooth, self.refused_by = op, inputs, smooth, refused_by
        self.types = tuple(x.type for x in inputs)

    def __str__(self):
        return f"{self.op.name}({', '.join(map(str, self.types))})"

    def arrays(self, seed=0):
        # Seeded by the sample itself, so that adding a row changes no other row's numbers.
        rng = np.random.default_rng([seed, zlib.crc32(str(self).encode())])
        return [x.draw(rng) for x in self.inputs]


@dataclass(frozen=True)
class OpCase:
    """One operation's row."""

    kind: type[Op]
    # `(op, *arrays)` to the outputs, in JAX. It reads the attributes of `op` and calls none of our code.
    oracle: Callable
    samples: Sequence[Sample]
    # What the shape rule must refuse, each with a part of the message.
    rejects: Sequence[tuple[Sample, str]] = ()
