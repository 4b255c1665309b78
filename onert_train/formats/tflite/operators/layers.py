"""Convolutions, pools and dense layers."""

from __future__ import annotations

from struct import unpack_from

from onert_train.formats.importing.tracing import integers
from onert_train.formats.tflite.operators import custom
from onert_train.formats.tflite.operators.registry import activate, operator
from onert_train.formats.tflite.parsing.schema import SAME, VALID, Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ops import matmul
from onert_train.ops.base import require_rank
from onert_train.ops.composites.statistics import root
from onert_train.ops.convolution import Conv2D, Conv2DInputGradient, DepthwiseConv2D
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.pooling import AveragePool2D, MaxPool2D
from onert_train.ops.value import Value
from onert_train.ops.window import Pair, Window, image_size

CONV = Options(
    "Conv2DOptions",
    1,
    padding="b",
    stride_w="i",
    stride_h="i",
    fused_activation_function="b",
    dilation_w_factor=("i", 1),
    dilation_h_factor=("i", 1),
)
DEPTHWISE = Options(
    "DepthwiseConv2DOptions",
    2,
    padding="b",
    stride_w="i",
    stride_h="i",
    depth_multiplier="i",
    fused_activation_function="b",
    dilation_w_factor=("i", 1),
    dilation_h_factor=("i", 1),
)
TRANSPOSE_CONV = Options(
    "TransposeConvOptions", 49, padding="b", stride_w="i", stride_h="i", fused_activation_function="b"
)
_C_SAME, _C_VALID = 1, 2  # Paddings as LiteRT's C interface numbers them.
POOL = Options(
    "Pool2DOptions",
    5,
    padding="b",
    stride_w="i",
    stride_h="i",
    filter_width="i",
    filter_height="i",
    fused_activation_function="b",
)
FULLY_CONNECTED = Options(
    "FullyConnectedOptions",
    8,
    fused_activation_function="b",
    weights_format="b",
    keep_num_dims="?",
    asymmetric_quantize_inputs="?",
    quantized_bias_type="b",
    quant_spec="opaque",
)


@operator("CONV_2D", CONV)
def conv_2d(options: Table, x: Value, w: Value, bias: Value | None = None) -> Value:
    window = _filter_window(options, x, w)
    return _with_post_ops(options, x.apply(Conv2D(window, groups=x.shape[3] // max(w.shape[3], 1)), w), bias)


@operator("DEPTHWISE_CONV_2D", DEPTHWISE)
def depthwise_conv_2d(options: Table, x: Value, w: Value, bias: Value | None = None) -> Value:
    # The shapes give the multiplier. LiteRT ignores the option too, as converters have got it wrong.
    return _with_post_ops(options, x.apply(DepthwiseConv2D(_filter_window(options, x, w)), w), bias)


@operator("TRANSPOSE_CONV", TRANSPOSE_CONV)
def transpose_conv(options: Table, shape: Value, w: Value, x: Value, bias: Value | None = None) -> Value:
    require_rank(w.type, 4, "filter")
    sizes = integers(shape, "output shape")
    if len(sizes) != 4:
        raise ShapeError(f"the output shape {sizes} is not that of an image")
    image = sizes[1], sizes[2]
    window = _window(options, image, (w.shape[1], w.shape[2]), (1, 1))
    return _with_post_ops(options, _transposed(x, w, window, image), bias)


def transpose_conv_with_bias(options: bytes, x: Value, w: Value, bias: Value) -> Value:
    """Imports MediaPipe's operator, whose options are a C struct, and which works out the output's size."""
    require_rank(w.type, 4, "filter")
    padding, stride_w, stride_h = unpack_from("<3i", options.ljust(12, b"\0"))
    if padding not in (_C_SAME, _C_VALID) or min(stride_h, stride_w) < 1:
        raise FileError(f"its padding {padding} or its strides {stride_h}x{stride_w} are not valid")

    def along(size: int, taps: int, stride: int) -> tuple[int, Pair]:
        cut = max(taps - (size - 1) % stride - 1, 0) if padding == _C_SAME else 0
        return stride * (size - 1) + taps - cut, (cut // 2, cut - cut // 2)

    taps, strides = (w.shape[1], w.shape[2]), (stride_h, stride_w)
    (height, rows), (width, columns) = map(along, image_size(x.type), taps, strides)
    window = Window(taps, strides, padding=(rows, columns))
    return _transposed(x, w, window, (height, width)).apply(BiasAdd(), bias.reshape((-1,)))


custom.register("Convolution2DTransposeBias", transpose_conv_with_bias)


def _transposed(x: Value, w: Value, window: Window, image: Pair) -> Value:
    return x.apply(Conv2DInputGradient(window, image), w.transpose((3, 1, 2, 0)))


@operator("BATCH_MATMUL", Options("BatchMatMulOptions", 101, adj_x="?", adj_y="?"))
def batch_matmul(options: Table, a: Value, b: Value) -> Value:
    return matmul.matmul(a, b, bool(options["adj_x"]), bool(options["adj_y"]))


@operator("FULLY_CONNECTED", FULLY_CONNECTED)
def fully_connected(options: Table, x: Value, w: Value, bias: Value | None = None) -> Value:
    if options["weights_format"]:
        raise UnsupportedError(f"its weights are shuffled (format {options['weights_format']})")
    require_rank(w.type, 2, "weights")
    depth = w.shape[1]
    if depth == 0 or x.type.size % depth:
        raise ShapeError(f"{x.type} does not divide into rows that fit the weights {w.type}")
    rows = x if options["keep_num_dims"] else x.reshape((-1, depth))
    return _with_post_ops(options, matmul.fully_connected(rows, w), bias)


@operator("MAX_POOL_2D", POOL)
def max_pool_2d(options: Table, x: Value) -> Value:
    return activate(options, x.apply(MaxPool2D(_pool_window(options, x))))


@operator("AVERAGE_POOL_2D", POOL)
def average_pool_2d(options: Table, x: Value) -> Value:
    return activate(options, x.apply(AveragePool2D(_pool_window(options, x))))


@operator("L2_POOL_2D", POOL)
def l2_pool_2d(options: Table, x: Value) -> Value:
    return activate(options, root((x * x).apply(AveragePool2D(_pool_window(options, x))), 2))


def _with_post_ops(options: Table, y: Value, bias: Value | None) -> Value:
    return activate(options, y if bias is None else y.apply(BiasAdd(), bias.reshape((-1,))))


def _filter_window(options: Table, x: Value, w: Value) -> Window:
    require_rank(w.type, 4, "filter")
    dilation = options["dilation_h_factor"], options["dilation_w_factor"]
    return _window(options, image_size(x.type), (w.shape[1], w.shape[2]), dilation)


def _pool_window(options: Table, x: Value) -> Window:
    return _window(options, image_size(x.type), (options["filter_height"], options["filter_width"]), (1, 1))


def _window(options: Table, image: Pair, size: Pair, dilation: Pair) -> Window:
    window = Window(size, (options["stride_h"], options["stride_w"]), dilation)
    return padded_window(window, options["padding"], image)


def padded_window(window: Window, padding: int, image: Pair) -> Window:
    if padding not in (SAME, VALID):
        raise FileError(f"there is no padding {padding}")
    return window.same(image) if padding == SAME else window
