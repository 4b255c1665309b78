"""Kernels on random geometry, fused and not, against the reference backend in float64."""

import numpy as np
import pytest

from onert_train.backends.native import library, program
from onert_train.backends.native.fused import Pack
from onert_train.ops import convolution, elementwise, movement, pooling, reduction, step
from onert_train.ops.matmul import MatMul
from onert_train.ops.window import Window
from tests.backends.native.fenced import Case

pytestmark = pytest.mark.usefixtures("isa")
seeds = pytest.mark.parametrize("seed", range(40))
CHANNELS = (1, 3, 8, 13, 16, 24, 40, 67)


@pytest.fixture(autouse=True)
def share_small_commands(monkeypatch):
    monkeypatch.setattr(program, "SHARED_WORK", 64)


def random_window(case, max_dilation=3):
    """A window, and an image size that it fits."""
    if case.pick(True, False, False):
        size, image = case.pick(1, 3, 3), (case.integer(1, 9), case.integer(1, 22))
        return Window((size, size), case.pick((1, 1), (2, 2))).same(image), image
    size, stride, dilation = ((case.integer(1, top), case.integer(1, top)) for top in (5, 3, max_dilation))
    window = Window(size, stride, dilation)
    padding = tuple(tuple(case.integer(0, window.span(axis) - 1) for _ in "ab") for axis in (0, 1))
    image = tuple(max(window.span(axis) - sum(padding[axis]), 1) + case.integer(0, 12) for axis in (0, 1))
    return window._replace(padding=padding), image


def accumulated(case, x):
    if case.pick(True, False):
        return x
    keep = case.pick(0, 1)
    total = case.normal(x.type.size) if keep else case.given(np.full(x.type.size, np.nan))
    return total.apply(step.Accumulate(), x.reshape([-1]), case.given(keep))


def finished(case, y):
    """`y` through some of what can be fused into its kernel."""
    if case.pick(True, False, False, False):
        return accumulated(case, y)
    if case.pick(True, False):
        y = y.apply(elementwise.BiasAdd(), case.normal(y.shape[-1]))
    if case.pick(True, False):
        y = y.reshape([-1])
    if case.pick(True, False):
        y = case.normal(*y.shape) + y
    if case.pick(True, False):
        y = y.clip(0, case.pick(6, np.inf))
    if case.pick(True, False):
        y = y.apply(case.pick(elementwise.ClipGradient(0, 1), elementwise.Mul()), case.normal(*y.shape))
    return y


def three_passes(case, op, x, w):
    y = x.apply(op, w)
    dx, dw = op.gradient(case.normal(*y.shape), y, x, w)
    return finished(case, y), finished(case, dx), accumulated(case, dw)


@seeds
def test_convolution(seed):
    case = Case(seed)
    (window, image), groups = random_window(case), case.pick(1, 1, 1, 2, 3)
    inputs, outputs = case.pick(*CHANNELS), case.pick(*CHANNELS)
    x = case.normal(case.integer(1, 3), *image, inputs * groups)
    w = case.normal(outputs * groups, *window.size, inputs)
    operations = case.check(*three_passes(case, convolution.Conv2D(window, groups), x, w))
    passes = [each for each in operations if not isinstance(each.op, Pack)]
    assert len(passes) == 3


@seeds
def test_depthwise_convolution(seed):
    case = Case(seed)
    (window, image), channels = random_window(case), case.pick(*CHANNELS)
    x = case.normal(case.integer(1, 3), *image, channels)
    w = case.normal(1, *window.size, channels * case.pick(1, 1, 1, 2, 3))
    case.check(*three_passes(case, convolution.DepthwiseConv2D(window), x, w))


@seeds
def test_matrix_product(seed):
    case = Case(seed)
    rows, depth, columns = (case.pick(1, 2, 5, 16, 33, 72, 130, 401) for _ in range(3))
    op = MatMul(case.pick(True, False), case.pick(True, False))
    a_batch, b_batch = case.pick(((), ()), ((), ()), ((3,), ()), ((), (2,)), ((2, 1), (1, 3)))
    a = case.normal(*a_batch, *((depth, rows) if op.transpose_a else (rows, depth)))
    b = case.normal(*b_batch, *((columns, depth) if op.transpose_b else (depth, columns)))
    case.check(finished(case, a.apply(op, b)))


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(151, 259, 384), (49, 131, 523), (389, 7, 400), (256, 131, 333), (13, 1100, 37)],
)
def test_product_large_enough_to_stage_and_prefetch(
    rows, depth, columns, transpose_a, transpose_b, monkeypatch
):
    caches = {1: 2**14, 2: 2**17} if transpose_a == (rows > 100) else {1: 2**16, 2: 2**21}
    monkeypatch.setattr(library, "data_cache_bytes", lambda: caches)
    case = Case(rows + transpose_a + 2 * transpose_b)
    a = case.normal(*((depth, rows) if transpose_a else (rows, depth)))
    b = case.normal(*((columns, depth) if transpose_b else (depth, columns)))
    case.check(finished(case, a.apply(MatMul(transpose_a, transpose_b), b)))


@pytest.mark.parametrize("seed", range(6))
def test_threads_share_the_depth_of_a_small_gradient(seed):
    case = Case(seed)
    dy, x = case.normal(401, case.pick(3, 24)), case.normal(401, case.pick(5, 50))
    window = case.pick(Window((1, 1)), Window((3, 3), (2, 2))).same((19, 22))
    op, image, w = convolution.Conv2D(window, 2), case.normal(2, 19, 22, 6), case.normal(10, *window.size, 3)
    operations = case.check(accumulated(case, dy.apply(MatMul(True), x)), three_passes(case, op, image, w)[2])
    assert all(each.scratch is not None for each in operations if "MatMul" in each.op.name)


@seeds
def test_pooling(seed):
    case = Case(seed)
    window, image = random_window(case, max_dilation=1)
    # Whole numbers, for ties.
    x = case.given(case.random.integers(-2, 3, (case.integer(1, 3), *image, case.pick(*CHANNELS))))
    op = case.pick(pooling.MaxPool2D, pooling.AveragePool2D)(window)
    y = x.apply(op)
    (dx,) = op.gradient(case.normal(*y.shape), y, x)
    dx = dx + x if seed % 2 else dx
    case.check(y, case.pick(dx, dx.apply(case.pick(elementwise.ClipGradient(0, 2), elementwise.Mul()), x)))


def random_shape(case):
    shape = [case.pick(1, 2, 3) for _ in range(case.integer(1, 8))]
    shape[case.integer(0, len(shape) - 1)] = case.pick(7, 17, 70, 600)
    return shape


@seeds
def test_broadcasting_and_movement(seed):
    case = Case(seed)
    shape = random_shape(case)
    a, b = (case.normal(*[case.pick(size, size, 1) for size in shape]) for _ in "ab")
    y = a * b - a
    ranges = tuple(range(size)[case.integer(0, size - 1) :: case.pick(1, 1, 2, -1)] for size in y.shape)
    part = y.apply(movement.Slice(ranges))
    case.check(
        y.transpose(case.random.permutation(y.rank)),
        a.broadcast_to(tuple(shape)),
        part.apply(movement.SliceGradient(ranges, y.shape)),
        part.apply(movement.Pad(tuple((case.pick(0, 0, 1), case.pick(0, 0, 2)) for _ in shape), 1.5)),
        y.apply(movement.Concat(case.integer(0, y.rank - 1)), -y),
    )


def test_transposes_with_ragged_edges():
    case = Case(0)
    shapes = [(3, 1500), (2, 8), (1500, 3), (9, 70), (70, 9), (66, 67), (5, 4)]
    case.check(*(case.normal(2, *shape).transpose([0, 2, 1]) for shape in shapes))


@seeds
def test_reductions(seed):
    case = Case(seed)
    x = case.normal(*random_shape(case))
    axes, axis = (
        [axis for axis in range(x.rank) if case.pick(True, False)] or [0],
        case.integer(0, x.rank - 1),
    )
    softmaxes = [x.apply(kind(axis)) for kind in (reduction.Softmax, reduction.LogSoftmax)]
    case.check(accumulated(case, x.sum(axes)), x.mean(axes), *softmaxes)


def test_exp_is_accurate_over_its_whole_range():
    case = Case(0)
    x = case.given([*np.linspace(-87, 88.7, 5001)])
    case.check(x.exp() / case.given(np.exp(case.arrays[x.index].astype(np.float64))), tolerance=3e-7)
    case.check(case.given([-np.inf, -200, np.inf, np.nan]).exp())


def test_nan_survives_clipping_and_max_pooling():
    case = Case(0)
    image = case.random.normal(size=(1, 4, 4, 19))
    image[0, 0, 0, 0] = image[0, 3, 3, 18] = image[0, 1, 2, 5] = np.nan
    x, window = case.given(image), Window((1, 1))
    case.check(
        x.clip(0, 6),
        x.apply(pooling.MaxPool2D(Window((2, 2), (2, 2)))),
        x.apply(convolution.Conv2D(window), case.normal(19, 1, 1, 19)).clip(0, 6),
        x.apply(convolution.DepthwiseConv2D(window), case.normal(1, 1, 1, 19)).clip(0),
    )


@pytest.mark.parametrize("size", [1, 13, 1003])
def test_updates(size):
    case = Case(size)
    g, rate, t = case.normal(size), case.given(0.1), case.given(3)
    emit, squares = case.tracer.emit, case.given(case.random.random(size))
    case.check(
        *emit(step.SgdUpdate(), case.normal(size), g, rate),
        *emit(step.MomentumUpdate(0.9, True), case.normal(size), case.normal(size), g, rate),
        *emit(
            step.RmsPropUpdate(0.9, 1e-7), case.normal(size), case.given(case.random.random(size)), g, rate
        ),
        *emit(step.LionUpdate(0.9, 0.99, 0.1), case.normal(size), case.normal(size), g, rate),
        *emit(
            step.AdamUpdate(0.9, 0.999, 1e-7, 0.1), case.normal(size), case.normal(size), squares, g, rate, t
        ),
    )


def test_a_result_with_another_reader_is_not_fused_away():
    case = Case(0)
    y = case.normal(5, 7).apply(MatMul(), case.normal(7, 9))
    case.check(y.clip(0), y + y, y)


def test_fusion_does_not_move_a_read_past_an_overwrite():
    case = Case(0)
    w = case.normal(7, 9)
    y = case.normal(5, 7).apply(MatMul(), w)
    updated = w.apply(step.Assign(), case.normal(7, 9))
    case.check(y.clip(0), updated)


@pytest.mark.parametrize(
    ("size", "stride", "image", "channels"),
    [
        (5, 1, (6, 19), 19),
        (5, 2, (9, 35), 19),
        (7, 1, (9, 10), 9),
        (13, 1, (8, 19), 9),
        (9, 2, (5, 21), 9),
        (3, 1, (11, 3), 19),
        (3, 1, (2, 3), 1100),
        (3, 1, (70, 17), 8),
    ],
)
def test_depthwise_across_its_blocks(size, stride, image, channels):
    case = Case(size)
    op = convolution.DepthwiseConv2D(Window((size, size), (stride, stride)).same(image))
    case.check(
        *three_passes(case, op, case.normal(1, *image, channels), case.normal(1, size, size, channels))
    )


@pytest.mark.parametrize("kind", [pooling.MaxPool2D, pooling.AveragePool2D])
@pytest.mark.parametrize("window", [Window((2, 2), (2, 2)), Window((3, 3), (3, 3), padding=((1, 0), (2, 0)))])
def test_abutting_patches_that_leave_pixels_over(kind, window):
    case, op = Case(0), kind(window)
    x = case.given(case.random.integers(-2, 3, (2, 7, 9, 19)))
    y = x.apply(op)
    (dx,) = op.gradient(case.normal(*y.shape), y, x)
    case.check(y, (dx + x).apply(elementwise.ClipGradient(0, 2), case.pick(x, case.normal(*x.shape))))


def test_sums_of_long_rows():
    case = Case(0)
    case.check(case.normal(2, 21, 2100).apply(reduction.Sum((1,))))
