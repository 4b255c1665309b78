"""A backend with a fused kernel takes a composite whole, and any other gets its parts."""

import numpy as np
import pytest
from scipy.special import expit

import onert_train as ot
from onert_train.extend import Backend, BackendContext
from onert_train.ops.composites.attention import RoPE
from onert_train.ops.composites.recurrent import LSTM
from tests.formats.onnx.files import assert_same, graph, node, normal, save, stock, trainer
from tests.support import assert_close


def lstm(op, sequence, kernel, h, c):
    outputs = []
    for x in sequence.swapaxes(0, 1):
        gates = dict(zip(op.order, np.split(x + h @ kernel.T, 4, 1), strict=True))
        c = expit(gates["f"]) * c + expit(gates["i"]) * np.tanh(gates["c"])
        outputs.append(h := expit(gates["o"]) * np.tanh(c))
    return h, c, np.stack(outputs, 1)


def rope(op, x, cos, sin):
    a, b = np.split(x, 2, 3)
    turned = (a + 1j * b) * (cos + (-1j if op.transposed else 1j) * sin)
    return [np.concatenate([turned.real, turned.imag], 3)]


class Fusing(Backend):
    name = "fusing"

    def __init__(self):
        self.ran = []

    def refusal(self, op, inputs):
        return None if type(op) in (LSTM, RoPE) else "has no kernel for it"

    def context(self, team):
        ran = self.ran

        class Context(BackendContext):
            def generate(self, graph, sequence, memory):
                def run(micro_batches):
                    for op, inputs, outputs, _, phase, *_ in sequence:
                        arrays = [memory.array(x, micro_batches.start) for x in inputs]
                        results = {LSTM: lstm, RoPE: rope}[type(op)](op, *arrays)
                        for y, result in zip(outputs, results, strict=True):
                            memory.array(y, micro_batches.start)[...] = result
                        ran.append((op.name, phase.value))

                return run

        return Context(team)


def recurrent_file(path, steps=5):
    nodes = [
        node("Transpose", "x", "t", perm=[1, 0, 2]),
        node("LSTM", "t w r b", "- h", hidden_size=3),
        node("Squeeze", "h axis", "last"),
        node("MatMul", "last head", "y"),
    ]
    weights = {"w": normal(1, 12, 4), "r": normal(1, 12, 3), "b": normal(1, 24), "head": normal(3, 2)}
    return save(
        path, graph(nodes, {"x": ["batch", steps, 4]}, {"y": ["batch", 2]}, axis=np.int64([0]), **weights)
    )


def attention_file(path):
    angles = np.outer(np.arange(6), [1, 0.1]).astype(np.float32)[None]
    nodes = [
        node("MatMul", "x wq", "q"),
        node("MatMul", "x wk", "k"),
        node("RotaryEmbedding", "q cos sin", "turned", num_heads=2),
        node("Attention", "turned k k", "y", q_num_heads=2, kv_num_heads=1, is_causal=1),
    ]
    constants = {"wq": normal(5, 8), "wk": normal(5, 4), "cos": np.cos(angles), "sin": np.sin(angles)}
    return save(path, graph(nodes, {"x": [1, 6, 5]}, {"y": [1, 6, 8]}, **constants), opset=23, ir_version=10)


@pytest.mark.parametrize(("order", "is_whole"), [(1, True), (-1, False)])
def test_the_first_backend_that_can_run_it_decides(tmp_path, order, is_whole):
    path, x, fusing = recurrent_file(tmp_path / "model.onnx"), normal(3, 5, 4), Fusing()
    session = ot.Session(ot.load(path), backends=[fusing, "reference"][::order])
    assert_same(session.run([x]), stock(path, [x]))
    assert bool(fusing.ran) == is_whole


@pytest.mark.parametrize(("trainable", "is_whole"), [(["head"], True), (["r", "head"], False)])
def test_without_kernels_for_training_only_a_frozen_one_stays_whole(tmp_path, trainable, is_whole):
    path, x, y, fusing = recurrent_file(tmp_path / "model.onnx"), normal(4, 5, 4), normal(4, 2), Fusing()
    fused = trainer(path, 4, trainable=trainable, backends=[fusing, "native", "reference"]).gradients(x, y)
    assert_close(fused, trainer(path, 4, trainable=trainable).gradients(x, y))
    assert bool(fusing.ran) == is_whole


def test_a_gradient_rule_and_a_kernel_train_it_whole(tmp_path):
    path, x, y, fusing = attention_file(tmp_path / "model.onnx"), normal(4, 6, 5), normal(4, 6, 8), Fusing()
    assert_same(ot.Session(ot.load(path)).run([x[:1]]), stock(path, [x[:1]]))
    by_parts = trainer(path, 4, backends=["reference"]).gradients(x, y)
    fused = trainer(path, 4, backends=[fusing, "native", "reference"]).gradients(x, y)
    assert by_parts.keys() == {"wq", "wk"}
    assert_close(fused, by_parts)
    assert set(fusing.ran) == {("RoPE", "forward"), ("RoPE", "backward")}


def test_an_imported_graph_does_not_grow_with_the_time_steps(tmp_path):
    short, long = (ot.load(recurrent_file(tmp_path / f"{steps}.onnx", steps)).graph for steps in (5, 500))
    assert len(short.operations) == len(long.operations)
