"""Small files that ask for too much. The limits on tensors, nesting and data files are tested beside their code."""

import ast
import struct
from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from onert_train.backends import machine, memory
from onert_train.backends.builtin import control
from onert_train.backends.reference import registry
from onert_train.ir import FLOAT32, Storage, TensorType, limits
from onert_train.ops import value
from onert_train.ops.composite import decompose
from onert_train.ops.composites.shapes import unstack
from onert_train.ops.reduction import Prod
from tests.formats import test_control_flow
from tests.formats.onnx import test_onnx_recurrent
from tests.formats.onnx.files import dense, graph, node, normal, save, trainer
from tests.formats.tflite_files import Sketch, ints, options

HUGE = 2**28


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def refusal(path, *inputs):
    with pytest.raises(ot.Error) as caught:
        ot.Session(ot.load(path)).run(list(inputs))
    return str(caught.value)


def test_operations_are_counted_after_unrolling(path, monkeypatch):
    layer, constants = test_onnx_recurrent.layer("LSTM")
    save(path, graph([layer], {"x": [100, 2, 5]}, "y", **constants))
    assert len(decompose(ot.load(path).graph).operations) > 1000
    monkeypatch.setattr(limits, "MAX_OPERATIONS", 1000)
    with pytest.raises(ot.Error, match="takes over 1,000 operations"):
        ot.load(path)


def test_an_axis_too_long_to_take_apart_is_refused_at_once():
    with pytest.raises(ot.Error, match="operations, which is the limit"):
        unstack(value.Tracer().declare(Storage.INPUT, TensorType(FLOAT32, (HUGE,))), 0)


@pytest.mark.parametrize(
    ("nodes", "shape", "constants"),
    [
        ([node("GatherElements", "x i", "y")], [HUGE], {"i": [0]}),
        ([node("Pad", "x pads", "y", mode="edge")], [2], {"pads": [0, HUGE]}),
        ([node("Resize", "x - - sizes", "y", mode="cubic")], [2], {"sizes": [2**23]}),
        ([node("Range", "a b c", "y")], [2], {"a": 0, "b": HUGE, "c": 1}),
        ([node("EyeLike", "x", "y")], [2**14, 2**14], {}),
        ([node("MaxPool", "x", "z y", kernel_shape=[1, 1])], [1, HUGE, 1, 1], {}),
    ],
)
def test_a_size_in_the_file_makes_no_huge_table(path, nodes, shape, constants):
    assert "elements; the limit is 16,777,216" in refusal(
        save(path, graph(nodes, {"x": shape}, "y", **constants))
    )


def test_tables_share_a_limit(path, monkeypatch):
    monkeypatch.setattr(value, "MAX_TABLES", 1000)
    nodes = [node("Range", "a b c", f"y{at}") for at in range(11)]
    assert "take over 1,000 elements" in refusal(save(path, graph(nodes, {"x": [1]}, "y0", a=0, b=100, c=1)))


def test_offsets_that_all_lead_to_one_long_name(tmp_path):
    s, count = Sketch(), 2000
    s.operator("NEG", [s.input(1, name="x" * 2**14)])
    s.graph.tensors += [s.graph.tensors[1]] * (count - 2)
    data = bytearray(s.content())
    first = data.index(struct.pack("<I", count)) + 4
    (distance,) = struct.unpack_from("<I", data, first)
    struct.pack_into(f"<{count}I", data, first, *range(distance, distance - 4 * count, -4))
    (tmp_path / "model.tflite").write_bytes(data)
    assert "far more data than it holds" in refusal(tmp_path / "model.tflite")


def test_a_plan_larger_than_the_machine_is_refused_before_it_is_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 2**26)
    s = Sketch()
    s.operator("SUM", [s.operator("PAD", [s.input(1), ints([0, 2**25])]), ints(0)], options("Reducer"))
    message = refusal(s.save(tmp_path / "model.tflite"), np.ones(1, np.float32))
    assert "128 MiB of memory are needed" in message and "container has 64 MiB" in message


def test_the_trips_that_a_gradient_keeps_must_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 2**14)
    training = test_control_flow.trainer(
        ot.load(test_control_flow.recurrent().save(tmp_path / "loop.tflite"))
    )
    training.step([normal(1, 4), np.int32([3])], normal(1, 2))
    monkeypatch.setattr(memory, "_SURELY_THERE", 0)
    with pytest.raises(ot.Error, match="cannot be had"):
        training.step([normal(1, 4), np.int32([2000])], normal(1, 2))


@pytest.mark.parametrize(
    ("files", "mib"),
    [
        ({}, 9),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/memory.max": "max"}, 9),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/memory.max": f"{2**21}\n"}, 3),
        ({"proc/self/cgroup": "4:memory:/", "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{2**22}"}, 5),
    ],
)
def test_the_memory_of_a_machine_or_container(tmp_path, files, mib):
    assert machine.memory_bytes(tmp_path) == float("inf")
    for name, text in {"proc/meminfo": "MemTotal:  8192 kB\nSwapTotal: 1024 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.memory_bytes(tmp_path) == mib * 2**20


def test_a_kernel_that_runs_out_of_memory_is_named(path, monkeypatch):
    monkeypatch.setitem(registry.KERNELS, Prod, lambda *_: np.empty(2**60, np.uint8))
    save(path, graph([node("ReduceProd", "x", "y")], {"x": [1, 3]}, "y"))
    assert "Prod needs more memory than can be had" in refusal(path, normal(1, 3))


def endless(outputs):
    nodes = [node("Identity", "on", "still"), node("Neg", "v", "next"), node("Neg", "v", "row")]
    results = {"still": bool, "next": None} | ({"row": None} if "rows" in outputs else {})
    body = graph(nodes, {"i": np.array(0), "on": np.array(True), "v": None}, results)
    return graph([node("Loop", "- yes x", outputs, body=body)], {"x": [1, 4]}, outputs, yes=True)


@pytest.mark.parametrize(("outputs", "limit"), [("last", "MAX_TRIPS"), ("last rows", "MAX_COMPILING_TRIPS")])
@pytest.mark.parametrize("divisor", [100, pytest.param(1, marks=pytest.mark.thorough)])
def test_a_loop_that_never_ends(path, monkeypatch, outputs, limit, divisor):
    monkeypatch.setattr(control, limit, trips := getattr(control, limit) // divisor)
    assert f"has not ended after {trips:,} trips" in refusal(save(path, endless(outputs)), normal(1, 4))


def test_an_export_writes_no_data_through_a_link(path):
    save(path, dense(), save_as_external_data=True, location="weights.bin")
    (folder := path.with_name("exports")).mkdir()
    (folder / "tuned.onnx.data").symlink_to(path.with_name("elsewhere"))
    trainer(path).export(folder / "tuned.onnx")
    assert not path.with_name("elsewhere").exists()
    assert (folder / "tuned.onnx.1.data").is_file()


def test_nothing_is_unpickled():
    unpicklers = {"pickle", "_pickle", "cloudpickle", "dill", "joblib", "shelve", "marshal", "torch"}
    for file in Path(ot.__file__).parent.rglob("*.py"):
        for each in ast.walk(ast.parse(file.read_text())):
            if isinstance(each, ast.Import | ast.ImportFrom):
                names = [each.module] if isinstance(each, ast.ImportFrom) else [x.name for x in each.names]
                assert unpicklers.isdisjoint(str(name).partition(".")[0] for name in names), file
            elif isinstance(each, ast.keyword) and each.arg == "allow_pickle":
                assert ast.unparse(each.value) == "False", file
            elif isinstance(each, ast.Call):
                assert ast.unparse(each.func) not in ("eval", "exec"), file
