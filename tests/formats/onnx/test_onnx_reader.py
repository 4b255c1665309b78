"""What a file may hold, against ONNX Runtime; and damaged files."""

import mmap
import subprocess
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import helper

import onert_train as ot
from onert_train.backends.builtin import control
from onert_train.formats.importing import control_flow
from onert_train.formats.onnx.parsing.tensors import DTYPES
from tests.formats.onnx.files import (
    assert_runs_like_stock,
    assert_same,
    assert_trains,
    declared,
    dense,
    graph,
    node,
    normal,
    save,
    stock,
    trainer,
)

X = normal(2, 4)
OUTSIDE = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("code", DTYPES, ids=lambda code: DTYPES[code].name)
def test_every_element_type_is_read(path, code, raw):
    dtype = DTYPES[code]
    limits = {"b": [0, 1], "f": [-1.5, 6e4]}.get(dtype.kind) or [np.iinfo(dtype).min, np.iinfo(dtype).max]
    values = np.array([limits, [1, 0]], dtype)
    tensor = helper.make_tensor("c", code, values.shape, values.tobytes() if raw else values, raw)
    save(path, graph([node("Identity", "c", "y")], {"x": X}, {"y": values}, c=tensor))
    np.testing.assert_array_equal(ot.Session(ot.load(path)).run([X])[0], values, strict=True)


@pytest.mark.parametrize("storage", [{}, OUTSIDE])
def test_weights_are_mapped(path, storage):
    (owner,) = (x.data for x in ot.load(save(path, dense(), **storage)).graph.operands if x.name == "w")
    while not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base


@pytest.mark.parametrize("shift", range(4))
def test_weights_may_start_at_any_byte(path, shift):
    main = dense()
    main.name = "g" * (1 + shift)
    assert_runs_like_stock(save(path, main), X)
    assert_trains(path, X, normal(2, 2), "wbv")


def test_content_decides_the_format_and_onnx_is_not_imported(path):
    renamed = save(path, dense()).rename(path.with_suffix(".bin"))
    script = "import sys, onert_train as ot; ot.load(sys.argv[1]); assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, renamed], check=True)


def test_initializers_that_are_listed_as_inputs_are_weights(path):
    main = dense()
    main.input.extend(declared(each.name, list(each.dims)) for each in main.initializer)
    assert_trains(save(path, main, opset=7, ir_version=3), X, normal(2, 2), "wbv")


def test_shapes_become_values_at_each_size(path):
    nodes = [
        node("Shape", "x", "s", start=-1),
        node("Size", "x", "n"),
        node("ConstantOfShape", "s", "filled", value=onnx.numpy_helper.from_array(np.float32([3]))),
        node("Constant", "", "two", value_int=2),
        node("Range", "two n two", "evens"),
        node("EyeLike", "x", "eye", k=1),
        node("Relu", "x", "r"),
        node("NonZero", "r", "where"),
        node("Cast", "where", "places", to=onnx.TensorProto.FLOAT),
    ]
    outputs = {"filled": None, "evens": np.int64, "eye": None, "places": None}
    session = ot.Session(ot.load(save(path, graph(nodes, {"x": ["rows", None]}, outputs))))
    for x in (normal(1, 1), normal(3, 5)):
        assert_same(session.run([x]), stock(path, [x]))


def test_one_symbol_is_one_size(path):
    nodes = [node("Transpose", "b", "t"), node("Add", "a t", "y")]
    model = ot.load(save(path, graph(nodes, {"a": ["n", "m"], "b": ["m", "n"]}, "y")))
    assert_runs_like_stock(path, normal(3, 5), normal(5, 3))
    with pytest.raises(ot.Error, match="'m' cannot be both 1 and 5"):
        ot.Session(model).run([normal(3, 5), normal(1, 3)])


def test_all_unsupported_operators_are_listed(path):
    nodes = [node("Unheard", "x", "a"), node("Relu", "a", "b"), node("Relu", "b", "y", domain="local")]
    model = ot.load(save(path, graph(nodes, {"x": X}, "y")))
    with pytest.raises(ot.Error, match=r"(?s)Unheard.*local:Relu"):
        ot.Session(model).run([X])


def test_old_opsets_and_other_element_types_are_obstacles(path):
    with pytest.raises(ot.Error, match="opset 6"):
        trainer(save(path, dense(), opset=6))
    halves = helper.make_tensor("c", onnx.TensorProto.BFLOAT16, [4], [1, 2, 3, 4])
    model = ot.load(save(path, graph([node("Add", "x c", "y")], {"x": X}, "y", c=halves)))
    with pytest.raises(ot.Error, match="bfloat16"):
        ot.Session(model).run([X])


@pytest.mark.parametrize("location", ["../weights.bin", "link.bin", "absolute"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    model = onnx.load(save(tmp_path / "model.onnx", dense(), **OUTSIDE), load_external_data=False)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link.bin").symlink_to(tmp_path / "weights.bin")
    entry = model.graph.initializer[0].external_data[0]
    entry.value = location.replace("absolute", str(tmp_path / "weights.bin"))
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ot.Error, match="must be a relative path"):
        ot.load(tmp_path / "inner/model.onnx")


def test_a_model_and_its_data_may_be_links_into_one_folder(path):
    wanted = stock(save(path, dense(), **OUTSIDE), [X])
    links = path.parent / "snapshot"
    links.mkdir()
    for name in ("model.onnx", "weights.bin"):
        (links / name).symlink_to(path.with_name(name))
    assert_same(ot.Session(ot.load(links / "model.onnx")).run([X]), wanted)


def test_a_short_or_missing_data_file_is_named(path):
    data = save(path, dense(), **OUTSIDE).with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ot.Error, match=r"'weights\.bin', which has only"):
        ot.load(path)
    data.unlink()
    with pytest.raises(ot.Error, match=r"weights\.bin does not exist"):
        ot.load(path)


def test_a_cut_file_is_refused(path):
    whole = save(path, dense()).read_bytes()
    for length in (1, 2, 30, len(whole) // 2, len(whole) - 1):
        path.with_name("cut.onnx").write_bytes(whole[:length])
        with pytest.raises(ot.Error, match="damaged"):
            ot.load(path.with_name("cut.onnx"))


def varied():
    body = graph(
        [node("Identity", "on", "still"), node("Mul", "v half", "next"), node("Relu", "next", "row")],
        {"i": np.array(0), "on": np.array(True), "v": None},
        {"still": bool, "next": None, "row": None},
        half=np.float32(0.5),
    )
    nodes = [
        node("Conv", "x k", "c", pads=[1, 1]),
        node("Reshape", "c shape", "s"),
        node("GRU", "s w r", "- h", hidden_size=1),
        node("Loop", "trips - h", "y rows", body=body),
    ]
    constants = {"k": normal(2, 1, 3), "w": normal(1, 3, 2), "r": normal(1, 3, 1)}
    return graph(nodes, {"x": ["n", 1, 2]}, "y rows", shape=[2, -1, 2], trips=2, **constants)


def test_random_damage_gives_only_our_errors(path, monkeypatch):
    monkeypatch.setattr(control, "MAX_TRIPS", 5)  # Damage can make a valid loop of many trips.
    monkeypatch.setattr(control_flow, "MAX_UNROLLED_TRIPS", 5)
    x, rng = normal(1, 1, 2), np.random.default_rng(0)
    assert_runs_like_stock(save(path, varied()), x)
    whole, survivors = np.fromfile(path, np.uint8), 0
    for attempt in range(400):
        damaged = whole.copy()
        damaged[rng.integers(len(whole))] ^= rng.choice([1, 2, 4, 8, rng.integers(1, 256)]).astype(np.uint8)
        damaged.tofile(copy := path.with_name(f"{attempt}.onnx"))
        with suppress(ot.Error), np.errstate(all="ignore"):
            ot.Session(ot.load(copy), backends=["reference"]).run([x])
            survivors += 1
    assert 0 < survivors < 200
