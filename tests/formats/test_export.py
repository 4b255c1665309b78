import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from circle_schema.v0_10.circle.Model import Model as CircleModel

from onert_train.ir.errors import FileError, OptionError, UnsupportedError
from tests.formats.tflite_files import (
    Sketch,
    assert_litert_agrees,
    constants,
    filled,
    load,
    normal,
    parse,
    small_network,
)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source.tflite"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.tflite"


def sharing():
    """x * a + b + frozen, where all three constants and a metadata entry have one buffer."""
    s = Sketch()
    x, buffer = s.input(1, 3), s.buffer(normal(3).tobytes())
    for kind, name in [("MUL", "a"), ("ADD", "b"), ("ADD", "frozen")]:
        x = s.operator(kind, [x, s.tensor([3], buffer=buffer, name=name)])
    s.model.metadata = [filled(schema.MetadataT(), name="note", buffer=buffer)]
    ends = [[filled(schema.TensorMapT(), name="end", tensorIndex=at)] for at in (0, x)]
    s.model.signatureDefs = [
        filled(schema.SignatureDefT(), signatureKey="go", inputs=ends[0], outputs=ends[1])
    ]
    return s


def test_unshared_weights_change_in_place(source, out):
    model = load(small_network().save(source))
    weights = {"dense": normal(8, 3, seed=5).T, "bias": normal(2, seed=5).astype(np.float64)}
    model.source.export(weights, out)
    expected = source.read_bytes()
    for name, array in weights.items():
        expected = expected.replace(constants(model)[name].tobytes(), array.astype(np.float32).tobytes())
    assert out.read_bytes() == expected
    assert_litert_agrees(out, model, {name: array.astype(np.float32) for name, array in weights.items()})


@pytest.mark.parametrize("names", [["a"], ["a", "b"], ["a", "b", "frozen"]])
def test_sharers_get_a_buffer_each_and_the_rest_stays(source, out, names):
    sharing().save(source)
    with zipfile.ZipFile(source, "a") as archive:
        archive.writestr("labels.txt", "cat")
    model, weights = load(source), {name: normal(3, seed=at + 1) for at, name in enumerate(names)}
    model.source.export(weights, out)
    assert_litert_agrees(out, model, weights)
    before, after = parse(source), parse(out)
    assert [x.name for x in after.subgraphs[0].tensors] == [x.name for x in before.subgraphs[0].tensors]
    assert after.signatureDefs[0].signatureKey == b"go"
    assert after.buffers[after.metadata[0].buffer].data.tobytes() == normal(3).tobytes()
    with zipfile.ZipFile(out) as archive:
        assert archive.read("labels.txt") == b"cat"
    assert all(constants(load(out))[name].ctypes.data % 16 == 0 for name in names)


@pytest.mark.parametrize("misalignment", [0, 1])
def test_extended_buffers_move_with_the_file(source, out, misalignment):
    s, start = sharing(), 4096 + misalignment
    s.model.buffers[1] = filled(schema.BufferT(), offset=start, size=12)
    # Another buffer over the same bytes, and one with bytes of its own.
    s.model.buffers += [filled(schema.BufferT(), offset=start + at, size=12) for at in (0, 16)]
    x = s.operator("ADD", [s.graph.outputs[0], s.tensor([3], buffer=2, name="alias")])
    s.operator("ADD", [x, s.tensor([3], buffer=3, name="own")])
    source.write_bytes(s.content().ljust(start, b"\0") + normal(7).tobytes())
    model, weights = load(source), {"alias": normal(3, seed=1), "own": normal(3, seed=2)}
    assert constants(model)["a"].flags.aligned
    model.source.export(weights, out)
    np.testing.assert_equal(constants(load(out)), constants(model) | weights)
    if not misalignment:
        assert_litert_agrees(out, model, weights)


def test_either_format_to_either(source, out, tmp_path):
    s, circle = small_network(), tmp_path / "out.circle"
    s.graph.debugMetadataIndex = 4
    s.model.operatorCodes[1].deprecatedBuiltinCode = 0
    model, weights = load(s.save(source)), {"dense": normal(3, 8, seed=1)}
    model.source.export(weights, circle)
    root = CircleModel.GetRootAs(circle.read_bytes())
    assert circle.read_bytes()[4:8] == b"CIR0"
    assert (root.Version(), root.Subgraphs(0).DebugMetadataIndex()) == (0, 4)
    assert root.OperatorCodes(1).DeprecatedBuiltinCode() == schema.BuiltinOperator.MAX_POOL_2D
    load(circle).source.export({}, out)
    assert (parse(out).version, parse(out).subgraphs[0].debugMetadataIndex) == (3, 4)
    assert_litert_agrees(out, model, weights)


def test_what_the_other_format_lacks_is_refused_by_name(source, out, tmp_path):
    s = small_network()
    filled(s.model.operatorCodes[-1], builtinCode=0, deprecatedBuiltinCode=-9)
    s.tensor(type=-2)
    with pytest.raises(UnsupportedError, match=r"ATTENTION.*GGML_Q4_0"):
        load(s.save(source, b"CIR0")).source.export({}, out)
    s = small_network()
    s.tensor(type=schema.TensorType.INT2)
    s.graph.operators[-2].builtinOptions.quantSpec = [1]
    with pytest.raises(UnsupportedError, match=r"INT2.*quant_spec"):
        load(s.save(tmp_path / "new.tflite")).source.export({}, tmp_path / "out.circle")
    assert not list(tmp_path.glob("out.*"))


def with_a_newer_field(monkeypatch, table):
    def start(builder):
        flatbuffers.Builder.StartObject(builder, 21)
        builder.PrependInt32Slot(20, 0x5EED5EED, 0)

    monkeypatch.setattr(schema, f"{table}Start", start)


def test_unknown_fields_are_kept_or_refused_but_never_dropped(source, out, tmp_path, monkeypatch):
    with_a_newer_field(monkeypatch, "Operator")
    load(sharing().save(source)).source.export({"a": normal(3)}, out)
    assert schema.Model.GetRootAs(out.read_bytes()).Subgraphs(0).Operators(0)._tab.Offset(4 + 2 * 20)
    with_a_newer_field(monkeypatch, "Tensor")
    with pytest.raises(UnsupportedError, match=r"Tensor table.*newer schema"):
        load(sharing().save(tmp_path / "new.tflite")).source.export({"a": normal(3)}, out)


def test_a_field_that_only_export_follows_is_checked(source, out):
    content = bytearray(sharing().content())
    root = schema.Model.GetRootAs(content)._tab
    signatures = root.Pos + root.Offset(4 + 2 * 7)
    content[signatures : signatures + 4] = b"\xff" * 4
    source.write_bytes(content)
    with pytest.raises(FileError, match="outside the file"):
        load(source).source.export({"a": normal(3)}, out)


def test_export_over_the_source_and_after_it_is_gone(source, out):
    original = small_network().save(source).read_bytes()
    model, weights = load(source), {"dense": normal(3, 8, seed=1)}
    model.source.export(weights, source)
    assert_litert_agrees(source, model, weights)
    source.unlink()
    model.source.export({}, out)
    assert out.read_bytes() == original


@pytest.mark.parametrize(
    ("weights", "name", "message"),
    [
        ({}, "out.bin", "End its name with .tflite or .circle"),
        ({"absent": normal(2)}, "out.tflite", "no constant named 'absent'"),
        ({"bias": normal(3)}, "out.tflite", r"float32\[2\].*float32\[3\]"),
    ],
)
def test_wrong_arguments(source, tmp_path, weights, name, message):
    with pytest.raises(OptionError, match=message):
        load(small_network().save(source)).source.export(weights, tmp_path / name)
