"""A step that may hold only part of its stored weights, by the kernel's own count of resident pages."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from onert_train.backends.memory import Variables
from onert_train.backends.native import program
from onert_train.compiler.pipeline import compile
from onert_train.compiler.target import Target
from onert_train.files.pages import evict_pages
from onert_train.files.snapshots import map_file
from onert_train.ir import FLOAT32, INT32, Storage, TensorType
from onert_train.ops.indexing import Gather
from onert_train.ops.matmul import MatMul
from onert_train.ops.stored import Decode
from onert_train.ops.value import Tracer
from onert_train.runtime.executor_factory import ExecutorFactory

MIB, ROWS, COLUMNS = 2**20, 6144, 4096
INDICES = np.arange(0, ROWS, 1500, dtype=INT32)


@pytest.fixture(scope="module")
def weight(tmp_path_factory):
    path = tmp_path_factory.mktemp("paging") / "weight"
    np.random.default_rng(0).integers(-9, 10, (ROWS, COLUMNS), np.int8).tofile(path)
    return map_file(path).reshape(ROWS, COLUMNS)


@pytest.fixture(scope="module")
def graph(weight):
    tracer = Tracer()
    scale = tracer.constant(np.ones((1, 1), FLOAT32))
    w = tracer.constant(weight, "w").apply(Decode("I8", COLUMNS, (ROWS, COLUMNS)), scale)
    x = w.apply(Gather(0), tracer.declare(Storage.INPUT, TensorType.of(INDICES)))
    return tracer.finish([x.apply(MatMul(False, True), w).apply(MatMul(), w).index])


def resident_bytes(array):
    entry = Path("/proc/self/smaps").read_text().partition(f"{array.ctypes.data:x}-")[2]
    return 1024 * int(re.search(r"^Rss: +(\d+)", entry, re.M)[1])


def run(graph, allowance):
    target = replace(Target.parse(["native"], threads=2), resident_weights=allowance)
    return ExecutorFactory(target, Variables({})).inference(graph).run([INDICES], 1)[0]


def test_eviction_changes_no_result(graph):
    np.testing.assert_array_equal(run(graph, 8 * MIB), run(graph, None))


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
@pytest.mark.parametrize(("allowance", "kept"), [(8 * MIB, 0), (14 * MIB, 6 * MIB)])
def test_a_step_holds_no_more_than_its_allowance(monkeypatch, weight, graph, allowance, kept):
    expected, peaks, encode = run(graph, None), [], program._encode
    assert resident_bytes(weight) == weight.nbytes
    evict_pages([weight])
    np.testing.assert_array_equal(run(graph, allowance), expected)
    assert resident_bytes(weight) == kept

    # The most is resident just before an eviction, so the step is cut off at each in turn.
    def cut_off(commands, *others):
        evictions = [at for at, command in enumerate(commands) if command.kernel == "evict"]
        return encode(commands[: evictions[len(peaks)]] if evictions else commands, *others)

    monkeypatch.setattr(program, "_encode", cut_off)
    for _ in range(5):
        evict_pages([weight])
        run(graph, allowance)
        peaks.append(resident_bytes(weight))
    assert kept < max(peaks) <= allowance


def test_the_plan_counts_the_allowance_and_no_floats(graph):
    def frozen_bytes(backends, allowance):
        artifact = compile(
            graph, None, replace(Target.parse(backends, threads=1), resident_weights=allowance)
        )
        return artifact.bytes_by_kind["frozen weights"] // MIB, sum(artifact.bytes_by_kind.values()) // MIB

    assert frozen_bytes(["native"], None) == (24, 24)
    assert frozen_bytes(["native"], 10 * MIB) == (10, 10)
    assert frozen_bytes(["reference"], 10 * MIB)[0] == 24
