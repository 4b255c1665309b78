"""The types of a node's outputs where it is not traced: it is unsupported, or waits for its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from onert_train.formats.onnx.file import Declaration
from onert_train.formats.onnx.node import Node
from onert_train.formats.onnx.tensors import DTYPES
from onert_train.ir import BOOL, FLOAT32, INT32, INT64, DType, TensorType
from onert_train.ir.errors import Error
from onert_train.ir.types import UNKNOWN
from onert_train.ops.value import Value

_UINT8 = DTYPES[2]
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf")
_INDICES = ("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression")
# Files rarely declare inner values. An output has the element type of the first input, except for these: each
# has a type, or the position of the input whose type it has.
_EXCEPTIONS: dict[str, tuple[DType | int, ...]] = {
    **dict.fromkeys(_COMPARISONS, (BOOL,)),
    **dict.fromkeys(_INDICES, (INT64,)),
    **dict.fromkeys(("Where", "CastLike", "DequantizeLinear"), (1,)),
    **dict.fromkeys(("TopK", "MaxPool", "Unique"), (0, INT64, INT64, INT64)),
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (INT32,)),
    "ConstantOfShape": (FLOAT32,),
    "Dropout": (0, BOOL),
    "DynamicQuantizeLinear": (_UINT8, 0, _UINT8),
    "OneHot": (2,),
    "QuantizeLinear": (2,),
}


def stand_in(
    node: Node,
    output: int,
    inputs: Sequence[Value | None],
    declared: Declaration | None,
    symbols: Mapping[str, int],
) -> TensorType:
    """`symbols` are the sizes that the model's inputs give to named dimensions."""
    if declared is None or declared.element_type not in DTYPES:
        return TensorType(_dtype(node, output, inputs), (UNKNOWN,))
    sizes = ("",) if declared.sizes is None else declared.sizes
    shape = [symbols.get(size, UNKNOWN) if isinstance(size, str) else size for size in sizes]
    type = TensorType(declared.dtype, tuple(shape))
    return type.made_dynamic() if type.is_dynamic else type


def _dtype(node: Node, output: int, inputs: Sequence[Value | None]) -> DType:
    with suppress(Error):
        for name in ("to", "dtype", "output_dtype"):
            if node.int(name, 0):
                return node.dtype(name)
        if node.kind == "ConstantOfShape":
            return node.tensor("value").dtype
        if node.kind == "Scan":
            body = node.body("body")
            for name in body.outputs[output : output + 1]:
                return body.declarations[name].dtype
    rules = _EXCEPTIONS.get(node.kind, ())
    rule = rules[output] if output < len(rules) else 0
    if not isinstance(rule, int):
        return rule
    like = inputs[rule] if rule < len(inputs) else None
    if like is None:
        return _UINT8 if node.kind == "QuantizeLinear" else FLOAT32
    return like.dtype
