"""The metadata that applications read is obeyed on loading, and true of an export."""

import json
import re
import struct
import zipfile
from unittest.mock import Mock

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

import onert_train as ot
from onert_train.formats.tflite.export import SCALAR_SLOTS
from tests.formats.onnx.files import graph, node, save
from tests.formats.test_export import with_a_newer_field
from tests.formats.tflite_files import Sketch, assert_litert_agrees, filled, normal, parse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PETS, BUGS = ("terrier", "tabby", "terrier"), ("ant", "bee")
KERNEL = normal(3, 48)


def packed(builder, value):
    """A table is a dict from its slots in metadata_schema.fbs, so that nothing here shares our layouts."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, tuple):
        return builder.CreateNumpyVector(np.array(value, "float32"))
    if isinstance(value, list):
        items = [packed(builder, each) for each in value]
        builder.StartVector(4, len(items), 4)
        for each in reversed(items):
            builder.PrependUOffsetTRelative(each)
        return builder.EndVector()
    children = {slot: packed(builder, x) for slot, x in value.items() if not isinstance(x, int)}
    builder.StartObject(max(value, default=0) + 1)
    for slot, x in value.items():
        if slot in children:
            builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
        else:
            builder.PrependUint8Slot(slot, x, 0)
    return builder.EndObject()


def described(path, dtype=None, mean=127.5, has_metadata=True):
    """A classifier of 4x4 images, with labels in two languages, a calibration and a threshold."""
    s = Sketch()
    x = s.input(1, 4, 4, 3)
    if dtype:
        levels = filled(
            schema.QuantizationParametersT(), scale=[1 / 100], zeroPoint=[110 if dtype == "UINT8" else -18]
        )
        filled(s.graph.tensors[x], type=getattr(schema.TensorType, dtype), quantization=levels)
        x = s.operator("DEQUANTIZE", [x])
    kernel = s.tensor([3, 48], buffer=s.buffer(KERNEL.tobytes()), name="kernel")
    y = s.operator("FULLY_CONNECTED", [x, kernel, -1])
    s.graph.tensors[y].shape = [1, 3]
    if not has_metadata:
        return s.save(path)
    image = {
        0: "image",
        2: ["n", "h", "w", "c"],
        3: {0: 2, 1: {0: 1}},
        4: [{0: 1, 1: {0: (mean,), 1: (mean or 1,)}}],
    }
    files = [{0: "en.txt", 2: 2, 3: "en"}, {0: "de.txt", 2: 2, 3: "de"}, {0: "scores.csv", 2: 4}]
    scores = {0: "scores", 1: "Three pets", 4: [{0: 2, 1: {}}, {0: 3, 1: {}}], 6: files}
    builder = flatbuffers.Builder()
    root = {
        0: "Pets",
        3: [{2: [image], 3: [scores]}],
        5: "MIT",
        6: [{0: "LICENSE", 2: 1}, {0: "README", 2: 1}],
    }
    builder.Finish(packed(builder, root), b"M001")
    s.model.metadata = [
        filled(schema.MetadataT(), name="TFLITE_METADATA", buffer=s.buffer(bytes(builder.Output())))
    ]
    with zipfile.ZipFile(s.save(path), "a") as archive:
        archive.writestr("en.txt", "\ufeff" + "\r\n".join(PETS) + "\r\n\r\n")
        archive.writestr("de.txt", "Hund\nKatze\nWelpe")
        archive.writestr("scores.csv", "1,1,0\n" * 3)
        archive.writestr("LICENSE", "free")
        archive.writestr("README", "Tells a terrier from a tabby.")
    return path


def stated(path, *slots):
    """The vector at these slots of the first subgraph's metadata, taking the first of each list of tables."""
    model = parse(path)
    (content,) = (
        model.buffers[x.buffer].data.tobytes() for x in model.metadata if x.name == b"TFLITE_METADATA"
    )
    table = flatbuffers.Table(content, struct.unpack_from("<I", content)[0])
    for slot in (3, "first", *slots):
        if slot != "first" and not table.Offset(4 + 2 * slot):
            return None
        table.Pos = table.Indirect(table.Pos + (4 if slot == "first" else table.Offset(4 + 2 * slot)))
    return content[table.Pos + 4 :], struct.unpack_from("<I", content, table.Pos)[0]


def normalization(path):
    vectors = (stated(path, 2, "first", 4, "first", 1, slot) for slot in (0, 1))
    return [np.frombuffer(data, "float32", count).tolist() for data, count in vectors]


def members(path):
    content = path.read_bytes()
    (directory,) = struct.unpack_from("<I", content, len(content) - 6)
    (first,) = struct.unpack_from("<I", content, directory + 42)
    assert (content[directory : directory + 4], content[first : first + 4]) == (b"PK\1\2", b"PK\3\4")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode().split() for name in archive.namelist()}


@pytest.fixture
def source(tmp_path):
    return described(tmp_path / "source.tflite")


def exported(model, source):
    model.write(path := source.with_stem("out"))
    return path


def test_labels_and_normalisation_are_read_and_an_unchanged_file_stays(source):
    model = ot.load(source)
    assert (model.classes, model.preprocessing) == (PETS, {"mean": [127.5], "std": [127.5]})
    assert exported(model, source).read_bytes() == source.read_bytes()
    assert members(exported(model.with_preprocessing({"resize": "crop"}), source)) == members(source)


@pytest.mark.parametrize(
    ("dtype", "mean", "wanted"),
    [("UINT8", 127.5, (110, 100)), ("INT8", 127.5, (127.5, 127.5)), ("INT8", 0, (110, 100))],
)
def test_a_quantized_input_gets_what_applications_feed_it(tmp_path, dtype, mean, wanted):
    found = ot.load(described(tmp_path / "q.tflite", dtype, mean)).preprocessing
    assert (*found["mean"], *found["std"]) == pytest.approx(wanted)


def test_a_scaling_that_applications_cannot_follow_is_pointed_out(tmp_path):
    source = described(tmp_path / "q.tflite", "UINT8")
    with pytest.warns(UserWarning, match="another scaling"):
        path = exported(ot.load(source).with_preprocessing({"scale": 1 / 255}), source)
    with pytest.warns(UserWarning, match="other input values"):
        assert ot.load(path).preprocessing == {"scale": 1 / 255}


@pytest.mark.parametrize("change", [ot.replace_head, ot.add_head])
def test_nothing_of_the_old_classes_is_left(source, change):
    model = change(ot.load(source), BUGS, **({"output": "op:0"} if change is ot.replace_head else {}))
    with pytest.warns(UserWarning, match="calibration, the score threshold.*README"):
        path = exported(model, source)
    name = "en.txt" if change is ot.replace_head else "labels.txt"
    assert members(path) == {name: list(BUGS), "LICENSE": ["free"]}
    assert stated(path, 3, "first", 6, "first", 0)[0].startswith(name.encode())
    assert normalization(path) == normalization(source)
    assert not re.search(b"terrier|Hund|Three pets|scores.csv", path.read_bytes())
    assert (KERNEL.tobytes() in path.read_bytes()) == (change is ot.add_head)
    assert ot.load(path).classes == BUGS
    assert_litert_agrees(path, model, {})


def test_a_head_without_names_has_no_labels_though_their_number_fits(source):
    with pytest.warns(UserWarning, match="labels in en.txt"):
        assert ot.load(exported(ot.replace_head(ot.load(source), 3), source)).classes == ()


def test_translations_stay_for_the_classes_that_stay(source):
    with pytest.warns(UserWarning, match="calibration"), pytest.warns(UserWarning, match="no translations"):
        files = members(exported(ot.add_classes(ot.load(source), ["ant"]), source))
    assert (files["en.txt"], files["de.txt"]) == ([*PETS, "ant"], ["Hund", "Katze", "Welpe", "ant"])
    assert "scores.csv" not in files


def test_new_names_keep_the_calibration(source):
    with pytest.warns(UserWarning, match="de.txt"):
        files = members(exported(ot.load(source).with_classes(["a", "b", "c"]), source))
    assert (files["en.txt"], sorted(files)) == (["a", "b", "c"], ["LICENSE", "en.txt", "scores.csv"])


def test_another_scaling_is_stated(source):
    path = exported(ot.load(source).with_preprocessing({"scale": 0.5, "offset": -4, "std": 3}), source)
    assert normalization(path) == [[8], [6]]


def test_the_notes_of_an_old_export_win_and_the_next_export_states_them(source):
    notes = json.dumps({"version": 1, "classes": ["a", "b", "c"], "preprocessing": {"scale": 0.25}})
    ot.load(source).source.export({}, source, {"onert_train.notes": notes.encode()})
    with pytest.warns(UserWarning, match="was tuned with other|leaves out"):
        path = exported(ot.load(source), source)
    assert (members(path)["en.txt"], normalization(path)) == (["a", "b", "c"], [[0], [4]])
    assert (ot.load(path).classes, ot.load(path).preprocessing) == (("a", "b", "c"), {"scale": 0.25})


def test_an_image_classifier_gains_metadata_once_all_is_known(tmp_path):
    source = described(tmp_path / "bare.tflite", has_metadata=False)
    named = ot.load(source).with_classes(PETS)
    for unknown in ({}, {"scale": 0.25, "channel_order": "bgr"}):
        assert not zipfile.is_zipfile(exported(named.with_preprocessing(unknown), source))
    path = exported(named.with_preprocessing({"scale": 0.25}), source)
    assert (members(path), normalization(path)) == ({"labels.txt": list(PETS)}, [[0], [4]])


def test_a_file_does_not_grow_with_each_new_head(tmp_path):
    path, sizes = described(tmp_path / "bare.tflite", has_metadata=False), []
    for _ in range(5):
        ot.replace_head(ot.load(path), BUGS).with_preprocessing({"scale": 0.25}).write(path)
        sizes.append(path.stat().st_size)
    assert sizes[-1] <= sizes[2] + 16


def test_the_old_head_is_blanked_where_tables_cannot_move(tmp_path, monkeypatch):
    with_a_newer_field(monkeypatch, "Buffer")
    source = described(tmp_path / "new.tflite", has_metadata=False)
    path = exported(model := ot.replace_head(ot.load(source), BUGS), source)
    assert KERNEL.tobytes() not in path.read_bytes()
    assert_litert_agrees(path, model, {})


def test_the_slots_that_are_copied_as_numbers_hold_no_offsets():
    names = {tag: name for name, tag in vars(schema.BuiltinOptions).items() if isinstance(tag, int)}

    for tag, count in enumerate(SCALAR_SLOTS):
        builder = Mock()
        for name in [name for name in vars(schema) if name.startswith(f"{names[tag]}Add")]:
            getattr(schema, name)(builder, 0)
        offsets = [call.args[0] for call in builder.PrependUOffsetTRelativeSlot.call_args_list]
        assert min(offsets, default=9) >= int(count), names[tag]


def with_properties(path, **properties):
    layers = [node("MatMul", "x w", "y")]
    model = onnx.load(save(path, graph(layers, {"x": (1, 4)}, {"y": (1, 3)}, w=normal(4, 3))))
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, path)
    return path


def properties(path):
    return {x.key: x.value for x in onnx.load(path).metadata_props if x.key != "onert_train.notes"}


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("names", "{0: 'owl', 1: 'emu', 2: 'tit'}", "{0: 'ant', 1: 'bee'}"),
        ("id2label", '{"2": "tit", "0": "owl", "1": "emu"}', '{"0": "ant", "1": "bee"}'),
        ("label2id", '{"emu": 1, "owl": 0, "tit": 2}', '{"ant": 0, "bee": 1}'),
        ("Labels", '["owl", "emu", "tit"]', '["ant", "bee"]'),
        ("classes", "owl,emu,tit", "ant,bee"),
    ],
)
def test_onnx_labels_are_read_and_rewritten_in_their_form(tmp_path, key, old, new):
    source = with_properties(
        tmp_path / "in.onnx", **{key: old}, nc="3", about="an owl or an emu", author="me"
    )
    assert ot.load(source).classes == ("owl", "emu", "tit")
    assert exported(ot.load(source), source).read_bytes() == source.read_bytes()
    with pytest.warns(UserWarning, match="'about'"):
        path = exported(ot.replace_head(ot.load(source), BUGS), source)
    assert properties(path) == {key: new, "nc": "2", "author": "me"}


def test_onnx_pixel_formats_are_read_and_made_true(tmp_path):
    pixels = {"Image.NominalPixelRange": "normalized_1_1", "Image.BitmapPixelFormat": "Bgr8"}
    model = ot.load(source := with_properties(tmp_path / "in.onnx", **pixels))
    assert model.preprocessing == {"mean": [127.5], "std": [127.5], "channel_order": "bgr"}
    path = exported(model.with_preprocessing({"scale": 1 / 255, "channel_order": "rgb"}), source)
    assert properties(path) == dict(zip(pixels, ("Normalized_0_1", "Rgb8"), strict=True))
    with pytest.warns(UserWarning, match="NominalPixelRange"):
        assert len(properties(exported(model.with_preprocessing({"scale": 3}), source))) == 1
