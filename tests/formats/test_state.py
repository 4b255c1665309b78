"""Fused recurrent layers and variables, over several calls, against LiteRT."""

from itertools import count

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import onert_train as ot
from tests.formats.tflite_files import Sketch, ints, normal, options

TANH, RELU = 4, 1
SEEDS = count()


def weight(*shape):
    return normal(*shape, seed=next(SEEDS)) / 2


def lstm(coupled=False, peepholes=False, projected=False):
    """Three inputs and four cells; two outputs if projected."""
    width = 2 if projected else 4

    def gates(*shape, number=4):
        return [-1 if coupled else weight(*shape), *(weight(*shape) for _ in range(number - 1))]

    seen = gates(4, number=3) if peepholes else [-1] * 3
    projection = [weight(2, 4), weight(2)] if projected else [-1, -1]
    return [*gates(4, 3), *gates(4, width), *seen, *gates(4), *projection]


def rnn():
    return [weight(4, 3), weight(4, 4), weight(4)]


def sequence_lstm(shape, inputs, **fields):
    chosen = options("UnidirectionalSequenceLSTM", **{"fusedActivationFunction": TANH, **fields})
    return "UNIDIRECTIONAL_SEQUENCE_LSTM", shape, inputs, chosen, 1


# A tuple among the inputs is the shape of a state.
STATE, SEQUENCE, TIME_MAJOR = (2, 4), (2, 5, 3), (5, 2, 3)
RECURRENT = [
    sequence_lstm(SEQUENCE, [*lstm(), STATE, STATE]),
    sequence_lstm(
        TIME_MAJOR, [*lstm(coupled=True), STATE, STATE], timeMajor=True, fusedActivationFunction=RELU
    ),
    sequence_lstm(
        SEQUENCE, [*lstm(peepholes=True, projected=True), (2, 2), STATE], cellClip=0.4, projClip=0.6
    ),
    sequence_lstm(SEQUENCE, [*lstm(peepholes=True), STATE, STATE, *(weight(4) for _ in range(4))]),
    ("LSTM", (2, 3), [*lstm(), STATE, STATE], options("LSTM", fusedActivationFunction=TANH), 1),
    *[
        (
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            TIME_MAJOR if merges else SEQUENCE,  # LiteRT overlaps the rows of a merged batch-major output.
            [*lstm(), *lstm(peepholes=True), *[STATE] * 4, *[-1] * 9],
            options(
                "BidirectionalSequenceLSTM",
                fusedActivationFunction=TANH,
                mergeOutputs=merges,
                timeMajor=merges,
            ),
            2 - merges,
        )
        for merges in (False, True)
    ],
    ("RNN", (2, 3), [*rnn(), STATE], options("RNN", fusedActivationFunction=TANH), 1),
    (
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        SEQUENCE,
        [*rnn(), STATE],
        options("SequenceRNN", fusedActivationFunction=RELU),
        1,
    ),
    (
        "BIDIRECTIONAL_SEQUENCE_RNN",
        SEQUENCE,
        [*rnn(), STATE, *rnn(), STATE, -1, -1, -1],
        options("BidirectionalSequenceRNN", fusedActivationFunction=TANH),
        2,
    ),
]


def save_recurrent(folder, kind, shape, inputs, options, outputs):
    s = Sketch()
    tensors = [s.tensor(x, isVariable=True) if isinstance(x, tuple) else x for x in inputs]
    s.several(kind, [s.input(*shape), *tensors], options, ["float32"] * outputs)
    return s.save(folder / "model.tflite")


def litert_calls(path, inputs):
    litert = Interpreter(
        str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    )
    litert.allocate_tensors()
    for x in inputs:
        litert.set_tensor(litert.get_input_details()[0]["index"], x)
        litert.invoke()
        yield [litert.get_tensor(detail["index"]) for detail in litert.get_output_details()]


def assert_close(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("row", RECURRENT, ids=lambda row: row[0])
def test_recurrent_layer_carries_its_state_as_litert_does(tmp_path, row):
    path, inputs = save_recurrent(tmp_path, *row), [normal(*row[1], seed=seed) for seed in range(3)]
    session, wanted = ot.Session(ot.load(path)), list(litert_calls(path, inputs))
    for x, outputs in zip(inputs, wanted, strict=True):
        assert_close(session.run([x]), outputs)
    session.reset()
    assert_close(session.run([inputs[0]]), wanted[0])


def test_every_weight_of_a_fused_lstm_trains(tmp_path):
    model = ot.load(
        save_recurrent(
            tmp_path, *sequence_lstm(SEQUENCE, [*lstm(peepholes=True, projected=True), (2, 2), STATE])
        )
    )
    assert [weight.frozen_because for weight in ot.list_weights(model)] == [None] * 17
    assert ot.gradcheck(model).ok


def handle(s, name):
    return s.operator(
        "VAR_HANDLE", [], options("VarHandle", sharedName=name, container=""), type=schema.TensorType.RESOURCE
    )


def streaming():
    """A dense layer over the last three inputs, whose kernel is a variable too."""
    s = Sketch()
    start = Sketch(s)
    for name, first in [("window", normal(1, 4)), ("kernel", normal(2, 6))]:
        start.several("ASSIGN_VARIABLE", [handle(start, name), start.constant(first, name=name)], dtypes=())
    s.several("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=1), dtypes=())
    window = handle(s, "window")
    past = s.operator("READ_VARIABLE", [window], shape=(1, 4))
    joined = s.operator("CONCATENATION", [past, s.input(1, 2)], options("Concatenation", axis=1))
    s.several("ASSIGN_VARIABLE", [window, s.operator("SLICE", [joined, ints(0, 2), ints(1, 4)])], dtypes=())
    kernel = s.operator("READ_VARIABLE", [handle(s, "kernel")], shape=(2, 6))
    s.operator("FULLY_CONNECTED", [joined, kernel, -1], options("FullyConnected"))
    return s


def test_samples_of_one_call_are_consecutive_runs(tmp_path):
    path, x = streaming().save(tmp_path / "model.tflite"), normal(5, 2)
    wanted = np.concatenate([y for (y,) in litert_calls(path, x[:, None])])
    session = ot.Session(ot.load(path))
    assert_close([*session.run([x[:3]]), *session.run([x[3:]])], [wanted[:3], wanted[3:]])


def test_trainer_starts_every_sample_from_the_initial_state(tmp_path):
    path, x, y = streaming().save(tmp_path / "model.tflite"), normal(3, 2), normal(3, 2, seed=1)
    trainer = ot.Trainer(ot.load(path), loss="mse", optimizer=ot.optimizers.SGD(0.05), batch_size=3)
    assert list(trainer.weights) == ["kernel"]
    assert trainer.step(x, y) > trainer.step(x, y)
    trainer.export(tmp_path / "tuned.tflite")
    wanted = [next(litert_calls(tmp_path / "tuned.tflite", [each[None]]))[0] for each in x]
    np.testing.assert_allclose(np.reshape(trainer.predict(x), (3, 2)), np.concatenate(wanted), atol=1e-5)


def test_assignment_in_a_branch_is_refused(tmp_path):
    s = streaming()
    branch = Sketch(s)
    x = branch.input(1, 2)
    branch.several("ASSIGN_VARIABLE", [handle(branch, "window"), normal(1, 4, seed=1)], dtypes=())
    s.branch([s.input(1, dtype="bool"), s.graph.outputs[0]], branch.giving(x), branch)
    with pytest.raises(ot.Error, match="changes a variable inside a branch"):
        ot.Session(ot.load(s.save(tmp_path / "model.tflite")))


def test_variable_without_a_value_is_refused(tmp_path):
    s = streaming()
    del s.graph.operators[0]
    with pytest.raises(ot.Error, match="nothing has given its variable a value"):
        ot.Session(ot.load(s.save(tmp_path / "model.tflite")))
