"""IF and WHILE, against LiteRT."""

import jax
import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.builtin import control
from onert_train.formats.importing import control_flow, tracing
from tests.formats.tflite_files import Sketch, assert_runs_like_litert, constants, ints, normal, options
from tests.support import assert_close

X, W, BIAS, HEAD = normal(1, 4), normal(4, 4), normal(4), normal(2, 4)
DENSE = options("FullyConnected")
RUNTIMES = [
    {},
    {"backends": ["reference"], "executor": "dataflow"},
    {"backends": ["xla"], "executor": "parallel"},
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def number(value):
    return np.array(value, np.int32)


def names(model):
    return {operation.op.name for operation in model.graph.operations}


def trainer(model, **arguments):
    return ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(0.5), batch_size=3, **arguments)


def counted_loop(s, trips, carried, advance):
    """Emits `for _ in range(trips): carried = advance(body, *carried)`. `carried` are pairs of a tensor and shape."""
    condition, body = Sketch(s), Sketch(s)
    (i, limit, *_), (j, same, *state) = (
        [each.input(dtype="int32"), each.input(dtype="int32"), *(each.input(*shape) for _, shape in carried)]
        for each in (condition, body)
    )
    condition.operator("LESS", [i, limit], dtype="bool")
    body.giving(body.operator("ADD", [j, number(1)], dtype="int32"), same, *advance(body, *state))
    return s.loop([number(0), trips, *(tensor for tensor, _ in carried)], condition, body)[2:]


def recurrent(trips=None):
    """As Keras writes one: a constant initial state, a weight that is handed round, and one in the body."""

    def advance(body, h, x, w):
        mixed = body.operator("FULLY_CONNECTED", [h, w, body.constant(BIAS, name="bias")], DENSE)
        gated = body.operator("MUL", [body.operator("ADD", [mixed, x]), h])
        return body.operator("LOGISTIC", [gated], shape=(1, 4)), x, w

    s = Sketch()
    start, x, w = s.constant(np.ones_like(X), name="start"), s.input(1, 4), s.constant(W, name="w")
    count = s.input(dtype="int32") if trips is None else number(trips)
    h, *_ = counted_loop(s, count, [(start, (1, 4)), (x, (1, 4)), (w, (4, 4))], advance)
    s.operator("FULLY_CONNECTED", [h, s.constant(HEAD, name="head"), -1], DENSE)
    return s


def branching(s, x, condition):
    then, otherwise = Sketch(s), Sketch(s)
    then.operator("FULLY_CONNECTED", [then.input(1, 4), then.constant(W, name="w"), -1], DENSE, shape=(1, 4))
    otherwise.operator("ADD", [otherwise.input(1, 4), otherwise.constant(BIAS, name="bias")], shape=(1, 4))
    return s.branch([condition, x], then, otherwise)


def is_positive(s, x):
    total = s.operator("SUM", [x, ints(0, 1)], options("Reducer"))
    return s.operator("GREATER", [total, np.zeros((), np.float32)], dtype="bool")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_branch_inside_loops_inside_loops(path, runtime):
    def inner(body, x):
        return [body.operator("NEG", branching(body, x, is_positive(body, x)), shape=(1, 4))]

    s = Sketch()
    x, trips = s.input(1, 4), s.input(dtype="int32")
    outer = counted_loop(
        s, trips, [(x, (1, 4))], lambda b, x: counted_loop(b, number(2), [(x, (1, 4))], inner)
    )
    s.operator("ABS", outer)
    model = ot.load(s.save(path))
    session = ot.Session(model, **runtime)
    for sign, count in [(1, 3), (-1, 2), (1, 0)]:
        assert_runs_like_litert(session, path, sign * X, number(count))
    assert sorted(weight.name for weight in ot.list_weights(model)) == ["bias", "w"]
    assert [operand.name for operand in model.graph.operands].count("w") == 1


def test_each_sample_takes_its_own_branch(path):
    s = Sketch()
    x = s.input(1, 4)
    branching(s, x, is_positive(s, x))
    (result,) = ot.Session(ot.load(s.save(path))).run([np.concatenate([abs(X), -abs(X)])])
    np.testing.assert_allclose(result, np.concatenate([abs(X) @ W.T, BIAS - abs(X)]), rtol=1e-5)


@pytest.mark.parametrize(("holds", "weight"), [(True, "w"), (False, "bias")])
def test_a_known_condition_inlines_its_branch(path, holds, weight):
    s = Sketch()
    branching(s, s.input(1, 4), np.array(holds))
    model = ot.load(s.save(path))
    assert "If" not in names(model) and list(trainer(model).weights) == [weight]
    assert_runs_like_litert(ot.Session(model), path, X)


def test_an_unrolled_loop_trains_natively_and_exports(path, tmp_path):
    def loss(weights):
        h = np.ones((3, 4))
        for _ in range(5):
            h = jax.nn.sigmoid((h @ weights["w"].T + weights["bias"] + x) * h)
        return ((h @ weights["head"].T - y) ** 2).mean()

    model, x, y = ot.load(recurrent(5).save(path)), normal(3, 4), normal(3, 2)
    assert {w.name: w.kind for w in ot.list_weights(model)} == {
        "w": "kernel",
        "bias": "bias",
        "head": "kernel",
    }
    assert {operation.origin.kind for operation in model.graph.operations} == {"WHILE", "FULLY_CONNECTED"}
    tuned = trainer(model, backends=["native"])
    assert_close(tuned.gradients(x, y), jax.grad(loss)({"w": W, "bias": BIAS, "head": HEAD}))
    tuned.step(x, y)
    tuned.export(out := tmp_path / "out.tflite")
    np.testing.assert_array_equal(constants(ot.load(out))["bias"], tuned.weights["bias"])
    assert_runs_like_litert(ot.Session(ot.load(out)), out, X)


def test_a_long_loop_stays_a_loop(path):
    model = ot.load(recurrent(control_flow.MAX_UNROLLED_TRIPS + 1).save(path))
    assert "While" in names(model)
    assert_runs_like_litert(ot.Session(model), path, X)


def test_a_data_dependent_loop_trains(path):
    model = ot.load(recurrent().save(path))
    x, y = [normal(3, 4), ints(1, 4, 0)], normal(3, 2)
    assert ot.gradcheck(model, x, y)
    tuned = trainer(model)
    assert tuned.step(x, y) > tuned.step(x, y)


def test_carried_shapes_may_change(path):
    s, join = Sketch(), options("Concatenation", axis=0)
    x, trips = s.input(1, 4), s.input(dtype="int32")
    grown = counted_loop(s, trips, [(x, (1, 4))], lambda b, x: [b.operator("CONCATENATION", [x, X], join)])
    s.operator("FULLY_CONNECTED", [*grown, HEAD, -1], DENSE)
    session = ot.Session(ot.load(s.save(path)))
    for count in (3, 0, 1):
        assert_runs_like_litert(session, path, -X, number(count))


def test_branches_may_differ_in_shape(path):
    s = Sketch()
    same, twice = Sketch(s), Sketch(s)
    same.operator("NEG", [same.input(1, 4)])
    twice.operator("CONCATENATION", [twice.input(1, 4), X], options("Concatenation", axis=1))
    s.branch([s.input(dtype="bool"), s.input(1, 4)], same, twice)
    session = ot.Session(ot.load(s.save(path)))
    for holds in (True, False):
        assert_runs_like_litert(session, path, np.array(holds), X)


def test_an_unsupported_operator_in_a_loop_matters_only_if_its_result_does(path):
    s = Sketch()
    x, trips = s.input(1, 4), s.input(dtype="int32")
    results = counted_loop(
        s,
        trips,
        [(x, (1, 4))] * 2,
        lambda b, x, y: [b.operator("NEG", [x]), b.operator("CUSTOM", [y], shape=(1, 4))],
    )
    with pytest.raises(ot.Error, match=r"WHILE .*: CUSTOM.*\(operator 2\) of subgraph 2: .*not supported"):
        ot.Session(ot.load(s.save(path)))
    model = ot.load(s.giving(results[0]).save(path.with_name("first.tflite")))
    np.testing.assert_array_equal(ot.Session(model).run([X, number(3)])[0], -X)


def test_nested_loops_share_the_limit_on_trips(path, monkeypatch):
    monkeypatch.setattr(control, "MAX_TRIPS", 30)
    monkeypatch.setattr(control_flow, "MAX_UNROLLED_TRIPS", 0)

    def inner(s, x):
        return counted_loop(s, number(9), [(x, (1, 4))], lambda b, x: [b.operator("NEG", [x])])

    s = Sketch()
    s.giving(*counted_loop(s, s.input(dtype="int32"), [(s.input(1, 4), (1, 4))], inner))
    session = ot.Session(ot.load(s.save(path)))
    with pytest.raises(ot.Error, match=r"WHILE .* has not ended after 30 trips"):
        session.run([number(4), X])
    np.testing.assert_array_equal(session.run([number(3), X])[0], -X)


def chain(depth, calls=1):
    """Each subgraph branches into the next, `calls` times."""
    levels = [Sketch()]
    levels += [Sketch(levels[0]) for _ in range(depth)]
    inputs = [(each.input(dtype="bool"), each.input(1, 4)) for each in levels]
    levels[-1].operator("NEG", [inputs[-1][1]], shape=(1, 4))
    for at in reversed(range(depth)):
        flag, x = inputs[at]
        for _ in range(calls):
            (x,) = levels[at].branch([flag, flag, x], levels[at + 1], levels[at + 1])
    return levels


def test_limits_on_nesting(tmp_path, monkeypatch):
    def session(levels):
        return ot.Session(ot.load(levels[0].save(tmp_path / f"{len(levels)}.tflite")))

    np.testing.assert_array_equal(session(chain(tracing.MAX_NESTING)).run([np.array(True), X])[0], -X)
    with pytest.raises(ot.Error, match="nested more than 8 deep"):
        session(chain(tracing.MAX_NESTING + 1))
    recursive = chain(2)
    recursive[1].graph.operators[0].builtinOptions.elseSubgraphIndex = 1
    with pytest.raises(ot.Error, match="subgraph 1 calls itself"):
        session(recursive)
    monkeypatch.setattr(tracing, "MAX_SUBGRAPH_WORK", 2000)
    with pytest.raises(ot.Error, match="steps to trace"):
        session(chain(7, calls=20))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda m: setattr(m.subgraphs[0].operators[0].builtinOptions, "bodySubgraphIndex", 9),
            "no subgraph 9",
        ),
        (lambda m: m.subgraphs[2].outputs.pop(), "carries 5 value.*gives 4"),
        (lambda m: m.subgraphs[1].inputs.pop(), "takes 4 input"),
        (lambda m: setattr(m.subgraphs[1], "outputs", [0]), "must be boolean"),
        (lambda m: m.subgraphs[2].operators[1].inputs.append(0), "FULLY_CONNECTED .* of subgraph 2"),
    ],
)
def test_damage_is_named(path, damage, message):
    damage((s := recurrent()).model)
    with pytest.raises(ot.Error, match=f"damaged.*WHILE.*{message}"):
        ot.load(s.save(path))
