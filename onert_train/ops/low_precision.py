"""Operations on numbers that are stored in fewer bits than they are computed in."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

import numpy as np

from onert_train.ir import FLOAT32, DType, Op, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ir.types import ceil_div
from onert_train.ops.base import require_float, require_type
from onert_train.ops.step import AdamUpdate

FORMATS = ("bfloat16", "float16")
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)

BLOCK = 256  # The moments that share a scale. As in low_precision.h.


def is_exact(number: float, format: str) -> bool:
    with np.errstate(over="ignore"):
        if format == "float16":
            return float(np.float16(number)) == number
        return float(np.float32(number)) == number and not np.float32(number).view(np.uint32) & 0xFFFF


def _next_above(number: float, format: str) -> float:
    if format == "float16":
        with np.errstate(over="ignore"):
            return float(np.nextafter(np.float16(number), np.float16(inf)))
    if number == 0:
        # Not the subnormal ones, which a processor may be set to read as zero.
        return float(np.finfo(np.float32).tiny)
    bits = int(np.float32(number).view(np.uint32))
    return float(np.uint32(bits + (0x10000 if number > 0 else -0x10000)).view(np.float32))


def _require_format(format: str) -> None:
    if format not in FORMATS:
        raise ShapeError(f"the format must be one of {', '.join(FORMATS)}, but is {format!r}")


@dataclass(frozen=True)
class To16Bits(Op):
    """The bits of the nearest 16-bit number, except that what is strictly between the bounds stays so.

    So a ReLU's mask survives, and with the default bounds a finite number stays finite.
    """

    format: str
    low: float = -inf
    high: float = inf

    @property
    def innermost(self) -> tuple[float, float]:
        """Returns the least and greatest numbers that stand for those between the bounds."""
        return _next_above(self.low, self.format), -_next_above(-self.high, self.format)

    def infer(self, x: TensorType) -> TensorType:
        require_float(x)
        _require_format(self.format)
        if not can_keep_apart(self.low, self.high, self.format):
            raise ShapeError(f"{self.format} cannot hold {self.low}, {self.high} and a number between them")
        return TensorType(UINT16, x.shape)


def can_keep_apart(low: float, high: float, format: str) -> bool:
    return is_exact(low, format) and is_exact(high, format) and low < high and _next_above(low, format) < high


@dataclass(frozen=True)
class From16Bits(Op):
    """The float32 numbers that `To16Bits`'s bits stand for."""

    format: str

    def infer(self, bits: TensorType) -> TensorType:
        _require_format(self.format)
        require_type(bits, TensorType(UINT16, bits.shape), "input")
        return TensorType(FLOAT32, bits.shape)


@dataclass(frozen=True)
class Adam8BitUpdate(Op):
    """(w, m, v, scales, g, rate, t): `exact`, with each moment kept in a byte. After Dettmers et al. (2022).

    A row of `scales` holds one block's largest |m| and largest sqrt(v). The codes stand for
    m = scale (m / 127) |m / 127| and sqrt(v) = scale (v / 255)^2. A v above zero has a code of at least 5,
    whose share of its scale outweighs the noise in the smallest codes of m, so that tiny gradients take no leaps.

    The weights move by the new moments before those are rounded. A step changes v by less than one code, which
    rounding to the nearest would lose, so codes are rounded up or down at random, by a hash of the position and t.
    """

    exact: AdamUpdate
    position: int = 0  # Of the first element, if this is a piece of a weight.
    overwrites = 4

    def infer(
        self,
        w: TensorType,
        m: TensorType,
        v: TensorType,
        scales: TensorType,
        g: TensorType,
        rate: TensorType,
        t: TensorType,
    ) -> tuple[TensorType, ...]:
        self.exact.infer(w, w, w, g, rate, t)
        require_type(m, TensorType(INT8, w.shape), "first moment")
        require_type(v, TensorType(UINT8, w.shape), "second moment")
        require_type(scales, w.with_shape((ceil_div(w.size, BLOCK), 2)), "scales")
        return w, m, v, scales
