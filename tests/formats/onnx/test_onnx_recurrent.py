"""RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import pytest

import onert_train as ot
from tests.formats.onnx.files import (
    assert_runs_like_stock,
    assert_same,
    assert_trains,
    graph,
    node,
    normal,
    save,
    stock,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
TIME, BATCH, FEATURES, HIDDEN = 4, 2, 5, 3
X = normal(TIME, BATCH, FEATURES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def layer(kind, lengths="-", **attributes):
    """The node with all of its inputs, and its constants."""
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[kind] * HIDDEN
    shapes = {"w": (rows, FEATURES), "r": (rows, HIDDEN), "b": (2 * rows,), "h": (BATCH, HIDDEN)}
    shapes |= {"c": (BATCH, HIDDEN), "p": (3 * HIDDEN,)} if kind == "LSTM" else {}
    inputs = f"x w r b {lengths} {' '.join(list(shapes)[3:])}"
    outputs = "y y_h y_c" if kind == "LSTM" else "y y_h"
    constants = {name: normal(count, *shape) / 2 for name, shape in shapes.items()}
    return node(kind, inputs, outputs, hidden_size=HIDDEN, **attributes), constants


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        *((kind, {"direction": way}) for kind in GATES for way in ("forward", "reverse", "bidirectional")),
        *((kind, {"clip": 0.4}) for kind in GATES),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softplus"], "direction": "bidirectional"}),
        ("GRU", {"activations": ["Softsign", "Elu"], "activation_alpha": [0.6]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.2, 1.5],
                "activation_beta": [0.4, 0.7],
            },
        ),
    ],
    ids=str,
)
def test_sequences_of_two_lengths(path, kind, attributes):
    recurrent, constants = layer(kind, "lengths", **attributes)
    lengths = np.int32([2, TIME])
    save(path, graph([recurrent], {"x": X, "lengths": lengths}, " ".join(recurrent.output), **constants))
    assert_runs_like_stock(path, X, lengths)


def test_batch_first_layout(path):
    # ONNX Runtime lacks it, and runs the same layer with time first.
    recurrent, constants = layer("LSTM", direction="bidirectional")
    y, h, c = stock(save(path, graph([recurrent], {"x": X}, "y y_h y_c", **constants)), [X])
    constants |= {name: constants[name].swapaxes(0, 1) for name in "hc"}
    recurrent, x = layer("LSTM", direction="bidirectional", layout=1)[0], X.swapaxes(0, 1)
    model = ot.load(save(path, graph([recurrent], {"x": x}, "y y_h y_c", **constants)))
    assert_same(ot.Session(model).run([x]), [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


@pytest.mark.parametrize("kind", GATES)
def test_weights_train_and_initial_states_do_not(path, kind):
    recurrent, constants = layer(kind, direction="bidirectional")
    nodes = [
        node("Transpose", "in", "x", perm=[1, 0, 2]),
        recurrent,
        node("Transpose", "y_h", "out", perm=[1, 0, 2]),
    ]
    x = X.swapaxes(0, 1).copy()
    save(path, graph(nodes, {"in": x}, "out", **constants))
    assert_trains(path, x, normal(BATCH, 2, HIDDEN), set(constants) - set("hc"))
