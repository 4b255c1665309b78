"""The operators that are built from several operations, against LiteRT.

A row is (kind, inputs, options, output types). Among the inputs, a tuple is the shape of a model input, a list
holds the array that a model input is fed, and an array is a constant.
"""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import onert_train as ot
from tests.formats.tflite_files import (
    Sketch,
    assert_runs_like_litert,
    ints,
    load,
    normal,
    options,
    run_graph,
    run_litert,
)

IMAGE, CUBE, F, I, B = (2, 6, 8, 4), (3, 4, 5), "float32", "int32", "bool"  # noqa: E741
HALVES = np.array([-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.25], np.float32)
FLAGS = np.array([[True, False, False], [True, True, False]])
SEGMENTS = ints(2, -1, 0, 2)


def row(kind, *inputs, gives=(F,), named=None, **fields):
    return kind, inputs, options(named, **fields) if named else None, gives


def one(value, dtype=I):
    return np.array(value, dtype)


ROWS = [
    *[
        row(kind, CUBE)
        for kind in ("TANH", "ELU", "HARD_SWISH", "RELU_0_TO_1", "LOG_SOFTMAX", "SQUARE", "SIN", "COS")
    ],
    *[row(kind, [HALVES]) for kind in ("FLOOR", "CEIL", "ROUND", "ZEROS_LIKE")],
    *[
        row("CAST", [one([256, -5, 100.9, -200.5, 2**31, -3e9, 1e19, np.inf, np.nan], F)], gives=[dtype])
        for dtype in ("uint8", "int8", I, "int64")
    ],
    row(
        "RESIZE_BILINEAR",
        [(np.arange(24) * 37 % 256).astype(np.uint8).reshape(1, 3, 4, 2)],
        ints(6, 8),
        named="ResizeBilinear",
        gives=["uint8"],
    ),
    row("RSQRT", [abs(normal(5))]),
    *[row("GELU", CUBE, named="Gelu", approximate=flag) for flag in (False, True)],
    row("LEAKY_RELU", CUBE, named="LeakyRelu", alpha=0.3),
    row("PRELU", IMAGE, normal(1, 8, 4)),
    *[row("POW", CUBE, one(power, F)) for power in (2, 3, -1, 0)],
    row("POW", [abs(normal(3, 5))], (5,)),
    row("ATAN2", CUBE, CUBE),
    *[
        row(kind, CUBE, (4, 1))
        for kind in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD")
    ],
    *[
        row(kind, [ints(7, -7, 7, -7, 6)], ints(2, 2, -2, -2, 3), gives=[I])
        for kind in ("FLOOR_DIV", "FLOOR_MOD")
    ],
    row("ADD_N", CUBE, CUBE, CUBE),
    row("L2_NORMALIZATION", [np.stack([normal(4), 0 * normal(4)])], named="L2Norm"),
    row("L2_POOL_2D", IMAGE, named="Pool2D", filterHeight=3, filterWidth=2, strideH=2, strideW=1),
    row(
        "LOCAL_RESPONSE_NORMALIZATION",
        IMAGE,
        named="LocalResponseNormalization",
        radius=1,
        bias=2,
        alpha=0.3,
        beta=0.7,
    ),
    *[
        row(kind, CUBE, axes, named="Reducer", keepDims=keep)
        for kind in ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
        for axes, keep in [(ints(1), True), (ints(-1, 0), False)]
    ],
    *[row(kind, [FLAGS], ints(0), named="Reducer", gives=[B]) for kind in ("REDUCE_ANY", "REDUCE_ALL")],
    row("ARG_MAX", CUBE, one(1), named="ArgMax", outputType=2, gives=[I]),
    row("ARG_MIN", [ints([3, 1, 1], [0, 5, -2])], one(-1), named="ArgMin", outputType=4, gives=["int64"]),
    row("TOPK_V2", CUBE, one(2), gives=[F, I]),
    *[row("CUMSUM", CUBE, one(-2), named="Cumsum", exclusive=a, reverse=b) for a in (0, 1) for b in (0, 1)],
    row("SPLIT", one(-2), CUBE, named="Split", numSplits=2, gives=[F] * 2),
    row("SPLIT_V", CUBE, ints(1, -1, 2), one(2), named="SplitV", numSplits=3, gives=[F] * 3),
    row("UNPACK", CUBE, named="Unpack", num=4, axis=-2, gives=[F] * 4),
    row("TILE", CUBE, ints(2, 1, 3)),
    row("FILL", ints(2, 3), [one(1.5, F)]),
    row("FILL", [ints(2, 3)], one(7), gives=[I]),
    row("RANGE", one(9), one(-2), one(-3), gives=[I]),
    row("RANGE", one(0, F), [one(0.6, F)], one(0.1, F)),
    row("RANK", CUBE, gives=[I]),
    row("BROADCAST_TO", (4, 1), ints(*CUBE)),
    row("BROADCAST_ARGS", ints(4, 1), ints(3, 1, 5), gives=[I]),
    row("REVERSE_V2", CUBE, ints(1, 2)),
    *[row("MIRROR_PAD", CUBE, ints([0, 1], [2, 0], [3, 3]), named="MirrorPad", mode=mode) for mode in (0, 1)],
    row("GATHER", CUBE, [ints([3, 0], [1, 1])], named="Gather", axis=-2),
    row("GATHER", CUBE, [ints([3, 0], [1, 1], [4, 2])], named="Gather", axis=2, batchDims=1),
    row("GATHER_ND", CUBE, [ints([2, 3], [0, 1])]),
    row("GATHER_ND", CUBE, [ints([[2], [0]])]),
    row("EMBEDDING_LOOKUP", [ints(2, 0, 2)], normal(3, 4)),
    row("SCATTER_ND", [ints([2, 3], [0, 1], [2, 3])], (3, 5), ints(*CUBE)),
    *[
        row("ONE_HOT", [ints([0, 2], [-1, 3])], one(3), one(2, F), one(-1, F), named="OneHot", axis=at)
        for at in (-1, 0, 1)
    ],
    *[row("DYNAMIC_UPDATE_SLICE", CUBE, (2, 4, 2), [ints(*at)]) for at in [(1, 0, 2), (-3, 1, 9)]],
    row("SEGMENT_SUM", (4, 3), ints(0, 0, 1, 2)),
    *[row(f"UNSORTED_SEGMENT_{kind}", (4, 3), [SEGMENTS], one(4)) for kind in ("SUM", "MAX", "MIN", "PROD")],
    row("SPACE_TO_BATCH_ND", IMAGE, ints(2, 3), ints([1, 1], [0, 1])),
    row("SPACE_TO_BATCH_ND", CUBE, ints(3), ints([1, 1])),
    row("BATCH_TO_SPACE_ND", (12, 2, 3, 2), ints(2, 3), ints([1, 0], [2, 1])),
    row("DEPTH_TO_SPACE", (2, 3, 2, 8), named="DepthToSpace", blockSize=2),
    row("SPACE_TO_DEPTH", IMAGE, named="SpaceToDepth", blockSize=2),
    row("BATCH_MATMUL", (2, 1, 3, 4), (5, 4, 2), named="BatchMatMul"),
    row("BATCH_MATMUL", CUBE, normal(2, 4), named="BatchMatMul", adjX=True, adjY=True),
    *[
        row(
            "TRANSPOSE_CONV",
            ints(2, *size, 3),
            normal(3, 3, 4, 4),
            IMAGE,
            *bias,
            named="TransposeConv",
            **fields,
        )
        for size, bias, fields in [
            ((12, 24), [normal(3)], {"strideH": 2, "strideW": 3, "fusedActivationFunction": 1}),
            ((11, 8), [], {"strideH": 2, "strideW": 1}),
            ((14, 25), [], {"strideH": 2, "strideW": 3, "padding": 1}),
        ]
    ],
    *[
        row(kind, IMAGE, ints(*size), named=named, **fields)
        for kind, named in [
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        ]
        for size in [(12, 16), (11, 5), (1, 21)]
        for fields in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ],
]

REFUSALS = [
    (row("SPLIT", one(2), CUBE, gives=[F] * 2), "do not add up"),
    (row("UNPACK", CUBE, named="Unpack", num=2, gives=[F] * 2), "does not have 2 elements"),
    (row("RANGE", one(0), one(5), one(0), gives=[I]), "do not lead"),
    (row("RESIZE_BILINEAR", IMAGE, ints(0, 4)), "cannot be resized"),
    (row("DYNAMIC_UPDATE_SLICE", CUBE, (4, 4, 5), ints(0, 0, 0)), "does not fit"),
    (row("SPACE_TO_BATCH_ND", IMAGE, ints(0, 1), ints([0, 0], [0, 0])), "block shape"),
    (row("ARG_MAX", CUBE, ints(0, 1), gives=[I]), "one integer"),
]


def save(folder, kind, inputs, options, gives):
    s, fed, tensors = Sketch(), [], []
    for at, x in enumerate(inputs):
        if not isinstance(x, np.ndarray):
            fed.append(3 * normal(*x, seed=at) if isinstance(x, tuple) else x[0])
            x = s.input(*fed[-1].shape, dtype=fed[-1].dtype)
        tensors.append(x)
    s.several(kind, tensors, options, gives)
    s.model.operatorCodes[0].version = 2 if kind == "BROADCAST_TO" else 1
    return s.save(folder / "model.tflite"), fed


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_operator_agrees_with_litert(tmp_path, row):
    path, fed = save(tmp_path, *row)
    model = load(path)
    is_deferred = any(type.is_dynamic for type in model.graph.types(model.graph.outputs))
    ours = ot.Session(model).run(fed) if is_deferred else run_graph(model.graph, fed)
    for mine, theirs in zip(ours, run_litert(path, fed), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(("row", "message"), REFUSALS)
def test_invalid_operator_is_named(tmp_path, row, message):
    with pytest.raises(ot.Error, match=rf"{row[0]} .*{message}"):
        load(save(tmp_path, *row)[0])


def test_composite_runs_its_decomposition(tmp_path):
    s = Sketch()
    inner = Sketch(s)
    inner.operator(
        "TANH", [inner.operator("MUL", [inner.input(2, 3), inner.input(3)], options("Mul"))], shape=(2, 3)
    )
    s.operator("STABLEHLO_COMPOSITE", [s.input(2, 3), s.constant(normal(3), name="scale")], shape=(2, 3))
    s.graph.operators[0].builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    s.graph.operators[0].builtinOptions2 = options(
        "StableHLOComposite",
        decompositionSubgraphIndex=1,
        compositeAttributes=[0, 0, 0, 1, 0, 36, 1],
    )
    s.graph.operators[0].builtinOptions2.name = "test.scaled"
    path = s.save(tmp_path / "model.tflite")
    assert_runs_like_litert(ot.Session(load(path)), path, normal(2, 3))
    assert [weight.name for weight in ot.list_weights(load(path))] == ["scale"]


def test_mediapipe_transposed_convolution_agrees_with_xnnpack(tmp_path):
    s = Sketch()
    s.operator("CUSTOM", [s.input(1, 6, 8, 4), normal(3, 2, 2, 4), normal(3)], shape=(1, 12, 16, 3))
    s.model.operatorCodes[0].customCode = "Convolution2DTransposeBias"
    s.graph.operators[0].customOptions = list(struct.pack("<3i", 1, 2, 2))
    path, x = s.save(tmp_path / "model.tflite"), normal(1, 6, 8, 4)
    litert = Interpreter(str(path))
    litert.allocate_tensors()
    litert.set_tensor(s.graph.inputs[0], x)
    litert.invoke()
    np.testing.assert_allclose(
        *ot.Session(load(path)).run([x]), litert.get_tensor(s.graph.outputs[0]), atol=1e-5
    )
    assert [(w.kind, w.frozen_because) for w in ot.list_weights(load(path))] == [
        ("kernel", None),
        ("bias", None),
    ]
