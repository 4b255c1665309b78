"""`compile` is pure, simplifies a graph once, and gives the same step with any optional pass switched off."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import onert_train as ot
from onert_train.compiler import pipeline
from onert_train.compiler.pipeline import OPTIONAL_PASSES, Batch, compile
from onert_train.compiler.target import Target
from onert_train.compiler.training.interface import Role
from onert_train.ir.errors import BudgetError
from onert_train.training.spec import TrainingSpec
from tests.support import assert_close


def branching(size=16):
    b = ot.Builder(0)
    x = b.conv2d(b.input([1, size, size, 3]), 16, 3, activation="relu")
    for _ in range(5):
        x = x + b.sigmoid(b.conv2d(x, 16, 3, activation="relu") * 2)
    pooled = x.mean([1, 2])
    hidden = b.concat([b.dense(pooled, 128), b.dense(pooled, 128, activation="relu")])
    return b.finish(b.dense(b.dense(b.dense(hidden, 256), 256), 4, name="head"))


def test_compiling_allocates_no_tensor_and_names_the_steps_ends():
    target = Target.parse(["native"], threads=1)
    spec = TrainingSpec(branching(size=512), "mse", "all", target)
    tracemalloc.start()
    artifact = compile(spec.graph, spec.objective, target, Batch(4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert artifact.memory.replica_bytes > 2**27 and peak < 2**22
    graph = artifact.lowered.graph
    gradients = artifact.interface.operands(graph, Role.GRADIENT)
    assert {name: graph.operands[x].type.shape for name, x in gradients.items()} == {
        name: array.shape for name, array in spec.initial_weights.items()
    }
    assert compile(spec.graph, spec.objective, target, Batch(4)).memory == artifact.memory


def smallest_trainer(**settings):
    settings |= {"loss": "mse", "optimizer": ot.optimizers.SGD(0.1), "batch_size": 1, "threads": 1}
    with pytest.raises(BudgetError) as error:
        ot.Trainer(branching(), memory_budget=1, **settings)
    return ot.Trainer(branching(), memory_budget=error.value.smallest_bytes, **settings)


@pytest.mark.parametrize("name", sorted(OPTIONAL_PASSES))
def test_a_step_is_the_same_without_a_pass(name, monkeypatch):
    random = np.random.default_rng(0)
    x, y = random.random((1, 16, 16, 3), np.float32), random.random((1, 4), np.float32)
    reference = ot.Trainer(branching(), loss="mse", optimizer=ot.optimizers.SGD(0.1), backends=["reference"])
    parse = Target.parse
    monkeypatch.setattr(Target, "parse", lambda **given: replace(parse(**given), skipped=frozenset({name})))
    # With its pass off, the 16-bit format must round nothing.
    ours = smallest_trainer(saved_activations="bfloat16" if name == "save_in_16_bits" else "float32")
    start = reference.weights
    assert ours.step(x, y) == pytest.approx(reference.step(x, y), rel=1e-4)
    assert_close(*({key: each.weights[key] - start[key] for key in start} for each in (ours, reference)))


@pytest.mark.parametrize("name", ["fuse", "join_in_place", "write_in_place"])
def test_a_pass_that_is_switched_off_leaves_the_graph_as_it_was(name):
    target = Target.parse(["native"], threads=1)
    graph = branching().graph
    on, off = (compile(graph, None, replace(target, skipped=frozenset(x))) for x in ((), {name}))
    assert on.lowered.graph.operations != off.lowered.graph.operations


def test_a_run_simplifies_its_graph_once(monkeypatch):
    calls, simplify = [], pipeline.simplify
    monkeypatch.setattr(pipeline, "simplify", lambda graph: calls.append(graph) or simplify(graph))
    x, y = np.ones((8, 16, 16, 3), np.float32), np.ones((8, 4), np.float32)
    trainer = ot.Trainer(
        branching(), loss="mse", optimizer=ot.optimizers.SGD(0.01), trainable="head*", batch_size=4
    )
    trainer.fit(x, y, epochs=3, validation=(x, y), progress=False)
    trainer.evaluate(x, y)
    trainer.predict(x[:7])
    assert len(calls) == 1
