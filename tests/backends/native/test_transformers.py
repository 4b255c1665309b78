"""The kernels and fusions that transformers need, against the reference backend in float64."""

import math

import numpy as np
import pytest

from onert_train.backends.native import program
from onert_train.backends.reference import evaluate
from onert_train.ir import FLOAT32, INT32, INT64, Phase, Storage, TensorType
from onert_train.ir.errors import DataError
from onert_train.ops import comparison, elementwise, maths, movement, reduction, step
from onert_train.ops.composite import decompose
from onert_train.ops.composites.attention import Attention
from onert_train.ops.indexing import Gather, ScatterAdd
from onert_train.ops.matmul import MatMul
from onert_train.ops.normalization import Normalize, NormalizeGradient
from onert_train.ops.value import Tracer
from tests.backends.native.fenced import Case, run
from tests.ops.harness import interpret
from tests.support import run_graph

pytestmark = pytest.mark.usefixtures("isa")
seeds = pytest.mark.parametrize("seed", range(20))
TYPES = (np.bool_, np.int8, np.uint8, np.int16, np.int32, np.int64, np.float32)
SPECIAL = [-np.inf, -1e30, -3, -1, -0.5, 0, 0.5, 1, 2, 3, 1e30, np.inf, np.nan]


@pytest.fixture(autouse=True)
def share_small_commands(monkeypatch):
    monkeypatch.setattr(program, "SHARED_WORK", 64)


def names(operations):
    return [operation.op.name for operation in operations]


@pytest.mark.parametrize(
    ("op", "exact", "low", "high"),
    [
        (maths.Tanh(), np.tanh, 1e-20, 100),
        (maths.Erf(), np.vectorize(math.erf), 1e-20, 100),
        (maths.Gelu(), np.vectorize(lambda x: x * math.erfc(-x / 2**0.5) / 2), 1e-20, 100),
        (elementwise.Log(), np.log, 1e-37, 1e38),
        (elementwise.Log(), np.log, 0.5, 2.1),
        (elementwise.Softplus(), lambda x: np.logaddexp(x, 0), -1e-5, -80),
    ],
)
def test_relative_error(op, exact, low, high):
    case = Case(0)
    x = case.given(np.geomspace(low, high, 5000))
    case.check(x.apply(op) / case.given(exact(case.arrays[x.index].astype(np.float64))), tolerance=4e-7)


def test_infinities_and_nan():
    case = Case(0)
    a, b = case.given(np.reshape(SPECIAL, (-1, 1))), case.given(SPECIAL)
    unary = (maths.Tanh, maths.Erf, maths.Floor, maths.Round, elementwise.Log, elementwise.Softplus)
    binary = (maths.Maximum, maths.Minimum, maths.Pow, maths.Remainder, comparison.Less, comparison.LessEqual)
    results = [*(b.apply(kind()) for kind in unary), *(a.apply(kind(), b) for kind in binary)]
    graph = case.tracer.finish(y.index for y in results)
    for operation, actual in zip(graph.operations, run(graph, case.arrays, 1)[0], strict=True):
        (expected,) = evaluate(operation.op, [case.arrays[x] for x in operation.inputs])
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=operation.op.name)


@seeds
def test_maxima(seed):
    case = Case(seed)
    x = case.random.normal(size=[case.pick(1, 3, 19, 70) for _ in range(3)])
    x.flat[case.integer(0, x.size - 1)] = np.nan
    axes = tuple(axis for axis in range(3) if case.pick(True, False))
    case.check(case.given(x).apply(reduction.Max(axes)))


@pytest.mark.parametrize("dtype", TYPES)
def test_every_element_type_is_cast_selected_and_moved(dtype):
    case = Case(0)
    x, other = (case.given(case.random.uniform(0, 3, shape).round(1), dtype) for shape in [(5, 3, 19), (19,)])
    ranges = (range(4, 0, -2), range(1, 3), range(2, 19, 3))
    case.check(
        *(x.apply(elementwise.Cast(np.dtype(each))) for each in TYPES),
        x.apply(comparison.Less(), other).apply(comparison.Select(), x, other),
        x.transpose((2, 0, 1)),
        x.apply(movement.Slice(ranges)).apply(movement.SliceGradient(ranges, x.shape)),
        x.apply(movement.Pad(((0, 0), (1, 2), (3, 0)), 1)),
        x.apply(movement.Concat(1), other.broadcast_to((5, 2, 19))),
    )


def test_large_integers_keep_every_bit():
    case = Case(0)
    a, b = case.given([2**62 + 1, -(2**53) - 1, 7], INT64), case.given([2**62, 3, -(2**63)], INT64)
    case.check(a + b, a - b, a * b, a.apply(comparison.Equal(), b), a.apply(maths.Minimum(), b))


@seeds
def test_transposes(seed):
    case = Case(seed)
    x = case.normal(case.pick(1, 2, 5), *(case.pick(3, 4, 9, 67, 130) for _ in "ab"))
    case.check(x.transpose((0, 2, 1)), x.transpose((2, 1, 0)), x.transpose((2, 0, 1)))


@seeds
def test_a_product_reads_and_writes_through_transposes(seed):
    case = Case(seed)
    rows, depth, columns = (case.pick(1, 5, 16, 33, 72) for _ in range(3))
    op = MatMul(case.pick(True, False), case.pick(True, False))

    def turned(*shape):
        order = case.random.permutation(len(shape))
        return case.normal(*np.take(shape, np.argsort(order)).tolist()).transpose(order.tolist())

    a = turned(2, 3, *((depth, rows) if op.transpose_a else (rows, depth)))
    b = turned(*case.pick((2, 3), (2, 1), (3,)), *((columns, depth) if op.transpose_b else (depth, columns)))
    case.check(a.apply(op, b).transpose(case.random.permutation(4).tolist()))


@pytest.mark.parametrize("divides", [False, True])
def test_attention_in_parts_and_its_gradient_copy_nothing(divides):
    case = Case(0)

    def scaled(x):
        return x / case.given(3) if divides else case.given(0.3) * x

    q, v = (case.normal(2, 19, 3, 8).transpose((0, 2, 1, 3)) for _ in "qv")
    k = case.normal(2, 19, 3, 8).transpose((0, 2, 3, 1))
    mask = case.given(np.where(case.random.random((2, 1, 1, 19)) < 0.3, np.finfo(FLOAT32).min, 0))
    scores = scaled(q.apply(MatMul(), k)) + mask
    weights = scores.apply(reduction.Softmax(3))
    (d_scores,) = reduction.Softmax(3).gradient(case.normal(*weights.shape), weights, scores)
    dk = q.apply(MatMul(transpose_a=True), scaled(d_scores)).transpose((0, 3, 1, 2))
    operations = case.check(weights.apply(MatMul(), v).transpose((0, 2, 1, 3)), dk)
    assert "SoftmaxGradient" in names(operations) and "Transpose" not in names(operations)


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize(
    ("order", "shape"), [((2, 0, 3, 1, 4), (1, 101, 3, 1, 20)), ((3, 1, 2, 0, 4), (7, 2, 2, 3, 5))]
)
def test_attention_reads_and_writes_a_joint_projection_in_place(order, shape, saves):
    case, op = Case(0), Attention(0.3, saves_weights=saves)
    joined = case.normal(*shape).transpose(order)
    q, k, v = (joined[at] for at in range(3))
    y = q.apply(op, k, v)
    dy = case.normal(*y.shape[2::-1], y.shape[3]).transpose((2, 1, 0, 3))
    dq, *others = (x.reshape((1, *x.shape)) for x in op.gradient(dy, y, q, k, v))
    dx = dq.apply(movement.Concat(0), *others).transpose(np.argsort(order))
    graph = case.tracer.finish([y.transpose((0, 2, 1, 3)).index, dx.index])
    expected = interpret(decompose(graph), [case.arrays[x] for x in graph.inputs])
    for threads in (1, 3):
        results, operations = run(graph, case.arrays, threads)
        assert names(operations) == ["Attention", "AttentionGradient"]
        assert len(operations[0].outputs) == 1 + saves
        for result, reference in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, reference, atol=1e-5)


@pytest.mark.parametrize("keeps_normalized", [False, True])
def test_layer_normalisation_takes_in_its_scale_and_offset(keeps_normalized):
    case = Case(0)
    normalized = case.normal(2, 5, 37).apply(Normalize(1e-5))
    y = case.normal(37) + normalized * case.normal(1, 37)
    operations = case.check(y, *[normalized] * keeps_normalized)
    assert names(operations) == ["Normalize", *["Mul"] * keeps_normalized]


def test_a_vector_added_to_a_product_is_its_bias():
    case = Case(0)
    y = case.normal(10, 7).apply(MatMul(), case.normal(7, 9)).reshape((2, 5, 9))
    assert names(case.check(case.normal(9) + y + case.normal(2, 5, 9))) == ["MatMul"]


def test_a_chain_is_not_fused_across_an_overwrite_of_its_input():
    case = Case(0)
    scale = case.normal(9)
    y = case.normal(5, 9) * scale
    updated = scale.apply(step.Assign(), case.normal(9))
    case.check(y + case.normal(9), updated)


@pytest.mark.parametrize("centers", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_a_norm_with_a_scale_is_one_kernel_each_way(centers, adds):
    case = Case(0)
    x, scale = case.normal(5, 37), case.normal(37)
    y = x.apply(Normalize(1e-5, centers)) * scale
    dx = (case.normal(5, 37) * scale).apply(NormalizeGradient(1e-5, centers), x)
    assert len(case.check(y, case.normal(5, 37) + dx if adds else dx)) == 2


@pytest.mark.parametrize(("shape", "centers"), [((3, 23, 37), True), ((1, 5, 16), False), ((2, 1100), True)])
def test_a_norms_gradient_sums_for_its_scale_and_offset(shape, centers):
    case, rows = Case(0), range(len(shape) - 1)
    x, dy, addend, scale = (
        case.normal(*shape),
        case.normal(*shape),
        case.normal(*shape),
        case.normal(shape[-1]),
    )
    normalized = x.apply(Normalize(1e-5, centers))
    y = normalized * scale
    sums = [dy.sum(rows)] * centers + [(dy * normalized).sum(rows)]
    dx = (dy * scale).apply(NormalizeGradient(1e-5, centers), x) + addend
    assert sorted(set(names(case.check(y, dx, *sums))) - {"Reshape"}) == [
        "Normalize",
        "NormalizeGradient",
        "Sum",
    ]


@pytest.mark.parametrize("keep", [0, 1])
def test_an_embeddings_gradient_accumulates_in_place(keep):
    case = Case(0)
    total = case.normal(7, 19) if keep else case.given(np.full((7, 19), np.nan))
    dx = case.normal(30, 19).apply(ScatterAdd(0, 7), case.given(case.random.integers(-7, 5, 30), INT32))
    assert len(case.check(total.apply(step.Accumulate(), dx, case.given(keep)))) == 1


@pytest.mark.parametrize("op", [Gather(0), ScatterAdd(0, 40)])
@pytest.mark.parametrize("index", [40, -41, 2**32, -(2**63)])
def test_an_index_out_of_range_is_named_and_never_followed(op, index):
    case = Case(0)
    with pytest.raises(DataError, match=f"index {index} in a table of 40 entries"):
        case.check(case.normal(40, 19).apply(op, case.given([*range(39), index], INT64)))


@pytest.mark.parametrize("threads", [1, 2])
def test_an_index_out_of_range_stops_the_update(threads):
    tracer, table = Tracer(), np.ones((4, 19), FLOAT32)
    variable = tracer.declare(Storage.VARIABLE, TensorType.of(table), "table")
    rows = variable.apply(Gather(0), tracer.declare(Storage.INPUT, TensorType(INT32, (4,))))
    tracer.emit(step.Assign(), variable, rows + 1)
    graph = tracer.finish([])
    *forward, assign = graph.operations
    graph = graph.with_operations([*forward, assign._replace(phase=Phase.UPDATE)])
    with pytest.raises(DataError, match="index 4"):
        run_graph(graph, [np.array([0, 1, 2, 4], INT32)], ("native",), threads, {"table": table})
    assert (table == 1).all()
    run_graph(graph, [np.array([0, 1, 2, 3], INT32)], ("native",), threads, {"table": table})
    assert (table == 2).all()
