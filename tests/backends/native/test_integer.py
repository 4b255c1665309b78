"""Integer kernels on random geometry give the reference's bits."""

import numpy as np
import pytest

from onert_train.backends.native import backend, program
from onert_train.ops import integer
from onert_train.ops.quantization import Dequantize, Quantize
from onert_train.ops.window import Window
from tests.backends.native.fenced import Case
from tests.backends.native.test_kernels import CHANNELS, random_window

pytestmark = pytest.mark.usefixtures("isa")
seeds = pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(8, 100))]
)


@pytest.fixture(autouse=True)
def share_small_commands(monkeypatch):
    monkeypatch.setattr(program, "SHARED_WORK", 64)


def stored(case, *shape, dtype="uint8"):
    return case.given(case.random.integers(0, 256, shape).astype(dtype), dtype)


def levels(case):
    return integer.Levels(case.integer(0, 255), case.pick(0, 0, 40), case.pick(255, 255, 200))


def layer(case, kind, window, x, shape, *groups):
    dtype, zero = case.pick(("int8", 0), ("int8", 0), ("uint8", 128), ("uint8", 3), ("int8", 90))
    outputs = shape[0 if groups else 3]
    op, spread = kind(window, case.integer(0, 255), zero, levels(case), *groups), np.prod(shape) / outputs
    # The first channel's bias is too large for float32.
    bias = np.r_[2**30 + 65, case.random.integers(-9999, 9999, outputs - 1)]
    scales = np.r_[2**-24, case.random.uniform(0.001, 0.01, outputs - 1) / spread**0.5]
    return x.apply(op, stored(case, *shape, dtype=dtype), case.given(bias, "int32"), case.given(scales))


def both_layers(case):
    (window, image), groups = random_window(case), case.pick(1, 1, 1, 2, 3)
    inputs, outputs, multiplier = case.pick(*CHANNELS), case.pick(*CHANNELS), case.pick(1, 1, 1, 3)
    x = stored(case, case.integer(1, 2), *image, groups * inputs)
    return (
        layer(case, integer.IntegerConv2D, window, x, (groups * outputs, *window.size, inputs), groups),
        layer(case, integer.IntegerDepthwiseConv2D, window, x, (1, *window.size, x.shape[3] * multiplier)),
    )


@seeds
def test_convolutions(seed):
    case = Case(seed)
    assert sum(bool(each.scratch) for each in case.check(*both_layers(case))) == 2


@seeds
def test_a_small_device_needs_no_scratch_and_no_packing(seed, monkeypatch):
    small = backend.chosen_isa()._replace(has_small_stack=True)
    if small.number:
        pytest.skip("only the portable kernels run on one")
    monkeypatch.setattr(backend, "chosen_isa", lambda: small)
    case = Case(seed)
    assert [each.scratch for each in case.check(*both_layers(case))] == [None, None]


@pytest.mark.parametrize(
    ("rows", "depth", "outputs"), [(1, 301, 150), (2, 64, 97), (53, 700, 40), (9, 8, 112)]
)
def test_dense_layers(rows, depth, outputs):
    case = Case(rows)
    x = stored(case, rows, 1, 1, depth)
    case.check(layer(case, integer.IntegerConv2D, Window((1, 1)), x, (outputs, 1, 1, depth), 1))


def test_depthwise_in_several_blocks():
    case, window = Case(0), Window((3, 3)).same((37, 41))
    case.check(
        layer(case, integer.IntegerDepthwiseConv2D, window, stored(case, 1, 37, 41, 16), (1, 3, 3, 16))
    )


def test_the_largest_products_do_not_saturate():
    case, op = Case(0), integer.IntegerConv2D(Window((1, 1)), 0, 0, integer.Levels(128))
    w = case.given(np.repeat([-128, 127], 64).reshape(2, 1, 1, 64), "int8")
    bias, scales = case.given(np.array([128, -127]) * 255 * 64 + 5, "int32"), case.given([1, 1])
    case.check(case.given(np.full((6, 1, 1, 64), 255), "uint8").apply(op, w, bias, scales))


@seeds
def test_layers_without_weights(seed):
    case = Case(seed)
    window, image = random_window(case, max_dilation=1)
    a, b = (stored(case, *shape) for shape in [(2, *image, case.pick(*CHANNELS))] * 2)
    zeros, is_odd = (case.integer(0, 255), case.integer(0, 255)), bool(seed % 2)
    multipliers = 2**21, case.pick(-(2**21), 2**20, case.integer(0, 2**21))
    parameters = case.given(2**-5), case.given(case.integer(0, 127))
    case.check(
        a.apply(integer.IntegerMaxPool2D(window, levels(case))),
        a.apply(integer.IntegerAveragePool2D(window, levels(case), zeros[0], case.pick(1, 1.7), is_odd)),
        a.apply(integer.IntegerAdd(zeros, multipliers, 22, levels(case), is_odd), b),
        case.normal(*a.shape).apply(Quantize(np.dtype("int8" if is_odd else "uint8")), *parameters),
        a.apply(Dequantize(), *parameters),
    )
