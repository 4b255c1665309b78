"""The order and concurrency of jobs, seen through backends that record them."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.reference.backend import ReferenceBackend, ReferenceContext
from onert_train.compiler import pipeline
from onert_train.compiler.memory.verifier import PlanError
from onert_train.compiler.observer import Observer
from tests.random_models import RandomModel
from tests.support import assert_identical, classifier_data, classifier_trainer

X = np.ones((1, 8), np.float32)


def hooked(backend_name, hook):
    """The reference backend under another name, calling `hook` inside each job."""

    class Context(ReferenceContext):
        def generate(self, graph, sequence, memory):
            kernel = super().generate(graph, sequence, memory)
            return lambda slices: (hook(sequence[0].origin.name), kernel(slices))

    class Hooked(ReferenceBackend):
        name = backend_name

        def context(self, team):
            return Context(team)

    return Hooked()


def two_branches():
    b = ot.Builder()
    x = b.input([1, 8])
    light, heavy = b.dense(x, 2, name="light"), b.dense(x, 64, name="heavy")
    return b.finish(light + heavy.sum([1], keepdims=True))


def test_dataflow_starts_the_longest_path_first():
    for executor, first in [("linear", "light"), ("dataflow", "heavy")]:
        order = []
        ot.Session(two_branches(), backends=[hooked("a", order.append)], executor=executor).run([X])
        assert order[0] == first


def test_dataflow_starts_a_ready_permute_before_anything_else():
    class Order(Observer):
        def before_layer(self, event):
            order.append(event.operations[0])

    order = []
    session = ot.Session(two_branches(), placement={0: "xla"}, executor="dataflow", observers=[Order()])
    session.run([X])
    order.clear()
    session.run([X])
    assert order[0] == "Permute"


def test_parallel_runs_two_backends_at_the_same_moment():
    meeting = threading.Barrier(2, timeout=20)
    backends = [hooked(name, lambda layer: layer in ("light", "heavy") and meeting.wait()) for name in "ab"]
    session = ot.Session(two_branches(), backends=backends, placement={0: "b"}, executor="parallel")
    np.testing.assert_allclose(session.run([X])[0], ot.Session(two_branches()).run([X])[0], rtol=1e-5)


@pytest.mark.parametrize("failing", ["light", "heavy"])
def test_an_error_in_one_job_stops_the_run_and_spoils_nothing(failing):
    broken, started = [True], []

    def hook(layer):
        started.append(layer)
        if layer == failing and broken:
            raise RuntimeError("the device is gone")

    session = ot.Session(
        two_branches(),
        backends=[hooked(name, hook) for name in "ab"],
        placement={0: "b"},
        executor="parallel",
    )
    with pytest.raises(RuntimeError, match="the device is gone"):
        session.run([X])
    assert set(started) <= {"light", "heavy"}
    broken.clear()
    np.testing.assert_allclose(session.run([X])[0], ot.Session(two_branches()).run([X])[0], rtol=1e-5)


def test_parallel_training_repeats_bit_for_bit():
    def run():
        trainer = classifier_trainer(executor="parallel", placement={0: "reference", 4: "reference"})
        trainer.fit(*classifier_data(64), epochs=2, progress=False)
        return trainer.weights

    assert_identical(run(), run())


def test_a_plan_for_the_linear_order_is_caught_as_a_race(monkeypatch):
    plan = pipeline.plan_memory
    monkeypatch.setattr(pipeline, "plan_memory", lambda graph, planner, unordered: plan(graph, planner))
    with pytest.raises(PlanError, match="while another job does"):
        ot.Trainer(RandomModel(0).model, loss="mse", optimizer=ot.optimizers.SGD(), executor="dataflow")


def test_a_missing_dependency_is_caught_as_a_race(monkeypatch):
    find = pipeline.find_sequences

    def forgetful(*arguments):
        return tuple(replace(each, after=frozenset()) for each in find(*arguments))

    monkeypatch.setattr(pipeline, "find_sequences", forgetful)
    with pytest.raises(PlanError, match="while another job does"):
        ot.Session(two_branches(), executor="dataflow").run([X])


def test_a_backend_that_cannot_train_is_refused_by_name():
    backend = hooked("npu", lambda layer: None)
    type(backend).trains = False
    assert ot.Session(two_branches(), backends=[backend]).run([X])[0].shape == (1, 2)
    with pytest.raises(ot.Error, match="'npu' only runs inference"):
        classifier_trainer(backends=["native", backend])


def test_the_callers_arrays_are_bound_without_a_copy():
    class Inputs(Observer):
        def before_run(self, kind, inputs):
            seen.extend(inputs)

    seen, (x, y) = [], classifier_data(8)
    classifier_trainer(observers=[Inputs()]).step(x, y)
    assert np.shares_memory(seen[0], x)


@pytest.mark.parametrize("executor", ["linear", "dataflow", "parallel"])
def test_tensors_on_a_device_are_freed_after_their_last_use(executor):
    session = ot.Session(two_branches(), backends=["xla"], sequence_limit=1, executor=executor)
    session.run([X])
    program = session._predictors.for_inputs([X])._executor(1).program
    assert {program.graph.definition(operand).stage.name for operand in program.memory.loose} == {"SETUP"}
