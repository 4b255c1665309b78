"""Lanes, barriers, the thread pool and the loading of the library."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.contract import Team
from onert_train.backends.native import NativeBackend, available_isas, library
from onert_train.backends.native.program import ALL_THREADS, SHARED_WORK, Scheduler
from onert_train.ir import FLOAT32, FLOAT64, TensorType
from onert_train.ops.elementwise import Neg
from tests.support import assert_close, assert_identical


def trainer_and_batch(threads, batch=12, backend="native"):
    b = ot.Builder(0)
    x = b.conv2d(b.input([1, 16, 16, 3]), 16, 3, activation="relu")
    x = b.conv2d(x, 16, 3, activation="relu")
    model = b.finish(b.dense(b.flatten(b.max_pool(x)), 4))
    optimizer, loss = ot.optimizers.SGD(0.01), "sparse_categorical_crossentropy"
    trainer = ot.Trainer(
        model, loss=loss, optimizer=optimizer, batch_size=batch, threads=threads, backends=[backend]
    )
    random = np.random.default_rng(0)
    return trainer, random.random((batch, 16, 16, 3), np.float32), random.integers(0, 4, batch)


def train(threads, batch=12, backend="native", steps=3):
    trainer, x, y = trainer_and_batch(threads, batch, backend)
    for _ in range(steps):
        trainer.step(x, y)
    return dict(trainer.weights)


@pytest.mark.parametrize(("threads", "batch"), [(1, 12), (2, 12), (3, 12), (4, 2), (2, 1), (7, 1)])
def test_any_team_agrees_with_the_reference_and_repeats_its_bits(isa, threads, batch):
    weights = train(threads, batch)
    assert_close(weights, train(1, batch, "reference"))
    assert_identical(weights, train(threads, batch))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_fault_in_any_lane_stops_the_update(threads):
    trainer, x, y = trainer_and_batch(threads)
    before = dict(trainer.weights)
    x[-1, 5, 5, 0] = np.nan
    with pytest.raises(ot.NonFiniteError):
        trainer.step(x, y)
    assert_identical(trainer.weights, before)
    assert np.isfinite(trainer.step(x[:-1], y[:-1]))


def test_concurrent_callers_do_not_disturb_each_other():
    alone = train(2, steps=20)
    with ThreadPoolExecutor(4) as callers:
        for weights in callers.map(lambda _: train(2, steps=20), range(4)):
            assert_identical(weights, alone)


def test_a_forked_child_gets_its_own_workers():
    # In a fresh process, since other tests load libraries that cannot fork.
    script = """
import os, signal
from tests.backends.native.test_runtime import assert_identical, train
weights = train(2)
child = os.fork()
signal.alarm(60)
assert_identical(train(2), weights)
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )


def test_denormals_are_flushed_only_while_kernels_run():
    b = ot.Builder(0)
    model = b.finish(b.input([1, 4]) * 1e-20)
    x = np.full((1, 4), 1e-20, np.float32)
    assert not ot.Session(model, backends=["native"]).run([x])[0].any()
    assert (x * x).view(np.int32).all()


def test_barriers_stand_only_where_threads_meet_in_memory():
    scheduler = Scheduler(2)
    assert scheduler.place([(0, 0, 64, True)], 1) == (0, False)
    assert scheduler.place([(0, 64, 128, True)], 1) == (1, False)
    assert scheduler.place([(0, 96, 128, False)], 1) == (1, False)
    assert scheduler.place([(0, 0, 128, False)], 1) == (0, True)
    assert scheduler.place([(0, 0, 128, False)], SHARED_WORK) == (ALL_THREADS, False)
    assert scheduler.place([(0, 60, 64, True)], 1)[1]


def test_refusals_say_why():
    refusal = NativeBackend().refusal
    assert refusal(Neg(), (TensorType(FLOAT32, (2,)),)) is None
    assert "float64" in refusal(Neg(), (TensorType(FLOAT64, (2,)),))
    assert "empty" in refusal(Neg(), (TensorType(FLOAT32, (0,)),))


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("ONERT_TRAIN_ISA", "mmx")
    with pytest.raises(ot.Error, match=f"'mmx'.*{available_isas()[-1]}"):
        NativeBackend().context(Team())


def test_a_missing_library_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "PATH", tmp_path / "absent.so")
    with pytest.raises(ot.Error, match="pip install"):
        library.load.__wrapped__()
