"""The WHILE loops that Keras's recurrent layers become, against LiteRT and against the loops unrolled."""

import numpy as np
import pytest

import onert_train as ot
from onert_train.formats.tflite.operators import control
from tests.formats.tflite_files import Sketch, assert_runs_like_litert, ints, normal, options
from tests.support import assert_close

FEATURES, UNITS = 3, 4


def cell(b, kind, x, h, c, twist):
    """Emits a step as Keras spells it, and returns the new output and memory."""

    def op(name, *inputs):
        return b.operator(name, list(inputs))

    def dense(x, name, gates, width=UNITS, has_bias=False):
        kernel = b.constant(normal(gates * UNITS, width, seed=len(name)) / 2, name=name)
        bias = b.constant(normal(gates * UNITS, seed=len(name)), name=f"{name}_bias") if has_bias else -1
        return b.operator("FULLY_CONNECTED", [x, kernel, bias], options("FullyConnected"))

    def split(x, count):
        return b.several(
            "SPLIT", [np.array(1, np.int32), x], options("Split", numSplits=count), ["float32"] * count
        )

    projected = dense(x, "w", {"LSTM": 4, "RNN": 1}.get(kind, 3), FEATURES, has_bias=True)
    if kind == "RNN":
        return op("TANH", op("ADD", projected, dense(h, "recurrent", 1))), c
    if kind == "LSTM":
        write, keep, new, read = split(op("ADD", projected, dense(h, "recurrent", 4)), 4)
        write, keep = (keep, write) if twist == "gates" else (write, keep)
        c = op("ADD", op("MUL", op("LOGISTIC", keep), c), op("MUL", op("LOGISTIC", write), op("TANH", new)))
        return op("MUL", op("LOGISTIC", read), op("TANH", c)), c
    count = 2 if twist == "resets first" else 3
    xs, hs = split(projected, 3), split(dense(h, "recurrent", count, has_bias=count == 3), count)
    update, reset = (op("LOGISTIC", op("ADD", xs[at], hs[at])) for at in (0, 1))
    gated = op("MUL", reset, hs[2]) if count == 3 else dense(op("MUL", reset, h), "second", 1)
    rest = op("SUB", np.array(2 if twist == "one" else 1, np.float32), update)
    return op("ADD", op("MUL", update, h), op("MUL", rest, op("TANH", op("ADD", xs[2], gated)))), c


def keras_file(path, kind, twist="", steps=5, batch=2):
    """A layer that returns its sequence, with a mask where the first feature is negative."""
    s, shape = Sketch(), (batch, UNITS)
    x = s.operator("TRANSPOSE", [s.input(batch, steps, FEATURES), ints(1, 0, 2)])
    mask = s.operator("SLICE", [x, ints(0, 0, 0), ints(-1, -1, 1)])
    mask = s.operator("GREATER", [mask, np.array(0, np.float32)], dtype="bool", shape=(steps, batch, 1))
    s.graph.tensors[x].shape = [steps, batch, FEATURES]
    zeros = s.constant(np.zeros(shape, np.float32))
    carried = [
        s.constant(np.array(0, np.int32)),
        s.constant(np.zeros((steps, *shape), np.float32)),
        zeros,
        zeros,
        x,
        mask,
    ]
    condition, b = Sketch(s), Sketch(s)
    types = [(s.graph.tensors[at].shape, dtype) for at, dtype in zip(carried, "iffff?", strict=True)]
    (count, *_), (t, outputs, h, c, xs, masks) = (
        [each.input(*size, dtype=dtype) for size, dtype in types] for each in (condition, b)
    )
    condition.operator("LESS", [count, np.array(steps - (twist == "short"), np.int32)], dtype="bool")
    following = b.operator("ADD", [t, np.array(1, np.int32)], dtype="int32")
    new = cell(
        b, kind, b.operator("GATHER", [xs, np.array(0, np.int32) if twist == "index" else t]), h, c, twist
    )
    if twist == "masked":
        is_real = b.operator("GATHER", [masks, t], dtype="bool")
        new = [
            a if a == old else b.operator("SELECT_V2", [is_real, a, old])
            for a, old in zip(new, (h, c), strict=True)
        ]

    def corner(time, rest):
        time = b.operator("RESHAPE", [time, ints(1)], dtype="int32")
        return b.operator("CONCATENATION", [time, ints(rest, rest)], options("Concatenation"), dtype="int32")

    pieces = [
        b.operator("SLICE", [outputs, ints(0, 0, 0), corner(t, -1)]),
        b.operator("RESHAPE", [h if twist == "late" else new[0], ints(1, *shape)]),
        b.operator("SLICE", [outputs, corner(following, 0), ints(-1, -1, -1)]),
    ]
    b.giving(following, b.operator("CONCATENATION", pieces, options("Concatenation")), *new, xs, masks)
    s.operator("TRANSPOSE", [s.loop(carried, condition, b)[1], ints(1, 0, 2)])
    return s.save(path)


def names(model):
    return [operation.op.name for operation in model.graph.operations]


def gradients(path, x):
    trainer = ot.Trainer(ot.load(path), loss="mse", optimizer=ot.optimizers.SGD(0.1), batch_size=len(x))
    return trainer.gradients(x, normal(*x.shape[:2], UNITS))


@pytest.mark.parametrize(
    ("kind", "twist"), [("LSTM", "masked"), ("GRU", ""), ("GRU", "resets first"), ("RNN", "")]
)
def test_a_layer_is_recognised(tmp_path, monkeypatch, kind, twist):
    path, x = keras_file(tmp_path / "model.tflite", kind, twist, steps=2), normal(2, 2, FEATURES)
    model = ot.load(path)
    assert kind in names(model)
    assert_runs_like_litert(ot.Session(model), path, x)
    fused = gradients(path, x)
    monkeypatch.setattr(control, "as_recurrent_layer", None)
    assert_close(fused, gradients(path, x))


@pytest.mark.parametrize(
    ("kind", "twist"),
    [("LSTM", "gates"), ("GRU", "one"), ("RNN", "short"), ("RNN", "index"), ("RNN", "late")],
)
def test_a_loop_that_differs_stays_what_it_is(tmp_path, kind, twist):
    path = keras_file(tmp_path / "model.tflite", kind, twist, steps=3)
    model = ot.load(path)
    assert kind not in names(model)
    assert_runs_like_litert(ot.Session(model), path, normal(2, 3, FEATURES))


def test_the_graph_does_not_grow_with_the_steps(tmp_path):
    short, long = (keras_file(tmp_path / f"{steps}.tflite", "LSTM", steps=steps) for steps in (50, 2000))
    assert names(ot.load(short)) == names(ot.load(long))
