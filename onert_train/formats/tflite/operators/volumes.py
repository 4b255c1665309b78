"""Convolutions and pools in three dimensions. The pools are no builtins, so converters keep TensorFlow's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onert_train.formats.importing.tracing import integers
from onert_train.formats.tflite.operators import custom
from onert_train.formats.tflite.operators.layers import padded_window
from onert_train.formats.tflite.operators.registry import activate, operator
from onert_train.formats.tflite.parsing.schema import SAME, VALID, Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.formats.wire.flexbuffer import read_flexbuffer
from onert_train.formats.wire.protobuf import Message
from onert_train.ir import Shape
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ops.base import require_rank
from onert_train.ops.composites import volumes
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.pooling import AveragePool2D, MaxPool2D, Pool2D
from onert_train.ops.value import Value
from onert_train.ops.window import Window

CONV_3D = Options(
    "Conv3DOptions",
    106,
    padding="b",
    stride_d="i",
    stride_w="i",
    stride_h="i",
    fused_activation_function="b",
    dilation_d_factor=("i", 1),
    dilation_w_factor=("i", 1),
    dilation_h_factor=("i", 1),
)
_OUTPUTS_FIRST = (4, 0, 1, 2, 3)
# Field numbers in TensorFlow's NodeDef, an entry of its attributes, AttrValue and ListValue.
_ATTRIBUTES, _NAME, _VALUE, _LIST, _TEXT, _INTEGERS = 5, 1, 2, 1, 2, 3


@operator("CONV_3D", CONV_3D)
def conv_3d(options: Table, x: Value, w: Value, bias: Value | None = None) -> Value:
    require_rank(x.type, 5, "volume")
    windows = _filter_windows(options, x.shape, w)
    return activate(options, volumes.convolve(x, w.transpose(_OUTPUTS_FIRST), bias, *windows))


@operator("CONV_3D_TRANSPOSE", CONV_3D)
def conv_3d_transpose(options: Table, shape: Value, w: Value, x: Value, bias: Value | None = None) -> Value:
    if len(sizes := tuple(integers(shape, "output shape"))) != 5:
        raise ShapeError(f"the output shape {list(sizes)} is not that of a volume")
    windows = _filter_windows(options, sizes, w)
    y = volumes.convolve_transposed(x, w.transpose(_OUTPUTS_FIRST), *windows, sizes[1], (sizes[2], sizes[3]))
    return activate(options, y if bias is None else y.apply(BiasAdd(), bias))


def _filter_windows(options: Table, volume: Shape, w: Value) -> tuple[Window, Window]:
    require_rank(w.type, 5, "filter")
    strides, dilations = (
        [options[x.format(axis)] for axis in "dhw"] for x in ("stride_{}", "dilation_{}_factor")
    )
    return _windows(options["padding"], volume, w.shape, strides, dilations)


def _windows(
    padding: int, volume: Shape, size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[Window, Window]:
    depth = Window((size[0], 1), (stride[0], 1), (dilation[0], 1))
    plane = Window((size[1], size[2]), (stride[1], stride[2]), (dilation[1], dilation[2]))
    return padded_window(depth, padding, (volume[1], 1)), padded_window(
        plane, padding, (volume[2], volume[3])
    )


def _pool(kind: type[Pool2D], options: bytes, x: Value) -> Value:
    require_rank(x.type, 5, "volume")
    attributes = _attributes(options)
    sizes, strides = lists = [attributes.get(name) for name in (b"ksize", b"strides")]
    if not (isinstance(sizes, list) and isinstance(strides, list)) or any(
        list(map(type, each or ())) != [int] * 5 for each in lists
    ):
        raise FileError("its options do not give a window's size and strides")
    if attributes.get(b"data_format", b"NDHWC") != b"NDHWC" or {*sizes[::4], *strides[::4]} != {1}:
        raise UnsupportedError("it must have its channels last, and pool neither those nor the batch")
    if (padding := attributes.get(b"padding")) not in (b"SAME", b"VALID"):
        raise FileError(f"there is no padding {padding!r}")
    depth, plane = _windows(SAME if padding == b"SAME" else VALID, x.shape, sizes[1:], strides[1:], (1, 1, 1))
    return volumes.pool(x, lambda image: image.apply(kind(plane)), lambda image: image.apply(kind(depth)))


def _attributes(options: bytes) -> Mapping[bytes, Any]:
    """Reads a custom operator's map, or a Flex operator's name and NodeDef."""
    match read_flexbuffer(options):
        case dict(attributes):
            return attributes
        case [_, bytes(node)]:
            entries = Message(memoryview(node)).children(_ATTRIBUTES)
            values = {bytes(entry.blob(_NAME)): entry.child(_VALUE) for entry in entries}
            return {
                name: x.child(_LIST).integers(_INTEGERS) or bytes(x.blob(_TEXT)) for name, x in values.items()
            }
    return {}


def _register_pool(code: str, kind: type[Pool2D]) -> None:
    for prefix in ("", "Flex"):
        custom.register(prefix + code, lambda options, x: _pool(kind, options, x))


_register_pool("MaxPool3D", MaxPool2D)
_register_pool("AvgPool3D", AveragePool2D)
