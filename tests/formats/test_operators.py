"""Each operator and option, against LiteRT. A tuple among a row's inputs is the shape of a model input."""

import numpy as np
import pytest

from onert_train.formats.tflite.operators import OPERATORS
from onert_train.ir.errors import FileError
from tests.formats import test_circle, test_composite_operators, test_fourier, test_state
from tests.formats.tflite_files import (
    Sketch,
    assert_litert_agrees,
    ints,
    load,
    normal,
    options,
    run_graph,
    run_litert,
)

IMAGE, CUBE = (2, 7, 8, 4), (3, 4, 5)
WINDOWS = [
    {"strideH": 1, "strideW": 1},
    {"strideH": 2, "strideW": 3, "fusedActivationFunction": 3},
    {"strideH": 3, "strideW": 2, "padding": 1, "fusedActivationFunction": 2},
]
DILATED = [*WINDOWS, {"strideH": 1, "strideW": 1, "dilationHFactor": 2, "dilationWFactor": 3}]
PADDING = ints([0, 1], [2, 0], [1, 3])


def sliced(begin, end, strides, **masks):
    return "STRIDED_SLICE", [CUBE, ints(*begin), ints(*end), ints(*strides)], options("StridedSlice", **masks)


def volume(kind, *inputs, **fields):
    return kind, list(inputs), options("Conv3D", strideD=2, strideH=1, strideW=2, **fields)


def conv(w, bias, **fields):
    return "CONV_2D", [IMAGE, w, bias], options("Conv2D", **{"strideH": 1, "strideW": 1, **fields})


ROWS = [
    volume("CONV_3D", (1, 5, 4, 6, 2), normal(2, 3, 3, 2, 4), normal(4), fusedActivationFunction=1),
    volume(
        "CONV_3D_TRANSPOSE", ints(1, 6, 4, 7, 4), normal(2, 3, 3, 4, 2), (1, 3, 2, 3, 2), normal(4), padding=1
    ),
    *[conv(normal(5, 3, 2, 4), normal(5), **window) for window in DILATED],
    conv(normal(6, 3, 3, 2), normal(6)),
    *[
        ("DEPTHWISE_CONV_2D", [IMAGE, normal(1, 3, 2, 8), normal(8)], options("DepthwiseConv2D", **window))
        for window in DILATED
    ],
    *[
        (kind, [IMAGE], options("Pool2D", filterHeight=3, filterWidth=2, **window))
        for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
        for window in WINDOWS
    ],
    (
        "FULLY_CONNECTED",
        [(2, 5), normal(3, 5), normal(3)],
        options("FullyConnected", fusedActivationFunction=1),
    ),
    ("FULLY_CONNECTED", [CUBE, normal(3, 10), -1], options("FullyConnected")),
    ("FULLY_CONNECTED", [CUBE, normal(3, 5)], options("FullyConnected", keepNumDims=True)),
    ("FULLY_CONNECTED", [(5,), (3, 5), normal(1, 3)], None),
    *[
        (kind.upper(), [CUBE, (4, 1)], options(kind, fusedActivationFunction=activation))
        for kind in ("Add", "Sub", "Mul", "Div")
        for activation in (0, 3)
    ],
    ("MUL", [normal(), CUBE], options("Add", fusedActivationFunction=1)),  # Options of another operator.
    *[
        (kind, [CUBE], None)
        for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "LOGISTIC", "ABS", "NEG", "SIGN", "EXP")
    ],
    *[(kind, [abs(normal(4))], None) for kind in ("LOG", "SQRT")],
    *[("SOFTMAX", [CUBE], options("Softmax", beta=beta)) for beta in (1.0, 0.3)],
    *[
        (kind, [CUBE, axes], options("Reducer", keepDims=keep))
        for kind in ("MEAN", "SUM")
        for axes, keep in [(ints(1), True), (ints(-1, 0, 2), False), (np.array(1, np.int32), False)]
    ],
    ("SLICE", [CUBE, ints(1, 0, 2), ints(2, -1, 1)], None),
    ("PAD", [CUBE, PADDING], None),
    ("PAD", [CUBE, PADDING.astype(np.int64)], None),
    ("PADV2", [CUBE, PADDING, normal(1)], None),
    ("RESHAPE", [CUBE, ints(-1, 6)], options("Reshape", newShape=[60])),
    ("RESHAPE", [CUBE], options("Reshape", newShape=[2, -1])),
    ("RESHAPE", [(1, 1)], options("Reshape", newShape=[0])),
    ("RESHAPE", [(1, 1), ints()], None),
    ("SQUEEZE", [(1, 3, 1, 2)], options("Squeeze")),
    ("SQUEEZE", [(1, 3, 1, 2)], options("Squeeze", squeezeDims=[-2])),
    *[("EXPAND_DIMS", [CUBE, ints(axis)], None) for axis in (0, 3, -1, -4)],
    ("TRANSPOSE", [CUBE, ints(2, 0, 1)], None),
    ("TRANSPOSE", [CUBE, ints(0, 1, 2)], None),
    ("CONCATENATION", [CUBE, (3, 2, 5), normal(3, 1, 5)], options("Concatenation", axis=-2)),
    *[("PACK", [CUBE, CUBE], options("Pack", valuesCount=2, axis=axis)) for axis in (0, 3, -2)],
    sliced([0, 1, -4], [2, 99, -1], [1, 2, 1]),
    sliced([2, -1, 9], [0, -99, 1], [-1, -2, -1]),
    sliced([1, 1, 1], [2, 2, 2], [1, -1, 2], beginMask=0b011, endMask=0b110),
    sliced([-1, 0, 2], [0, 3, 3], [1, 1, 1], shrinkAxisMask=0b101),
    sliced([1], [3], [1]),
    sliced([0, 1], [0, 3], [1, 1], ellipsisMask=0b01),
    sliced([1, 0, 0, 2], [3, 0, 0, 3], [1, 1, 1, 1], newAxisMask=0b0010, ellipsisMask=0b0100),
    sliced([0, 0, 1], [0, 0, 2], [1, 1, 1], newAxisMask=0b001, ellipsisMask=0b010, shrinkAxisMask=0b100),
    sliced([1, 1, 2], [1, 2, 3], [1, 1, 1], offset=True),
    sliced([2, 0, 0], [1, 4, 5], [1, 1, 1]),
]

REFUSALS = [
    (conv(normal(5, 3, 3, 3), normal(5)), "does not fit the channels"),
    (conv(normal(5, 3, 3, 4), normal(1)), "one element for each channel"),
    (conv(normal(5, 3, 3, 4), normal(5), strideW=0), "must be positive"),
    (conv(normal(5, 3, 3, 4), normal(5), padding=2), "no padding 2"),
    (conv(normal(5, 3, 3, 4), normal(5), fusedActivationFunction=9), "no fused activation 9"),
    (conv(-1, normal(5)), "input 1 is absent"),
    (("FULLY_CONNECTED", [CUBE, normal(3, 7)], None), "does not divide into rows"),
    (("ADD", [CUBE], None), "1 input.*2 are expected"),
    (("RELU", [CUBE, CUBE], None), "2 input.*1 are expected"),
    (("ADD", [CUBE, ints(1)], None), "one element type"),
    (("MEAN", [CUBE, ints(3)], None), "axis 3 does not exist"),
    (("RESHAPE", [CUBE, ints(7, -1)], None), "do not fill"),
    (("RESHAPE", [CUBE, normal(2)], None), "must be a few integers"),
    (("SQUEEZE", [CUBE], options("Squeeze", squeezeDims=[0])), "size 1"),
    (("PAD", [CUBE, PADDING * 2**20], None), "elements that one tensor may hold"),
    (("PACK", [CUBE], options("Pack", valuesCount=2)), "options say 2"),
    (("SLICE", [CUBE, ints(1, 0, 2), ints(3, -1, 1)], None), "reaches outside"),
    (("SELECT_V2", [CUBE, CUBE, CUBE], None), "must be boolean"),
    (sliced([0], [1], [0]), "include zero"),
    (sliced([3], [4], [1], shrinkAxisMask=1), "index 3 is outside"),
]


def save(path, kind, inputs, options):
    s = Sketch()
    s.operator(kind, [s.input(*x) if isinstance(x, tuple) else x for x in inputs], options)
    return s.save(path / "model.tflite")


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_operator_agrees_with_litert(tmp_path, row):
    path = save(tmp_path, *row)
    assert_litert_agrees(path, load(path))


@pytest.mark.parametrize(("dtype", "code"), [("int32", 2), ("int64", 4)])
def test_shape_agrees_with_litert(tmp_path, dtype, code):
    s = Sketch()
    s.operator("SHAPE", [s.input(*CUBE)], options("Shape", outType=code), dtype=dtype)
    path = s.save(tmp_path / "model.tflite")
    assert_litert_agrees(path, load(path))


TIED = np.array([[0, 1, np.nan], [2, 1, -np.inf]], np.float32), np.array([1, 1, -np.inf], np.float32)
FLAGS = np.array([[True], [False]]), np.array([True, False, False])
COMPARISONS = ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL")
TYPED_ROWS = [
    *[(kind, pair, "bool") for kind in COMPARISONS for pair in (TIED, (ints(1, 2, 3), ints(2)))],
    ("LOGICAL_AND", FLAGS, "bool"),
    ("LOGICAL_OR", FLAGS, "bool"),
    ("LOGICAL_NOT", FLAGS[:1], "bool"),
    *[(kind, (FLAGS[1], normal(3, 3), -normal(3, 3)), "float32") for kind in ("SELECT", "SELECT_V2")],
    ("SELECT_V2", (FLAGS[0], ints(1, 2, 3), ints(7)), "int32"),
    *[("CAST", [3 * normal(9)], dtype) for dtype in ("int32", "bool", "float32")],
    ("CAST", FLAGS[1:], "float32"),
]


@pytest.mark.parametrize(("kind", "arrays", "dtype"), TYPED_ROWS, ids=[row[0] for row in TYPED_ROWS])
def test_exact_operator_agrees_with_litert(tmp_path, kind, arrays, dtype):
    s = Sketch()
    s.operator(kind, [s.input(*x.shape, dtype=x.dtype) for x in arrays], dtype=dtype)
    path = s.save(tmp_path / "model.tflite")
    np.testing.assert_array_equal(
        *run_graph(load(path).graph, arrays), *run_litert(path, arrays), strict=True
    )


def test_every_operator_is_tested():
    elsewhere = {"SHAPE", "IF", "WHILE", "WHERE", "QUANTIZE", "DEQUANTIZE", "STABLEHLO_COMPOSITE"}
    elsewhere |= {
        "VAR_HANDLE",
        "READ_VARIABLE",
        "ASSIGN_VARIABLE",
        "CALL_ONCE",
        "RFFT2D",
        "SVDF",
        "DENSIFY",
        *test_fourier.READERS,
    }
    elsewhere |= {
        row[0] for row in (*test_composite_operators.ROWS, *test_state.RECURRENT, *test_circle.ROWS)
    }
    builtin = {kind for kind in OPERATORS if not kind.startswith("CUSTOM:")}
    assert {row[0] for row in (*ROWS, *TYPED_ROWS)} | elsewhere >= builtin


@pytest.mark.parametrize(("row", "message"), REFUSALS)
def test_invalid_operator_is_named(tmp_path, row, message):
    with pytest.raises(FileError, match=rf"model.tflite .*{row[0]} 't\d' \(operator 0\).*{message}"):
        load(save(tmp_path, *row))
