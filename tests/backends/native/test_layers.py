"""The kernels of batch normalisation, resizing, joining and depthwise layers, against their definitions in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onert_train.backends.native import program
from onert_train.ops.composite import decompose
from onert_train.ops.composites.batch_norm import BatchNormalize, Moments
from onert_train.ops.composites.resize import Resample, Taps
from onert_train.ops.convolution import DepthwiseConv2D
from onert_train.ops.elementwise import BiasAdd, ClipGradient, Mul
from onert_train.ops.movement import Concat
from onert_train.ops.window import Window
from tests.backends.native import fenced
from tests.backends.native.test_kernels import accumulated
from tests.ops.harness import assert_close, interpret, widened

pytestmark = pytest.mark.usefixtures("isa")


@pytest.fixture(autouse=True)
def share_small_commands(monkeypatch):
    monkeypatch.setattr(program, "SHARED_WORK", 64)


def assert_computes(case, outputs, expected, tolerance=2e-5):
    """Returns the names of the operations that ran."""
    graph = case.tracer.finish(y.index for y in outputs)
    for threads in (1, 3):
        results, operations = fenced.run(graph, case.arrays, threads)
        for result, reference in zip(results, expected, strict=True):
            assert_close(result, np.asarray(reference), tolerance)
    return [each.op.name for each in operations]


def batch_norm_oracle(x, scale, offset, residual, dy):
    def layer(x, scale, offset):
        axes = tuple(range(x.ndim - 1))
        return (x - x.mean(axes)) / jnp.sqrt(x.var(axes) + 1e-3) * scale + offset

    y, pull_back = jax.vjp(layer, x, scale, offset)
    return (y + residual).clip(0, 6), *pull_back(dy)


batch_norm_oracle = jax.jit(batch_norm_oracle, compiler_options={"xla_backend_optimization_level": 0})


@pytest.mark.parametrize("shape", [(2, 5), (3, 11, 530), (2, 21, 23, 19)])
def test_batch_normalisation_with_a_residual_and_a_clip(shape):
    case, op = fenced.Case(0), BatchNormalize(1e-3)
    x, scale, offset, residual, dy = (case.normal(*each) for each in (shape, *[shape[-1:]] * 2, shape, shape))
    with jax.enable_x64(True):
        expected = batch_norm_oracle(*widened(case.arrays.values()))
    measured = x.apply(Moments())
    y = x.apply(op, scale, offset, measured)
    gradients = op.gradient(dy, y, x, scale, offset, measured)[:3]
    assert "Clip" not in assert_computes(case, [(y + residual).clip(0, 6), *gradients], expected)


def test_moments_bear_a_large_mean_and_an_outlier_in_the_first_row():
    case = fenced.Case(0)
    x = case.random.normal(size=(20_000, 3)).astype(np.float32) + np.float32([1e4, 0, -300])
    x[0, 1:] += 100
    expected = np.stack([x.mean(0, float), x.var(0, float)])
    assert_computes(case, [case.given(x).apply(Moments())], [expected], 1e-6)


def test_the_gradient_of_moments():
    case = fenced.Case(0)
    x, dy = case.normal(4, 5), case.normal(2, 5)
    rows, (of_mean, of_variance) = widened(case.arrays.values())
    steps = 1e-4 * np.eye(4)[:, :, None]
    up, down = (of_mean * each.mean(1) + of_variance * each.var(1) for each in (rows + steps, rows - steps))
    graph = decompose(case.tracer.finish([Moments().gradient(dy, x.apply(Moments()), x)[0].index]))
    assert_close(*interpret(graph, case.arrays.values()), (up - down) / 2e-4)


@pytest.mark.parametrize("seed", range(6))
def test_resizing_and_its_gradient_are_products_with_the_matrices_of_the_taps(seed):
    case = fenced.Case(seed)
    shape, axis = (2, case.integer(1, 7), case.integer(1, 7), (3, 70, 83)[seed % 3]), case.integer(1, 2)
    x, taps, matrices = case.normal(*shape), [], [np.eye(size) for size in shape]
    for at in range(axis, axis + 1 + seed % 2):
        count, size = case.integer(1, 3), case.integer(1, 9)
        indices = case.random.integers(-1, shape[at] + 1, (count, size))
        weights = case.random.integers(-2, 3, (count, size)) / 2
        taps.append(Taps.of(shape[at], indices, weights))
        matrices[at] = (matrices[at][indices.clip(0, shape[at] - 1)] * weights[..., None]).sum(0)
    op = Resample(axis, tuple(taps))
    y = x.apply(op)
    dx = (op.gradient(case.normal(*y.shape), y, x)[0] + x).apply(ClipGradient(0, 1), x)
    image, dy = case.arrays.values()
    expected = [
        np.einsum("nhwc,ih,jw,kc->nijk", image, *matrices[1:], optimize=True),
        (np.einsum("nijk,ih,jw,kc->nhwc", dy, *matrices[1:], optimize=True) + image)
        * (image > 0)
        * (image < 1),
    ]
    assert assert_computes(case, [y, dx], expected) == ["Resample"] * 2
    parts = decompose(case.tracer.finish([y.index, dx.index]))
    for result, reference in zip(interpret(parts, [image, dy]), expected, strict=True):
        assert_close(result, reference)


@pytest.mark.parametrize("lengths", [(3, 16, 37), (1,) * 11, (2,) * 12, (600, 5)])
def test_joining_and_splitting_channels(lengths):
    case = fenced.Case(0)
    first, *others = (case.normal(3, 7, length) for length in lengths)
    joined = first.apply(Concat(2), *others)
    case.check(joined, joined[..., 1:-1], joined[:, :, :2], joined[:, 2])


@pytest.mark.parametrize("seed", range(24))
def test_the_gradients_of_a_3x3_depthwise_convolution_in_one_pass(seed):
    case = fenced.Case(seed)
    padding = tuple((case.integer(0, 1), case.integer(0, 1)) for _ in "yx")
    sizes = np.maximum((case.integer(1, 6), case.pick(1, 2, 4, 7, 131)), 3 - np.sum(padding, 1)).tolist()
    if seed % 6 == 0:  # The kernels slide down a narrow image.
        padding, sizes = ((1, 1), (1, 1)), (case.pick(9, 63), seed // 6 + 1)
    op = DepthwiseConv2D(Window((3, 3), (1 + seed % 2,) * 2, padding=padding))
    x = case.normal(
        case.integer(1, 2),
        *sizes,
        case.pick(3, 16, 37),
    )
    w = case.normal(1, 3, 3, x.shape[3])
    y = x.apply(op, w)
    dy = case.normal(*y.shape)
    bias_gradient = accumulated(case, dy.sum((0, 1, 2)))
    dx, dw = op.gradient(dy, y, x, w)
    dw = accumulated(case, dw)
    dx = dx + case.normal(*x.shape) if case.pick(True, False, False) else dx
    dx = dx.apply(case.pick(ClipGradient(0, 1), Mul()), case.pick(x, case.normal(*x.shape)))
    bias_gradients = bias_gradient, accumulated(case, dx.sum((0, 1, 2)))
    ran = case.check(y.apply(BiasAdd(), case.normal(x.shape[3])).clip(0, 1), dx, dw, *bias_gradients)
    assert [each.op.name for each in ran if "Depthwise" in each.op.name] == [
        "DepthwiseGradients",
        "DepthwiseConv2D",
    ]
