"""Shapes that change between calls, and shapes that are known only at run time."""

import tracemalloc

import jax
import numpy as np
import optax
import pytest

import onert_train as ot
from onert_train.backends.builtin import control
from onert_train.runtime import specializations as specializations
from onert_train.runtime.executor_factory import ExecutorFactory
from tests.formats.tflite_files import Sketch, assert_runs_like_litert, ints, normal, options
from tests.support import assert_close

FILTER, HEAD = normal(4, 5, 1, 2), normal(3, 4)
DENSE = options("FullyConnected")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


@pytest.fixture
def compilations(monkeypatch):
    kinds, create = [], ExecutorFactory.create
    monkeypatch.setattr(ExecutorFactory, "create", lambda self, x: kinds.append(x.kind) or create(self, x))
    return kinds


def trainer(model, optimizer=None, **arguments):
    return ot.Trainer(
        model, loss="mse", optimizer=optimizer or ot.optimizers.SGD(0.1), batch_size=4, **arguments
    )


def with_head(s, x):
    s.operator("FULLY_CONNECTED", [x, s.constant(HEAD, name="head"), -1], DENSE)
    return s


def sequence_model(batch=-1):
    """A VALID convolution along an open length, which a length of 1 does not fit."""
    s, valid = Sketch(), options("Conv2D", strideH=1, strideW=1, padding=1)
    x = s.open_input(batch, -1, 1, 2, name="signal")
    x = s.operator(
        "CONV_2D", [x, s.constant(FILTER, name="filter"), s.constant(normal(4), name="bias")], valid
    )
    return with_head(s, s.operator("MEAN", [x, ints(1, 2)], options("Reducer")))


def sequence_loss(weights, x, y):
    maps = jax.lax.conv_general_dilated(
        x, weights["filter"], (1, 1), "VALID", None, None, ("NHWC", "OHWI", "NHWC")
    )
    return (((maps + weights["bias"]).mean((1, 2)) @ weights["head"].T - y) ** 2).mean()


def centred(s, x):
    return s.operator("SUB", [x, s.operator("MEAN", [x, ints(0)], options("Reducer", keepDims=True))])


def minus_first(s, x):
    return s.operator("SUB", [x, s.operator("SLICE", [x, ints(0, 0), ints(1, 4)])])


def over_batch_size(s, x):
    shape = s.operator("SHAPE", [x], options("Shape", outType=2), dtype="int32")
    size = s.operator("SLICE", [shape, ints(0), ints(1)], dtype="int32")
    return s.operator("DIV", [x, s.operator("CAST", [size])])


def test_length_and_batch_may_change(path, compilations):
    model = ot.load(sequence_model().save(path))
    assert [weight.name for weight in ot.list_weights(model)] == ["filter", "bias", "head"]
    assert "float32[?, ?, 1, 2]" in repr(model)
    session = ot.Session(model)
    trainer(model)
    assert not compilations
    for shape in [(1, 5), (3, 9), (2, 30), (3, 9)]:
        assert_runs_like_litert(session, path, normal(*shape, 1, 2))
    with pytest.raises(ot.Error, match=r"'signal' .*\[samples, \?, 1, 2\].*has \[1, 9, 1, 3\]"):
        session.run([normal(1, 9, 1, 3)])
    with pytest.raises(ot.Error, match=r"cannot take \[1, 3, 1, 2\]: CONV_2D"):
        session.run([normal(1, 3, 1, 2)])


@pytest.mark.parametrize("batch", [-1, 1])
def test_all_lengths_share_the_weights_and_the_optimizer(path, batch):
    model = ot.load(sequence_model(batch).save(path))
    tuned, adam = trainer(model, ot.optimizers.Adam(0.01)), optax.adam(0.01, eps=1e-7)
    weights = dict(tuned.weights)
    state = adam.init(weights)
    for count, length in [(4, 6), (3, 11), (4, 6)]:
        x, y = normal(count, length, 1, 2), normal(count, 3)
        loss, gradients = jax.jit(jax.value_and_grad(sequence_loss))(weights, x, y)
        loss = float(loss)
        assert_close(tuned.gradients(x, y), gradients)
        assert tuned.evaluate(x, y)["loss"] == pytest.approx(loss, rel=1e-4)
        assert np.square(tuned.predict(x) - y).mean() == pytest.approx(loss, rel=1e-4)
        assert tuned.step(x, y) == pytest.approx(loss, rel=1e-4)
        updates, state = adam.update(gradients, state)
        weights = optax.apply_updates(weights, updates)
    assert_close(dict(tuned.weights), weights)
    history = tuned.fit(x, y, validation=(normal(5, 7, 1, 2), normal(5, 3)), epochs=2, progress=False)
    assert history["loss"][1] < history["loss"][0] and ot.gradcheck(model, x, y)


def test_plans_are_bounded_and_shared_by_batch_sizes(path, compilations, monkeypatch):
    monkeypatch.setattr(specializations, "MAX_SPECIALIZATIONS", 2)
    tuned, counts = trainer(ot.load(sequence_model().save(path)), ot.optimizers.SGD(1e-3)), []
    for count, length in [(4, 5), (3, 5), (4, 6), (1, 5), (4, 7), (2, 5), (4, 6)]:
        tuned.step(normal(count, length, 1, 2), normal(count, 3))
        counts.append(len(compilations))
    assert counts == [1, 1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize(
    ("mix", "expected"),
    [
        (centred, lambda x: x - x.mean(0)),
        (minus_first, lambda x: x - x[0]),
        (over_batch_size, lambda x: x / len(x)),
    ],
)
def test_an_open_batch_that_the_graph_mixes_is_run_whole(path, mix, expected):
    s = Sketch()
    model = ot.load(with_head(s, mix(s, s.open_input(-1, 4))).save(path))
    session, x, y, head = ot.Session(model), normal(7, 4), normal(7, 3), HEAD
    for count in (1, 7, 2):
        assert_runs_like_litert(session, path, x[:count])
    for rows in (slice(4), slice(4, 7)):
        features = expected(x[rows])
        head = head - 0.1 * 2 * (features @ head.T - y[rows]).T @ features / y[rows].size
    tuned = trainer(model)
    tuned.fit(x, y, shuffle=False, progress=False)
    assert_close(dict(tuned.weights), {"head": head})


def test_an_open_batch_that_constants_fix_runs_in_slices(path):
    s, x = Sketch(), normal(3, 2, 2)
    with_head(s, s.operator("RESHAPE", [s.open_input(-1, 2, 2), ints(1, 4)]))
    np.testing.assert_allclose(
        ot.Session(ot.load(s.save(path))).run([x])[0], x.reshape(3, 4) @ HEAD.T, rtol=1e-5
    )


def test_a_model_that_fits_one_odd_length_runs_and_trains_once_that_is_named(path):
    s, x = Sketch(), normal(1, 28)
    rows = s.operator("RESHAPE", [s.open_input(1, -1), ints(7, 4)])
    model = ot.load(with_head(s, rows).save(path))
    assert_runs_like_litert(ot.Session(model), path, x)
    with pytest.raises(ot.Error, match=r"shapes=\["):
        trainer(model)
    with pytest.raises(ot.Error, match=r"shapes must be \[\[1, \?\]\]"):
        ot.load(path, shapes=[(2, 28)])
    loss = trainer(ot.load(path, shapes=[x.shape])).step(x, np.zeros((7, 3), np.float32))
    assert loss == pytest.approx(np.square(x.reshape(7, 4) @ HEAD.T).mean(), rel=1e-5)


@pytest.mark.parametrize("runtime", [{}, {"executor": "parallel", "backends": ["xla"]}])
@pytest.mark.parametrize(
    ("kind", "fixed", "choices"),
    [
        ("RESHAPE", [], [ints(3, 4), ints(-1, 2), ints(3, 4)]),
        ("SLICE", [ints(0, 1)], [ints(2, 3), ints(1, -1), ints(0, 2)]),
        ("PAD", [], [ints([0, 1], [2, 0]), ints([0, 0], [0, 0])]),
    ],
)
def test_a_shape_may_come_from_an_input(path, runtime, kind, fixed, choices):
    s = Sketch()
    x = s.operator("NEG", [s.input(2, 6)])
    y = s.operator("RELU", [s.operator(kind, [x, *fixed, s.input(*choices[0].shape, dtype="int32")])])
    s.giving(y, s.operator("SHAPE", [y], options("Shape", outType=2), dtype="int32"), x)
    session = ot.Session(ot.load(s.save(path)), **runtime)
    for seed, choice in enumerate(choices):
        assert_runs_like_litert(session, path, normal(2, 6, seed=seed), choice)


def test_where(path):
    s = Sketch()
    mask = s.operator("GREATER", [s.input(1, 3, 4), s.input()], dtype="bool")
    s.operator("CAST", [s.operator("WHERE", [mask], dtype="int64", shape=(1, 3))])
    session = ot.Session(ot.load(s.save(path)))
    for threshold in (0, 1, 99):
        assert_runs_like_litert(session, path, normal(1, 3, 4), np.array(threshold, np.float32))
    with pytest.raises(ot.Error, match="2 runs cannot be joined"):
        session.run([normal(2, 3, 4), normal(2)])


def test_deferred_operators_keep_few_plans_and_explain_faults(path, compilations, monkeypatch):
    monkeypatch.setattr(control, "MAX_SPECIALIZATIONS", 2)
    s, counts = Sketch(), []
    x = s.operator("FULLY_CONNECTED", [s.input(1, 4), s.constant(normal(12, 4), name="w"), -1], DENSE)
    s.operator("RESHAPE", [x, s.input(2, dtype="int32")])
    session = ot.Session(model := ot.load(s.save(path)))
    for seed, rows in enumerate((1, 2, 1, 3, 1, 2)):
        assert session.run([normal(1, 4, seed=seed), ints(rows, -1)])[0].shape == (rows, 12 // rows)
        counts.append(len(compilations) - 1)
    assert counts == [1, 2, 2, 3, 3, 4]
    with pytest.raises(ot.Error, match=r"RESHAPE .*operator 1.*do not fill the shape \[5, 5\]"):
        session.run([normal(1, 4), ints(5, 5)])
    with pytest.raises(ot.Error, match=r"RESHAPE .*known only at run time"):
        trainer(model)


@pytest.mark.parametrize("runtime", [{}, {"sequence_limit": 1}])
def test_dynamic_tensors_are_freed_after_their_last_use(path, runtime):
    s, elements = Sketch(), 2**18
    x = s.operator("PAD", [s.input(1), s.input(1, 2, dtype="int32")])
    for _ in range(20):
        x = s.operator("NEG", [x])
    s.operator("SUM", [x, ints(0)], options("Reducer"))
    session, inputs = ot.Session(ot.load(s.save(path)), **runtime), [normal(1), ints([0, elements])]
    session.run(inputs)
    tracemalloc.start()
    (total,) = session.run(inputs)
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == inputs[0][0] and left < elements and 4 * elements < peak < 3 * 4 * elements
