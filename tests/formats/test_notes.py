"""Class names and preprocessing are saved with a model, as one entry of its metadata."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onert_train as ot
from onert_train.model.metadata import ENTRY
from tests.formats.test_signatures import two_signatures

SAMPLE = (Path(__file__).parent / "samples" / "notes-v1.json").read_bytes()
NAMES, PREPROCESSING = ("cat", "dog", "猫"), {"size": [32, 32], "scale": 0.5}


def built():
    net = ot.Builder()
    return net.finish(net.dense(net.input([1, 4]), 3, activation="softmax"))


@pytest.fixture(params=[".tflite", ".circle", ".onnx"])
def plain(request, tmp_path):
    path = tmp_path / f"plain{request.param}"
    if request.param != ".onnx":
        built().write(path)
        return path
    x, y = (helper.make_tensor_value_info(name, 1, [1, size]) for name, size in (("x", 4), ("y", 3)))
    w = numpy_helper.from_array(np.ones((4, 3), "float32"), "w")
    onnx.save(
        helper.make_model(helper.make_graph([helper.make_node("MatMul", "xw", "y")], "g", [x], [y], [w])),
        path,
    )
    return path


def saved(model, like, name="out", **metadata):
    model.write(path := like.with_stem(name), metadata=metadata)
    return path


def test_notes_are_saved_replaced_and_removed(plain):
    assert saved(ot.load(plain), plain).read_bytes() == plain.read_bytes()
    first = saved(ot.load(plain).with_classes(NAMES).with_preprocessing(PREPROCESSING), plain, other=b"kept")
    model = ot.load(first)
    assert (model.classes, model.preprocessing, model.source.metadata(ENTRY)) == (
        NAMES,
        PREPROCESSING,
        SAMPLE,
    )
    assert saved(model, plain, "same").read_bytes() == first.read_bytes()
    model = ot.load(saved(model.with_outputs([0]).with_classes(["a", "b", "c"]), plain))
    assert (model.classes, model.preprocessing) == (("a", "b", "c"), PREPROCESSING)
    if plain.suffix == ".onnx":
        assert [entry.key for entry in onnx.load(first).metadata_props] == ["other", ENTRY]
    model = ot.load(saved(model.with_classes([]).with_preprocessing({}), plain))
    assert (model.source.metadata(ENTRY), model.source.metadata("other")) == (b"", b"kept")


def test_each_signature_has_its_own_notes(tmp_path):
    path = two_signatures(tmp_path / "two.tflite")
    ot.load(path, signature="long").with_classes(NAMES).write(path)
    assert ot.load(path).classes == ()
    ot.load(path, signature="short").with_classes(["a", "b", "c"]).write(path)
    assert [ot.load(path, signature=name).classes for name in (None, "long")] == [("a", "b", "c"), NAMES]


def test_a_trainer_saves_the_notes_of_a_built_model(tmp_path):
    ot.Trainer(built().with_classes(NAMES), loss="mse", optimizer=ot.optimizers.SGD(0.1)).export(
        tmp_path / "out.circle"
    )
    assert ot.load(tmp_path / "out.circle").classes == NAMES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAMPLE[:-9], "damaged"),
        (b"[]", "damaged"),
        (SAMPLE.replace(b'"dog"', b"7"), "damaged"),
        (SAMPLE.replace(b'"version": 1', b'"version": 2'), "version 2. Update"),
    ],
)
def test_notes_that_cannot_be_read_are_ignored_and_kept(plain, content, cause):
    path = saved(ot.load(plain), plain, **{ENTRY: content})
    with pytest.warns(UserWarning, match=cause):
        model = ot.load(path)
    assert (model.classes, model.preprocessing) == ((), {})
    assert saved(model, plain, "same").read_bytes() == path.read_bytes()


def test_names_of_another_count_are_not_used(plain):
    model = ot.load(saved(ot.load(plain), plain, **{ENTRY: SAMPLE.replace(b'"dog", ', b"")}))
    assert (model.classes, model.preprocessing) == ((), PREPROCESSING)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("abc", "list of strings"),
        ([1, 2, 3], "one is 1"),
        (["a"], "do not fit"),
    ],
)
def test_bad_names_are_refused(names, cause):
    with pytest.raises(ot.Error, match=cause):
        built().with_classes(names)


@pytest.mark.parametrize("preprocessing", [[], {1: 2}, {"mean": np.zeros(3)}, {"scale": float("nan")}])
def test_preprocessing_must_be_json(preprocessing):
    with pytest.raises(ot.Error, match="preprocessing"):
        built().with_preprocessing(preprocessing)
