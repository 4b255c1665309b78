"""What the kernels require of their operands. One that is not in the table computes in float32."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, TypeAlias

from onert_train.backends.native.attention import unfused_attention, unfused_rope
from onert_train.backends.native.commands import LOWERINGS
from onert_train.backends.native.loops import SCALAR_FUNCTIONS
from onert_train.backends.native.quantization import STORED_TYPES
from onert_train.backends.native.recurrent import PASSES, unfused_recurrent
from onert_train.backends.native.scalars import ELEMENTS, MOVED_SIZES
from onert_train.backends.native.stored import PARAMETER_TYPES
from onert_train.ir import FLOAT32, INT32, DType, Op, TensorType
from onert_train.ops.comparison import Select
from onert_train.ops.composites.attention import Attention, AttentionGradient, RoPE
from onert_train.ops.composites.cross_entropy import LinearCrossEntropy
from onert_train.ops.composites.resize import Resample
from onert_train.ops.indexing import Gather, ScatterAdd
from onert_train.ops.integer import IntegerAdd, IntegerLayer, IntegerPool2D
from onert_train.ops.labels import AgainstLabels, OneHot
from onert_train.ops.low_precision import From16Bits
from onert_train.ops.movement import BroadcastTo, Movement, Slice
from onert_train.ops.normalization import DropoutMask
from onert_train.ops.quantization import Dequantize, Quantize
from onert_train.ops.step import Assign
from onert_train.ops.stored import Decode

Types: TypeAlias = tuple[TensorType, ...]
# Returns why an operation falls short of it on these inputs, or None.
Requirement: TypeAlias = Callable[[Any, Types], str | None]

_EMPTY = "does not take empty tensors"


def _takes(position: int, dtypes: Collection[DType], reason: str) -> Requirement:
    return lambda op, xs: None if xs[position].dtype in dtypes else reason.format(xs[position].dtype)


def _gives_float32(reason: str) -> Requirement:
    return lambda op, xs: None if op.dtype == FLOAT32 else reason.format(op.dtype)


def _moves(position: int) -> Requirement:
    def check(op: Op, inputs: Types) -> str | None:
        dtype = inputs[position].dtype
        return None if dtype.itemsize in MOVED_SIZES else f"cannot move elements of {dtype}"

    return check


def _gives_elements(op: Op, inputs: Types) -> str | None:
    """Guards the operations that can make an empty tensor from full ones."""
    return None if op.output_types(*inputs)[0].size else _EMPTY


def _has_scalar_kernel(op: Op, inputs: Types) -> str | None:
    others = [x.dtype for x in (*inputs, *op.output_types(*inputs)) if x.dtype not in ELEMENTS]
    return f"computes only in {', '.join(map(str, ELEMENTS))}, not {others[0]}" if others else None


def _quantizes_to_bytes(op: Quantize, inputs: Types) -> str | None:
    return None if op.dtype.itemsize == inputs[1].size == 1 else "quantizes only to 8 bits, with one scale"


def _has_known_scales(op: Op, inputs: Types) -> str | None:
    others = [x.dtype for x in inputs[1:] if x.dtype not in PARAMETER_TYPES]
    return f"takes no scales or zero points of {others[0]}" if others else None


_NOT_FLOAT32 = "computes only in float32, not {}"
_NOT_ONE_HOT = "needs int32 indices and a float32 result"
_FLOAT32 = _takes(0, [FLOAT32], _NOT_FLOAT32)
_INDICES = _takes(1, ELEMENTS, "takes no indices of {}")

# An operation has the row of its class, or of its nearest base that has one.
REQUIREMENTS: dict[type[Op], tuple[Requirement, ...]] = {
    Op: (_FLOAT32,),
    **dict.fromkeys(SCALAR_FUNCTIONS, (_has_scalar_kernel,)),
    **dict.fromkeys((Movement, Assign), (_moves(0),)),
    **dict.fromkeys((Slice, BroadcastTo), (_gives_elements, _moves(0))),
    Select: (_moves(-1),),
    Gather: (_INDICES, _moves(0)),
    ScatterAdd: (_gives_elements, _INDICES, _FLOAT32),
    OneHot: (_gives_elements, _takes(0, [INT32], _NOT_ONE_HOT), _gives_float32(_NOT_ONE_HOT)),
    AgainstLabels: (_takes(1, [INT32], "needs int32 labels"), _FLOAT32),
    Dequantize: (_takes(0, STORED_TYPES, "cannot dequantize {}"), _takes(1, [FLOAT32], _NOT_FLOAT32)),
    Quantize: (_quantizes_to_bytes, _FLOAT32),
    **dict.fromkeys((IntegerLayer, IntegerPool2D, IntegerAdd), ()),
    Decode: (_has_known_scales,),
    DropoutMask: (_gives_elements, _gives_float32(_NOT_FLOAT32)),
    From16Bits: (),
    **dict.fromkeys((Attention, AttentionGradient), (unfused_attention,)),
    LinearCrossEntropy: (_takes(2, [INT32], "needs int32 labels"), _FLOAT32),
    Resample: (_gives_elements, _FLOAT32),
    **dict.fromkeys(PASSES, (unfused_recurrent,)),
    RoPE: (_FLOAT32, unfused_rope),
}


def unsupported_reason(op: Op, inputs: Types) -> str | None:
    if type(op) not in LOWERINGS:
        return "has no kernel for it"
    for x in inputs:
        if 0 in x.shape:
            return _EMPTY
    kind: type = type(op)
    for requirement in _requirements(kind):
        if reason := requirement(op, inputs):
            return reason
    return None


@cache
def _requirements(kind: type) -> tuple[Requirement, ...]:
    return next(REQUIREMENTS[base] for base in kind.__mro__ if base in REQUIREMENTS)
