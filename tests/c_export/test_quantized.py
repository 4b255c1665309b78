"""Libraries that train quantized layers, and write them into the deployed file."""

import shutil
import subprocess

import numpy as np
import pytest

import onert_train as ot
from onert_train.c_export import sources
from onert_train.formats.tflite.parsing.file import File
from recipes.benchmarks.c_targets import TARGETS, losses, write_batches
from tests.c_export.loaded import BAD_ARGUMENT, FOREIGN_MODEL, NOT_FINITE, OK, Loaded
from tests.formats.test_quantized_tflite import Quantizer, X, Y, litert, network
from tests.formats.tflite_files import normal, options, parse
from tests.support import classifier_trainer, small_classifier

BATCHES = [(X[at : at + 8], Y[at : at + 8].astype("int32")) for at in range(0, 32, 8)]


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


def trainer_of(folder, scheme, trainable, first=None):
    model = ot.load(network(scheme, first).save(folder / "model.tflite"))
    model = ot.replace_head(model, 3) if trainable == "new" else model
    return classifier_trainer(model, trainable=trainable, optimizer=ot.optimizers.Adam(0.1))


def patched(library, page_bytes=None):
    content = np.fromfile(library.summary.model_file, np.uint8)
    size, changed = page_bytes or len(content), np.zeros(1, np.intc)
    for at in range(0, len(content), size):
        page = content[at : at + size].copy()
        assert library.call("patch_model", page, at, len(page), changed) == OK
        assert changed == (page != content[at : at + size]).any()
        content[at : at + size] = page
    return content


def assert_same_numbers(ours, theirs):
    files = [File(np.fromfile(path, np.uint8)) for path in (ours, theirs)]
    for a, b in zip(files[0].tensors[0], files[1].tensors[0], strict=True):
        if a.quantization:
            np.testing.assert_allclose(a.quantization.scale, b.quantization.scale, rtol=1e-6)
            np.testing.assert_array_equal(a.quantization.zero_point, b.quantization.zero_point)
        if a.span:
            np.testing.assert_allclose(files[0].array(a), files[1].array(b), rtol=1e-6)


@pytest.mark.parametrize(
    ("scheme", "trainable"),
    [
        ("int8", "last:5"),
        thorough("int8", "new"),
        thorough("int8", "all"),
        thorough("uint8", "last:5"),
        thorough("int16", "last:5"),
        thorough("dynamic", "all"),
    ],
)
def test_scales_move_as_in_python_and_the_patched_file_is_its_export(scheme, trainable, tmp_path):
    trainer = trainer_of(tmp_path, scheme, trainable)
    library, state = Loaded(trainer, tmp_path / "c"), tmp_path / "state"
    scales = trainer.engine.state.scales
    start = {name: array.copy() for name, array in scales.items()}
    for x, y in BATCHES * 4 + BATCHES[:1]:
        # From the same state each time, since one flipped rounding would part the two for good.
        assert library.step(x, y) == pytest.approx(trainer.step(x, y), rel=0.02, abs=1e-3)
        wanted = {name: array.copy() for name, array in scales.items()}
        state.write_bytes(library.state())
        trainer.load_checkpoint(state)
        for name, array in scales.items():
            np.testing.assert_allclose(
                array, wanted[name], rtol=0.02, atol="zero point" in name, err_msg=name
            )
    moved = [name for name in scales if not np.array_equal(scales[name], start[name])]
    assert any(" of " not in name for name in moved)  # A weight's.
    assert trainable == "new" or scheme in ("int16", "dynamic") or any(" of " in name for name in moved)

    content = patched(library)
    assert np.array_equal(patched(library, 7), content)
    content.tofile(ours := tmp_path / "ours.tflite")
    trainer.export(theirs := tmp_path / "theirs.tflite")
    assert_same_numbers(ours, theirs)
    np.testing.assert_array_equal(litert(ours), litert(theirs))
    assert np.mean(litert(ours).argmax(1) == Y) > np.mean(litert(library.summary.model_file).argmax(1) == Y)

    assert library.call("check_model", len(content) + 9, arena=np.r_[content, np.zeros(9, np.uint8)]) == OK
    assert library.call("check_model", len(content) - 1, arena=content) == FOREIGN_MODEL
    assert library.call("patch_model", content, len(content), 1, 0) == BAD_ARGUMENT
    (other := content.copy())[5] ^= 1
    assert library.call("patch_model", other, 0, len(other), 0) == FOREIGN_MODEL
    library.arena[48:52] = 255
    assert library.call("patch_model", content, 0, len(content), 0) == NOT_FINITE


@pytest.mark.thorough
def test_an_onnx_file_trains_and_comes_back_through_its_state(tmp_path):
    from tests.formats import test_quantized_onnx as qdq

    trainer = classifier_trainer(ot.load(qdq.quantized(tmp_path)), optimizer=ot.optimizers.Adam(2e-2))
    library = Loaded(trainer, tmp_path / "c")
    assert "only a single .tflite" in library.summary.unpatched_because
    for at in list(range(0, len(qdq.X), 8)) * 15:
        library.step(np.ascontiguousarray(qdq.X[at : at + 8]), qdq.Y[at : at + 8].astype("int32"))
    (tmp_path / "state").write_bytes(library.state())
    trainer.load_checkpoint(tmp_path / "state")
    trainer.export(tmp_path / "tuned.onnx")
    assert np.mean(qdq.stock(tmp_path / "tuned.onnx").argmax(1) == qdq.Y) > 0.9


def test_no_kernel_has_a_name_that_the_driver_uses(tmp_path):
    ot.export_c(trainer_of(tmp_path, "int8", "new"), folder := tmp_path / "c")
    shutil.copytree(sources._NATIVE, folder / "ot", dirs_exist_ok=True)
    text = (folder / "model_train.c").read_text().replace('#define OT_KERNEL_FILES "used.h"', "")
    (folder / "model_train.c").write_text(text)
    subprocess.run(["gcc", "-fsyntax-only", "-Werror", folder / "model_train.c"], check=True)


@pytest.mark.thorough
def test_a_silent_channels_bias_does_not_overflow(tmp_path):
    first = normal(8, 3, 3, 2) / 4
    first[0] *= 1e-5
    trainer = trainer_of(tmp_path, "int8", "all", first)
    trainer.set_weights({"first/bias": np.full(8, 3, "float32")})
    library = Loaded(trainer, tmp_path / "c")
    patched(library).tofile(ours := tmp_path / "ours.tflite")
    assert_same_numbers(ours, library.summary.model_file)
    scales = [
        {x.name: x.quantization.scale for x in parse(f).subgraphs[0].tensors if x.quantization}
        for f in (ours, tmp_path / "model.tflite")
    ]
    assert scales[0][b"first"][0] > scales[1][b"first"][0]


@pytest.mark.thorough
def test_a_float_model_is_patched_too(tmp_path):
    trainer, x = classifier_trainer(), normal(8, *small_classifier().input_types[0].shape[1:])
    library = Loaded(trainer, tmp_path / "c")
    library.step(x, BATCHES[0][1]), trainer.step(x, BATCHES[0][1])
    patched(library).tofile(path := tmp_path / "patched.tflite")
    np.testing.assert_allclose(litert(path, x), trainer.predict(x), atol=1e-5)


@pytest.mark.parametrize(
    ("scheme", "trainable", "reason"),
    [("int8", "biases", "would need a new scale"), ("float16", "all", "not stored as plain")],
)
def test_what_cannot_be_patched_says_why(scheme, trainable, reason, tmp_path):
    library = ot.export_c(trainer_of(tmp_path, scheme, trainable), tmp_path / "c")
    assert library.model_file is None and reason in library.unpatched_because
    assert "There is no model_patch_model" in (tmp_path / "c" / "model_train.h").read_text()


@pytest.mark.thorough
@pytest.mark.parametrize("scheme", ["int8", "uint8"])
def test_the_cortex_m4s_dual_multiply_add_gives_the_same_integers(scheme, tmp_path):
    if not (target := TARGETS["cortex-m4"]).can_run:
        pytest.skip("needs arm-none-eabi-gcc and qemu-system-arm")
    s, same = Quantizer(scheme), {"strideW": 1, "strideH": 1}
    x = s.input(1, 6, 6, 2, name="x", **s.range(-2, 2.1))
    for at, (kind, w, axis) in enumerate(
        [
            ("Conv2D", normal(7, 3, 3, 2), 0),
            ("DepthwiseConv2D", normal(1, 3, 3, 7), 3),
            ("Conv2D", normal(5, 3, 3, 7), 0),
        ]
    ):
        name, inputs = (
            "CONV_2D" if axis == 0 else "DEPTHWISE_CONV_2D",
            [x, *s.weights(f"w{at}", x, w / 4, axis)],
        )
        x = s.operator(name, inputs, options(kind, **same), shape=(1, 6, 6, w.shape[axis]), **s.range(-3, 4))
    trainer = classifier_trainer(ot.add_head(ot.load(s.save(tmp_path / "m.tflite")), 3), trainable="new")
    library = ot.export_c(trainer, folder := tmp_path / "c")
    assert "integer_layer" in library.kernels
    write_batches(folder / "batches", BATCHES)
    found = losses(target.run(target.build(folder, flags="-Os"), "batches"))
    assert found == pytest.approx([trainer.step(*batch) for batch in BATCHES], rel=2e-6)


@pytest.mark.thorough
def test_the_example_learns_in_64_kib_on_an_emulated_cortex_m(tmp_path, capfd):
    from recipes.cortex_m.__main__ import main

    if not TARGETS["cortex-m4"].can_run:
        pytest.skip("needs arm-none-eabi-gcc and qemu-system-arm")
    assert main(["--out", str(tmp_path), "--epochs", "1"]) == 0
    assert float(capfd.readouterr().out.partition("patched on the device")[2].partition("%")[0]) > 65
