"""The sequence kernels, against the unrolled layer and its gradient in float64."""

import numpy as np
import pytest

from onert_train.backends.native import program
from onert_train.backends.reference import evaluate
from onert_train.compiler.training.autodiff import pullback, with_saved_values
from onert_train.ops.composite import decompose
from onert_train.ops.composites.recurrent import GRU, LSTM, RNN
from tests.backends.native.fenced import Case, run

pytestmark = pytest.mark.usefixtures("isa")
LAYERS = [
    LSTM(repeats=True),
    LSTM(backwards=True, order="iofc", cell_clip=0.8),
    GRU(has_bias=True),
    GRU(backwards=True),
    GRU(resets_after=False, has_bias=True, repeats=True),
    GRU(backwards=True, resets_after=False),
    RNN(),
    RNN(backwards=True, rectifies=True),
]


@pytest.fixture(autouse=True)
def share_small_commands(monkeypatch):
    monkeypatch.setattr(program, "SHARED_WORK", 1)


def assert_computes(fused, unrolled, arrays, threads):
    values = {at: np.float64(x.data) for at, x in enumerate(unrolled.operands) if x.data is not None}
    values |= {
        at: x if x.dtype == bool else np.float64(x) for at, x in zip(unrolled.inputs, arrays, strict=True)
    }
    for operation in unrolled.operations:
        results = evaluate(operation.op, [values[x] for x in operation.inputs])
        values.update(zip(operation.outputs, results, strict=True))
    results, _ = run(fused, dict(zip(fused.inputs, arrays, strict=True)), threads)
    for result, y in zip(results, unrolled.outputs, strict=True):
        np.testing.assert_allclose(result, values[y], rtol=2e-5, atol=2e-5 * np.abs(values[y]).max())


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(10, 160))]
)
def test_both_passes(seed):
    case, op = Case(seed), LAYERS[seed % len(LAYERS)]
    rows, steps, size = case.pick(1, 2, 7, 15), case.integer(1, 3), case.pick(1, 5, 16, 29, 48, 70, 150)
    gates, states = op.gate_count * size, op.state_count
    inputs = [case.normal(case.pick(rows, rows, 1), steps, gates)]
    inputs += [case.given(case.random.normal(size=(gates, size)) / size**0.5), case.normal(rows, size)]
    inputs += [case.normal(case.pick(rows, 1), size) for _ in range(states - 1)]
    inputs += [case.normal(gates) for _ in range(isinstance(op, GRU) and op.has_bias)]
    wanted = range(len(inputs))
    inputs += [
        case.given(case.random.random((rows, steps, 1)) < 0.7, bool)
        for _ in range((seed + seed // 8 + 1) % 2)
    ]
    outputs = case.tracer.emit(op, *inputs)
    graph, arrays = case.tracer.finish(y.index for y in outputs), list(case.arrays.values())
    assert_computes(graph, decompose(graph), arrays, case.integer(1, 3))

    seeded = case.pick(range(states + 1), [0], [states])
    arrays += [np.float32(case.random.normal(size=outputs[at].shape)) for at in seeded]
    fused = pullback(with_saved_values(graph, graph.inputs[:1]), seeded, wanted)
    assert_computes(fused, pullback(decompose(graph), seeded, wanted), arrays, case.integer(1, 3))


def test_tanh_is_accurate_from_tiny_to_infinite():
    case, sizes = Case(0), np.geomspace(1e-20, 200, 2000)
    x = np.float32([*sizes, *-sizes, np.inf, -np.inf, np.nan]).reshape(-1, 1, 1)
    _, y = case.tracer.emit(RNN(), case.given(x), case.given([[0]]), case.given([[0]]))
    (result,), _ = run(case.tracer.finish([y.index]), case.arrays, 1)
    np.testing.assert_allclose(result, np.tanh(np.float64(x)), rtol=4e-7)
