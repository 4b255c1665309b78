"""The device's memory as the limit, on a mock of /proc and /sys."""

import re
import sys
from math import inf

import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.machine import free_bytes
from onert_train.compiler.memory import room
from onert_train.compiler.memory.room import steady_limit
from onert_train.files.resident import limiting
from onert_train.ir.errors import LimitError
from onert_train.tasks import Listener
from onert_train.tasks.job import limit
from onert_train.tasks.recipe.logistic import fit_logistic
from onert_train.tasks.recipe.pieces import Pieces
from tests.compiler.test_limit import MIB, child, write_dense

linux = pytest.mark.skipif(sys.platform != "linux", reason="the count comes from /proc")
ON_MOCK = """
from onert_train.backends import machine
machine.free_bytes.__defaults__ = (pathlib.Path("device"),)
from onert_train.cli import main
raise SystemExit(main())
"""


def device(root, available, membership="0::/", **groups):
    """Sizes are in MiB. The process has 30 of its own."""
    files = {
        "proc/meminfo": f"MemTotal: {8 << 20} kB\nMemAvailable:   {available << 10} kB\n",
        "proc/self/status": f"Name:\tpython\nVmHWM:\t {50 << 10} kB\nRssAnon:\t {30 << 10} kB\n",
        "proc/self/cgroup": membership,
    }
    for folder, group in groups.items():
        for name, text in group.items():
            in_bytes = re.sub(r"\d+", lambda number: str(int(number[0]) * MIB), str(text))
            files[f"sys/fs/cgroup/{folder.replace('_', '/')}/memory.{name}"] = in_bytes + "\n"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


V2 = {"max": 256, "high": "max", "current": 200, "stat": "anon 130\nactive_file 20\ninactive_file 50"}
V1 = {"limit_in_bytes": 256, "usage_in_bytes": 200, "stat": "inactive_file 1\ntotal_inactive_file 70"}


@pytest.mark.parametrize(
    ("available", "membership", "groups", "wanted"),
    [
        (100, "0::/", {}, 130),
        (4000, "0::/a/b", {"a": V2, "a_b": V2 | {"max": "max"}}, 156),  # Others hold 100.
        (4000, "0::/a", {"a": V2 | {"high": 200}}, 100),
        (50, "0::/a", {"a": V2}, 80),
        (4000, "4:memory:/outside/the/container", {"memory": V1}, 156),
        (4000, "4:memory:/", {"memory": V1 | {"limit_in_bytes": 2**43 - 1}}, 4030),
    ],
)
def test_free_memory_is_the_tightest_limit_less_what_others_hold(
    tmp_path, available, membership, groups, wanted
):
    assert free_bytes(device(tmp_path, available, membership, **groups)) == wanted * MIB


def test_a_system_that_does_not_say_has_no_limit(tmp_path):
    assert free_bytes(tmp_path) == inf


def test_a_drift_seldom_changes_the_limit():
    assert {steady_limit(free * MIB, 0) // MIB for free in range(96, 200)} == {96, 112, 128, 160, 192}
    assert steady_limit(10_200 * MIB, 10_000 * MIB) == 10_176 * MIB


def test_swap_counts_only_if_asked_for_and_as_far_as_the_group_allows(tmp_path):
    root = device(tmp_path, 70, "0::/a", a={"swap.max": 300, "swap.current": 100})
    with (root / "proc/meminfo").open("a") as file:
        file.write(f"SwapFree: {1000 << 10} kB\n")
    assert (free_bytes(root), free_bytes(root, with_swap=True)) == (100 * MIB, 300 * MIB)


@linux
@pytest.mark.parametrize(("own", "mapped"), [(10_000, 30), (30, 10_000)])
def test_a_small_job_in_a_large_process_runs_unchanged(tmp_path, monkeypatch, own, mapped):
    write_dense(tmp_path / "model.tflite", (4,), 2)
    monkeypatch.setattr(limit, "free_bytes", lambda: (own + 200) * MIB)
    monkeypatch.setattr(room, "resident_bytes", lambda: (own + mapped) * MIB)
    monkeypatch.setattr(room, "mapped_bytes", lambda: mapped * MIB)
    data = np.ones((8, 4), "f"), np.arange(8) % 2
    result = ot.finetune(tmp_path / "model.tflite", data, learning_rate=0.1, progress=False)
    assert result.trainer.engine.factory.target.memory_limit is None


def test_a_job_that_has_trained_never_starts_again(tmp_path, monkeypatch):
    class Refusing(Listener):
        results = 0

        def on_result(self, result):
            self.results += 1
            raise LimitError("from a session of the caller's own", MIB)

    write_dense(tmp_path / "model.tflite", (4,), 2)
    monkeypatch.chdir(tmp_path)  # The run is saved there.
    data, listener = (np.ones((8, 4), "f"), np.arange(8) % 2), Refusing()
    with pytest.raises(LimitError, match="caller's own"):
        ot.finetune(tmp_path / "model.tflite", data, learning_rate=0.1, progress=False, listener=listener)
    assert listener.results == 1


def test_a_heads_fit_is_the_same_from_disk():
    random = np.random.default_rng(0)
    labels, zeros = np.arange(600) % 3, np.zeros((3, 500), "f")
    x = random.normal(size=(600, 500)).astype("f") + np.eye(3, 500)[labels]
    fits = []
    for nbytes in (None, 2**40):
        with limiting(nbytes):
            fits.append(fit_logistic(Pieces(np.split(x, 40)), labels, np.ones(3), zeros, zeros[:, 0]))
    assert fits[0].correct.mean() > 0.4
    np.testing.assert_array_equal(fits[0].kernel, fits[1].kernel)


@pytest.fixture
def run_on(tmp_path):
    write_dense(tmp_path / "model.tflite", (1024,), 1024, 1024, 1024, 1024, 3)
    x = np.random.default_rng(0).normal(size=(40, 1024)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(40) % 3)

    def run_on(free, flags):
        device(tmp_path / "device", free - 30)
        words = (
            f"model.tflite --data data.npz --learning-rate 1e-4 --batch-size 8 --threads 1 --force {flags}"
        )
        return child(tmp_path, ON_MOCK, *words.split())

    return run_on


@linux
def test_a_job_that_would_not_fit_the_device_goes_on_under_a_limit(run_on):
    run, peak = run_on(120, "--patience 1 --export tuned.tflite")
    assert run.returncode == 0, run.stderr
    assert "the device has 120 MiB free" in run.stderr.replace(".0", "")
    assert run.stdout.count("Model ") == 1
    assert peak < 112 * MIB


@linux
@pytest.mark.thorough
def test_the_devices_limit_bites_only_where_it_must_and_resumes_although_memory_drifts(run_on, tmp_path):
    roomy, peak = run_on(300, "--patience 1 --export roomy.tflite")
    assert "Limit" not in roomy.stdout and not roomy.stderr and peak > 120 * MIB
    run_on(120, "--epochs 2 --export whole.tflite")
    run_on(125, "--checkpoint run.ckpt")
    resumed, _ = run_on(4000, "--epochs 2 --resume run.ckpt --export resumed.tflite")
    assert "unbroken" not in resumed.stderr
    assert (tmp_path / "whole.tflite").read_bytes() == (tmp_path / "resumed.tflite").read_bytes()
    refused, _ = run_on(32, "")
    assert refused.returncode == 1 and "The least that would do" in refused.stderr


@linux
@pytest.mark.parametrize("options", [pytest.param({"backends": "xla"}, marks=pytest.mark.thorough), {}])
def test_jax_goes_on_without_a_limit(tmp_path, monkeypatch, options):
    pytest.importorskip("jax")
    write_dense(tmp_path / "model.tflite", (4,), 2)
    monkeypatch.setattr(free_bytes, "__defaults__", (device(tmp_path / "device", 1),))
    data = np.ones((8, 4), "f"), np.arange(8) % 2
    with pytest.warns(UserWarning, match="device has|no limit can be kept") as caught:
        result = ot.finetune(tmp_path / "model.tflite", data, learning_rate=0.1, progress=False, **options)
    assert result.trainer.steps == 1 and "JAX" in str(caught[-1].message)
