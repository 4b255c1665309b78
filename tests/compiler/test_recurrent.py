"""Recurrent layers as PyTorch exports them stay whole, at any length."""

import numpy as np
import pytest

import onert_train as ot
from onert_train.ir import GraphBuilder
from tests.formats.onnx.files import assert_same, graph, node, normal, save, stock, trainer
from tests.support import assert_close

FEATURES, HIDDEN = 3, 8


def stacked(path, kind, steps, depth=2, directions=2):
    """Layers between a batch-first input and a dense head on the last step."""
    nodes, rows = [node("Transpose", "x", "x0", perm=[1, 0, 2])], {"LSTM": 4, "GRU": 3}[kind] * HIDDEN
    constants = {"joined": np.int64([0, 0, -1]), "end": np.int64(-1), "head": normal(directions * HIDDEN, 3)}
    for n in range(depth):
        widths = {"w": [rows, directions * HIDDEN if n else FEATURES], "r": [rows, HIDDEN], "b": [2 * rows]}
        constants |= {f"{name}{n}": normal(directions, *shape) / 3 for name, shape in widths.items()}
        way = "bidirectional" if directions == 2 else "forward"
        nodes += [
            node(kind, f"x{n} w{n} r{n} b{n}", f"y{n}", hidden_size=HIDDEN, direction=way),
            node("Transpose", f"y{n}", f"t{n}", perm=[0, 2, 1, 3]),
            node("Reshape", f"t{n} joined", f"x{n + 1}"),
        ]
    nodes += [
        node("Transpose", f"x{depth}", "sequence", perm=[1, 0, 2]),
        node("Gather", "sequence end", "last", axis=1),
        node("MatMul", "last head", "y"),
    ]
    return save(path, graph(nodes, {"x": ["batch", steps, FEATURES]}, {"y": ["batch", 3]}, **constants))


class Lowered(ot.observers.Observer):
    def after_compile(self, compiled):
        self.names = [operation.op.name for operation in compiled.graph.operations]


@pytest.mark.parametrize("kind", ["LSTM", pytest.param("GRU", marks=pytest.mark.thorough)])
def test_the_work_of_compiling_does_not_grow_with_the_steps(tmp_path, monkeypatch, kind):
    emitted, add = [], GraphBuilder.add_operation
    monkeypatch.setattr(GraphBuilder, "add_operation", lambda *given: emitted.append(0) or add(*given))
    counts = []
    for steps in (50, 2000):
        path, x = stacked(tmp_path / f"{steps}.onnx", kind, steps, depth=1), normal(2, steps, FEATURES)
        emitted.clear()
        training = trainer(path, threads=1)
        training.step(x, normal(2, 3))
        training.export(tuned := tmp_path / "tuned.onnx")
        assert_same(ot.Session(ot.load(tuned)).run([x]), stock(tuned, [x]))
        counts.append(len(emitted))
    assert counts[1] <= counts[0] < 2000


def test_replicas_take_several_samples_and_transpose_nothing(tmp_path):
    path, x, y, seen = (
        stacked(tmp_path / "model.onnx", "GRU", 12),
        normal(16, 12, FEATURES),
        normal(16, 3),
        Lowered(),
    )
    fused = trainer(path, 16, threads=2, observers=[seen])
    assert (fused.plan.lanes, fused.plan.slice_size) == (2, 8)
    assert "RecurrentGradient" in seen.names
    assert "Transpose" not in seen.names
    assert_close(fused.gradients(x, y), trainer(path, 16, backends=["reference"]).gradients(x, y))


@pytest.mark.parametrize("options", [{}, {"saved_activations": "bfloat16"}], ids=str)
def test_a_budget_shrinks_a_single_long_sequence(tmp_path, options):
    path = stacked(tmp_path / "model.onnx", "LSTM", 1000, depth=3, directions=1)
    x, y, roomy = normal(1, 1000, FEATURES), normal(1, 3), trainer(path, 1, threads=1)
    budget = int(0.85 * roomy.plan.peak_bytes)
    tight = trainer(path, 1, threads=1, **options or {"memory_budget": budget})
    assert tight.plan.peak_bytes <= budget
    assert abs(tight.step(x, y) - roomy.step(x, y)) < 1e-6
    assert_close(tight.weights, roomy.weights, 1e-2 if options else 1e-6)


def test_lora_leaves_the_layer_whole(tmp_path):
    path, x, seen = stacked(tmp_path / "model.onnx", "LSTM", 4, 1, 1), normal(2, 4, FEATURES), Lowered()
    model, optimizer = ot.add_lora(ot.load(path), rank=2), ot.optimizers.SGD(0.5)
    training = ot.Trainer(model, loss="mse", optimizer=optimizer, batch_size=2, observers=[seen])
    training.step(x, normal(2, 3))
    assert "RecurrentGradient" in seen.names
    assert all(each.any() for name, each in training.weights.items() if name.startswith("r0"))
    assert sum(name.startswith("r0") for name in training.weights) == 2
    training.export(merged := tmp_path / "merged.onnx")
    assert_same([training.predict(x)], stock(merged, [x]))
