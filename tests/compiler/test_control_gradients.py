"""Training through branches and loops whose course depends on the data, against jax.grad."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.reference import evaluate
from onert_train.formats.importing.control_flow import trace_if, trace_while
from onert_train.formats.importing.tracing import FileTracer
from onert_train.ir import FLOAT32, INT32, TensorType
from onert_train.ops.comparison import Less
from onert_train.ops.composites.shapes import stack, unstack
from onert_train.ops.labels import SameArgMax
from onert_train.ops.matmul import fully_connected
from tests.support import assert_close, small_classifier

RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.standard_normal((3, 3), np.float32) * 0.6 for name in ("first", "inner", "other")}
X, Y = RANDOM.standard_normal((2, 4, 3), np.float32)
TRIPS = np.array([[0], [3], [1], [5]], np.int32)


def model_of(function):
    tracer = FileTracer(evaluate)
    x, trips = (
        tracer.input(TensorType(FLOAT32, (1, 3)), "x"),
        tracer.input(TensorType(INT32, (1, 1)), "trips"),
    )
    weights = {name: tracer.constant(array, name) for name, array in WEIGHTS.items()}
    return replace(small_classifier(), graph=tracer.finish([function(weights, x, trips).index]))


def ours(w, x, trips):
    """A recurrence that starts from constants, with a branch inside it."""
    x = fully_connected(x, w["first"])

    def body(state):
        count, h, total = state
        (h,) = trace_if(
            count.apply(Less(), 2),
            lambda: [(fully_connected(h, w["inner"]) + x).tanh()],
            lambda: [fully_connected(h * x, w["other"])],
        )
        return [count + 1, h, total + h]

    start = [trips.lift([[0]]), x.lift(np.ones((1, 3))), x.lift(np.zeros((1, 3)))]
    return trace_while(lambda state: [state[0].apply(Less(), trips)], body, start)[2] + x


def theirs(w, x, trips):
    x, h, total = w["first"] @ x, jnp.ones(3), 0
    for count in range(trips):
        h = jnp.tanh(w["inner"] @ h + x) if count < 2 else w["other"] @ (h * x)
        total += h
    return total + x


@pytest.mark.parametrize("backend", ["native", "reference", "xla"])
def test_a_loop_with_a_branch_inside(backend):
    trainer = ot.Trainer(
        model_of(ours), loss="mse", optimizer=ot.optimizers.SGD(), backends=[backend, "reference"]
    )

    def loss(w):
        return ((jnp.stack([theirs(w, x, n) for x, (n,) in zip(X, TRIPS, strict=True)]) - Y) ** 2).mean()

    assert_close(trainer.gradients([X, TRIPS], Y), jax.grad(loss)(WEIGHTS))
    assert trainer.step([X, TRIPS], Y) > trainer.step([X, TRIPS], Y)


def test_gradcheck_passes_through_a_loop():
    assert ot.gradcheck(model_of(ours), [X, TRIPS], Y).ok


def test_an_operation_without_a_gradient_inside_a_branch_is_named():
    def blocked(w, x, trips):
        h = fully_connected(x, w["first"])
        return trace_if(trips.apply(Less(), 2), lambda: [h * h.apply(SameArgMax(), h)], lambda: [h])[0]

    with pytest.raises(ot.Error, match="SameArgMax has no gradient"):
        ot.Trainer(model_of(blocked), loss="mse", optimizer=ot.optimizers.SGD())


def test_the_gradients_of_a_sequences_steps_are_joined_and_not_padded():
    class Names(ot.observers.Observer):
        def on_compile(self, stage, graph):
            names.update(operation.op.name for operation in graph.operations)

    b, names = ot.Builder(), set()
    steps = unstack(b.dense(b.input([1, 5, 2]), 3), 1)
    model = b.finish(stack([step * float(time + 1) for time, step in enumerate(steps)], 2))
    ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(), observers=[Names()])
    assert "SliceGradient" not in names and ot.gradcheck(model).ok
