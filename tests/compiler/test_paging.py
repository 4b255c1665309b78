"""Paging. A budget stands in for the limit, so that no test depends on what this process holds."""

import errno
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.builtin.paging import PageIn, PageOut
from onert_train.compiler.memory import paging
from onert_train.compiler.memory.verifier import PlanError, verify_paging
from onert_train.compiler.pipeline import compile
from onert_train.files import scratch
from onert_train.ir import Stage
from onert_train.ir.errors import FileError
from tests.support import assert_close, assert_identical

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only a memory limit pages")

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(4, 40, 40, 3)).astype(np.float32), RANDOM.normal(size=(4, 5)).astype(np.float32)


def make_model():
    builder = ot.Builder()
    x = builder.conv2d(builder.input((1, 40, 40, 3)), 8, 3, activation="relu")
    for _ in range(3):
        x = x + builder.conv2d(builder.sigmoid(x), 8, 1)
    x = builder.flatten(builder.average_pool(x, 4))
    for width in (70, 150, 5):
        x = builder.dense(x, width)
    return builder.finish(x)


MODEL = make_model()


@pytest.fixture(autouse=True)
def budgets_page(monkeypatch):
    monkeypatch.setattr("onert_train.training.engine.within_limit", lambda x, _: replace(x, pages=True))
    monkeypatch.setattr(paging, "_PIECE_BYTES", 2**16)


def trainer(optimizer=None, **options):
    optimizer = optimizer or ot.optimizers.Adam(1e-3)
    return ot.Trainer(MODEL, loss="mse", optimizer=optimizer, **{"batch_size": 4, "threads": 1, **options})


def least(*optimizer, **options):
    with pytest.raises(ot.BudgetError) as refusal:
        trainer(*optimizer, memory_budget=1, **options)
    return refusal.value.smallest_bytes


def trained(one, steps=3, samples=4):
    losses = [one.step(X[:samples], Y[:samples]) for _ in range(steps)]
    return {"losses": np.array(losses), **one.weights}


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (ot.optimizers.Adam(1e-3), {}),
        (ot.optimizers.Adam(1e-3, accumulate=2, clip_norm=0.5), {}),
        (ot.optimizers.SGD(1e-3, momentum=0.9), {"non_finite": "skip", "threads": 2}),
        (ot.optimizers.Adam(1e-3, state_bits=8), {}),
        pytest.param(ot.optimizers.Lion(), {"saved_activations": "float16"}, marks=pytest.mark.thorough),
    ],
)
def test_a_paged_run_gives_the_bits_of_an_unpaged_one(optimizer, options):
    options = {"batch_size": 1, **options}
    budget = least(optimizer, **options)
    paged = trainer(optimizer, memory_budget=budget, **options)
    assert paged.plan.peak_bytes <= budget
    assert paged.plan.written_bytes
    same = assert_close if "saved_activations" in options else assert_identical
    same(trained(paged, 4, 1), trained(trainer(optimizer, **options), 4, 1))


def test_less_room_writes_more_and_the_plan_counts_every_byte(monkeypatch):
    wanted, options = trained(trainer()), {"non_finite": "skip"}
    low, high, written, counts = least(**options), trainer(**options).plan.peak_bytes, [], []
    write = scratch.ScratchFile.write
    monkeypatch.setattr(
        scratch.ScratchFile,
        "write",
        lambda self, data, *at: (written.append(len(data)), write(self, data, *at)),
    )
    for budget in (high, (low + high) // 3, low):
        one = trainer(memory_budget=budget, **options)
        assert one.plan.peak_bytes <= budget
        assert_close(trained(one), wanted)
        written.clear()
        one.step(X, Y)
        assert one.plan.written_bytes == sum(-(-nbytes // 4096) * 4096 for nbytes in written)
        assert any("wears" in choice for choice in one.plan.choices) == bool(written)
        counts.append(one.plan.written_bytes)
    assert 0 == counts[0] < counts[1] < counts[2]


def test_paged_state_is_saved_resumed_scored_and_left_alone_by_a_skipped_step(tmp_path):
    def make(**options):
        return trainer(ot.optimizers.Adam(1e-3, accumulate=2), batch_size=1, non_finite="skip", **options)

    budget = least(ot.optimizers.Adam(1e-3, accumulate=2), batch_size=1, non_finite="skip")
    plain, first, second = make(), make(memory_budget=budget), make(memory_budget=budget)
    for each in (plain, first):
        trained(each, 3, 1)
        with pytest.warns(UserWarning, match="NaN"):
            each.step(X[:1] * np.nan, Y[:1])
    first.save_checkpoint(tmp_path / "run.ckpt")
    second.load_checkpoint(tmp_path / "run.ckpt")
    assert second.evaluate(X, Y)["loss"] == pytest.approx(plain.evaluate(X, Y)["loss"])
    assert_identical(trained(second, 2, 1), trained(plain, 2, 1))
    second.export(tmp_path / "tuned.tflite")
    (exported,) = ot.Session(ot.load(tmp_path / "tuned.tflite")).run([X[:1]])
    np.testing.assert_allclose(exported, plain.predict(X[:1]), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_its_parents_paged_weights_alone():
    paged = trainer(memory_budget=least())
    before = trained(paged, 1)
    if not (child := os.fork()):
        try:
            for use in (lambda: paged.step(X, Y), lambda: paged.weights):
                with pytest.raises(FileError, match="after the fork"):
                    use()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_identical({"losses": before["losses"], **paged.weights}, before)


def test_a_budget_alone_never_pages(monkeypatch):
    paged = least()
    monkeypatch.undo()
    assert not trainer(memory_budget=(budget := least())).plan.written_bytes
    assert budget > 1.5 * paged


def test_a_full_disk_is_an_error_before_training(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    budget = least()
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(FileError, match=r"paged weights .* No space left .* TMPDIR"):
        trainer(memory_budget=budget)


def test_a_folder_in_memory_is_not_paged_to(monkeypatch):
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        pytest.skip("there is no tmpfs")
    budget = least()
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    with pytest.raises(FileError, match=r"/dev/shm are kept in memory too. Set TMPDIR"):
        trainer(memory_budget=budget)


def test_the_default_folder_gives_way_if_it_is_in_memory_and_a_chosen_one_does_not(monkeypatch):
    monkeypatch.setattr(scratch, "_is_memory", lambda folder: folder == "/tmp")
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")
    monkeypatch.delenv("TMPDIR", raising=False)
    assert scratch.scratch_folder() == "/var/tmp"
    monkeypatch.setenv("TMPDIR", "/tmp")
    assert scratch.scratch_folder() == "/tmp"


def test_the_verifier_finds_any_write_that_is_left_out_or_misplaced():
    engine = trainer(non_finite="skip", memory_budget=least(non_finite="skip")).engine
    graph, objective, batch = engine.steps.for_own_shapes(4).job(engine.state.full_update, 4)
    artifact = compile(graph, objective, engine.factory.target, batch)
    graph = artifact.lowered.graph
    writes = [at for at, each in enumerate(graph.operations) if isinstance(each.op, PageOut)]
    assert {graph.operations[at].stage for at in writes} == {Stage.BODY, Stage.UPDATE}
    first_read = next(each.op for each in graph.operations if isinstance(each.op, PageIn))
    for at in writes:
        before, write, after = graph.operations[:at], graph.operations[at], graph.operations[at + 1 :]
        moved = write._replace(op=PageOut(write.op.extent._replace(name=first_read.extent.name, start=64)))
        for operations in ((*before, *after), (*before, moved, *after)):
            with pytest.raises(PlanError):
                verify_paging(graph.with_operations(operations), artifact.paging)


def test_frozen_weights_are_read_from_their_own_file_and_nothing_is_written(tmp_path):
    builder = ot.Builder()
    x = builder.input((1, 256))
    for width in (256,) * 6 + (5,):
        x = builder.dense(x, width, activation="relu" if width > 5 else None)
    builder.finish(x).write(tmp_path / "model.tflite")
    model, x = ot.load(tmp_path / "model.tflite"), X.reshape(4, -1)[:, :256]
    options = {"loss": "mse", "optimizer": ot.optimizers.Adam(), "batch_size": 4, "trainable": "biases"}
    plain, paged = ot.Trainer(model, **options), ot.Trainer(model, memory_budget="900KiB", **options)
    assert any("frozen weights are read" in choice for choice in paged.plan.choices)
    assert not paged.plan.written_bytes
    for _ in range(2):
        assert paged.step(x, Y) == pytest.approx(plain.step(x, Y))
    assert_close(paged.weights, plain.weights)
    np.testing.assert_allclose(paged.predict(x), plain.predict(x), atol=1e-5)
