"""Exported libraries, built and run, against the trainer that they came from."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.native import available_isas
from onert_train.backends.native.library import ISAS
from onert_train.backends.native.library import load as load_kernels
from onert_train.c_export import sources
from onert_train.formats.state.c_state import VERSION
from recipes.benchmarks.c_targets import TARGETS, Target, losses, write_batches
from tests.c_export.loaded import BAD_ARENA, BAD_ARGUMENT, DAMAGED, FOREIGN, NOT_FINITE, OK, Loaded
from tests.compiler.test_recurrent import stacked
from tests.durability.jobs import with_dropout_and_batch_norm
from tests.formats.onnx import files
from tests.formats.test_quantized_tflite import network
from tests.support import (
    assert_close,
    assert_identical,
    classifier_data,
    classifier_trainer,
    small_classifier,
)

SAMPLES = Path(__file__).parents[1] / "formats" / "samples"
X, Y = classifier_data(8)
Y = Y.astype(np.int32)


def smallest_budget(trainer, folder, **settings):
    with pytest.raises(ot.BudgetError) as refusal:
        ot.export_c(trainer, folder, memory_budget=1, **settings)
    return refusal.value.smallest_bytes


def every_convolution():
    b = ot.Builder()
    x = b.conv2d(b.input([1, 8, 8, 3]), 32, 3, activation="relu6")
    x = b.relu(x + b.conv2d(x, 32, 3))
    x = b.conv2d(b.depthwise_conv2d(b.conv2d(x, 80, 1), 3, stride=2, activation="relu"), 8, 1)
    return b.finish(b.dense(b.flatten(b.average_pool(x)), 3, activation="softmax"))


def loaded(write):
    def load(folder):
        write(path := folder / f"model.{'onnx' if write is with_dropout_and_batch_norm else 'tflite'}")
        return ot.load(path)

    return load


def int8_model(folder):
    return ot.load(network("int8").save(folder / "int8.tflite"))


CASES = {
    "a float head on frozen int8 layers": (
        lambda folder: ot.add_head(int8_model(folder), 3),
        {"trainable": "new"},
        {},
    ),
    "Adam": (lambda _: every_convolution(), {}, {}),
    "the least memory": (lambda _: every_convolution(), {"batch_size": 1}, {"memory_budget": True}),
    "frozen layers, an odd batch and this CPU's kernels": (
        lambda _: every_convolution(),
        {
            "batch_size": 7,
            "trainable": "last:7",
            "optimizer": ot.optimizers.SGD(0.01, momentum=0.9, clip_norm=0.5),
        },
        {"isa": available_isas()[-1]},
    ),
    "lanes": (lambda _: every_convolution(), {"batch_size": 6}, {"threads": 2}),
    "dropout and batch statistics": (
        loaded(with_dropout_and_batch_norm),
        {"batch_norm": "update", "seed": 2**40},
        {},
    ),
    "recurrent layers": pytest.param(
        lambda folder: ot.load(stacked(folder / "model.onnx", "LSTM", 5)), {}, {}, marks=pytest.mark.thorough
    ),
    "dropout in slices": (loaded(with_dropout_and_batch_norm), {}, {"memory_budget": True}),
    "adapters on int8 weights": (
        lambda folder: ot.add_lora(loaded(lambda path: network("dynamic").save(path))(folder), rank=2),
        {},
        {},
    ),
}


@pytest.mark.parametrize(("make", "options", "settings"), CASES.values(), ids=CASES)
def test_the_library_takes_the_trainers_steps_and_gives_its_state_back(make, options, settings, tmp_path):
    model, random = make(tmp_path), np.random.default_rng(0)
    options = {"optimizer": ot.optimizers.Adam(1e-3, epsilon=1e-3), "batch_size": 8, **options}
    trainer, size = classifier_trainer(model, **options), options["batch_size"]

    def batch():
        return random.random((size, *model.input_types[0].shape[1:]), "float32"), random.integers(
            0, 3, size, "int32"
        )

    trainer.step(*batch())
    if settings.get("memory_budget"):
        settings = {"memory_budget": smallest_budget(trainer, tmp_path / "c")}
    library = Loaded(trainer, tmp_path / "c", **settings)
    assert library.summary.arena_bytes <= settings.get("memory_budget", np.inf)
    for x, y in (batch() for _ in range(5)):
        assert library.step(x, y) == pytest.approx(trainer.step(x, y), rel=1e-4)
        output = np.zeros((1, 3), "float32")
        assert library.call("predict", x[:1], output) == OK
        np.testing.assert_allclose(output, trainer.predict(x[:1]), atol=1e-4)
    (tmp_path / "state").write_bytes(library.state())
    back = classifier_trainer(model, **options)
    back.load_checkpoint(tmp_path / "state")
    assert_close(back.weights, trainer.weights)
    assert back.steps == 6
    assert back.step(x, y) == pytest.approx(trainer.step(x, y), rel=1e-4)


def test_several_inputs_outputs_and_indices(tmp_path):
    nodes = [
        files.node("Gather", "table ids", "e"),
        files.node("Add", "e x", "a"),
        files.node("MatMul", "a w", "b"),
    ]
    main = files.graph(
        nodes,
        {"ids": np.zeros(1, "int64"), "x": (1, 4)},
        "a b",
        table=files.normal(5, 4),
        w=files.normal(4, 2),
    )
    trainer = classifier_trainer(
        ot.load(files.save(tmp_path / "m.onnx", main)), loss=["mse", "huber"], batch_size=2
    )
    library, ids, (x, a, b) = (
        Loaded(trainer, tmp_path / "c"),
        np.array([1, 4]),
        [files.normal(2, n) for n in (4, 4, 2)],
    )
    assert library.call("train_step", ids + 1, x, a, b, 0.1, 0) == BAD_ARGUMENT
    for _ in range(3):
        assert library.step(ids, x, a, b) == pytest.approx(trainer.step([ids, x], [a, b]), rel=1e-4)


def test_the_library_refuses_what_is_wrong_and_changes_nothing(tmp_path):
    library = Loaded(classifier_trainer(), tmp_path / "c")
    library.step(X, Y)
    state = np.frombuffer(library.state(), np.uint8)
    assert library.call("init", len(library.arena) - 1) == BAD_ARENA
    assert library.call("init", len(library.arena), arena=library.arena[4:]) == BAD_ARENA
    assert library.call("predict", X, X.copy(), arena=library.arena[64:]) == BAD_ARENA
    for arguments in (
        (X, Y + 1, 0.1),
        (X, Y - 1, 0.1),
        (0, Y, 0.1),
        (X, 0, 0.1),
        (X, Y, np.nan),
        (X, Y, -1.0),
    ):
        assert library.call("train_step", *arguments, 0) == BAD_ARGUMENT
    assert library.call("train_step", X * np.inf, Y, 0.1, 0) == NOT_FINITE
    for at in (0, 13, 40, -1):
        (damaged := state.copy())[at] ^= 1
        assert library.call("load_state", damaged, len(state)) == DAMAGED
    assert (
        library.call("load_state", state, len(state) - 1) == library.call("load_state", state, 3) == DAMAGED
    )
    classifier_trainer(small_classifier(seed=1)).save_checkpoint(tmp_path / "other", format="c")
    assert library.call("load_state", np.fromfile(tmp_path / "other", np.uint8), len(state)) == FOREIGN
    assert library.state() == state.tobytes()

    second = library.step(X, Y)
    assert library.call("load_state", np.r_[np.uint8(0), state][1:], len(state)) == OK
    assert library.step(X, Y) == second
    assert library.call("load_state", np.r_[state, np.full(99, 255, np.uint8)], len(state) + 99) == OK
    assert library.call("steps") == 1
    library.arena[48:52] = 255
    assert library.call("save_state", np.zeros(1, np.uintp)) == NOT_FINITE


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_builds_without_warnings_and_gives_the_same_losses(name, tmp_path):
    if not (target := TARGETS[name]).can_build:
        pytest.skip(f"needs {target.compiler.split()[0]}")
    trainer = classifier_trainer()
    ot.export_c(trainer, tmp_path)
    program = target.build(tmp_path, flags="-O0")
    if not target.can_run:
        pytest.skip(f"it builds, and running it needs {target.emulator.split()[0]}")
    write_batches(tmp_path / "batches", [(X, Y)] * 10)
    # The second run goes on from the first one's state.
    found = losses(target.run(program, "batches", "state") + target.run(program, "batches", "state"))
    assert found == pytest.approx([trainer.step(X, Y) for _ in range(20)], rel=1e-3)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_cmake_builds_a_library_that_needs_only_libm_and_writes_only_its_arena(tmp_path):
    hostile = ["*/ #error", "a\\", "??/\n#error"]
    library = ot.export_c(
        classifier_trainer(small_classifier().with_classes(hostile)), tmp_path, name="bands"
    )
    for words in (
        ["-S", tmp_path, "-B", tmp_path / "b", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"],
        ["--build", tmp_path / "b"],
    ):
        subprocess.run(["cmake", *words], check=True, capture_output=True)
    first, *_, last = losses(subprocess.check_output([tmp_path / "b" / "example"], text=True))
    assert last < first
    symbols = re.findall(
        r" (\w) (\w+)$", subprocess.check_output(["nm", tmp_path / "b" / "libbands_train.a"], text=True), re.M
    )
    needed = {name for kind, name in symbols if kind == "U" and not name.startswith(("bands_", "_", "mem"))}
    assert needed <= {"sqrt", "sqrtf", "pow", "logf", "expf"}
    assert all(name.startswith("bands_") for kind, name in symbols if kind in "TRD")
    assert not [name for kind, name in symbols if kind in "bBC"]
    assert {name.removesuffix("_kernel") for _, name in symbols if name.endswith("_kernel")} == set(
        library.kernels
    )
    assert not (tmp_path / "ot" / "kernels" / "depthwise.h").exists()


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    import optax

    nodes = [files.node("MatMul", "x w", "h"), files.node("CumSum", "h axis", "y")]
    main = files.graph(nodes, {"x": (1, 4)}, "y", w=files.normal(4, 3), axis=np.int64(1))
    for trainer, settings, message in (
        (
            classifier_trainer(ot.load(files.save(tmp_path / "m.onnx", main))),
            {},
            r"CumSum.*operator 1.*no kernel",
        ),
        (classifier_trainer(optimizer=optax.sgd(0.1)), {}, "optax"),
        (classifier_trainer(optimizer=ot.optimizers.SGD(accumulate=2)), {}, "does not accumulate"),
        (classifier_trainer(small_classifier(batch=3)), {}, "multiple of that"),
        (classifier_trainer(), {"isa": "z80"}, "baseline compiles for any"),
        (classifier_trainer(), {"name": "a-b"}, "C identifier"),
    ):
        with pytest.raises(ot.Error, match=message):
            ot.export_c(trainer, tmp_path / "c", **settings)
    assert not (tmp_path / "c").exists()
    with pytest.raises(ot.Error, match="no earlier export"):
        ot.export_c(classifier_trainer(), tmp_path)


def test_an_embedding_links_for_a_cortex_m0_whatever_its_name(tmp_path):
    if not TARGETS["cortex-m4"].can_build:
        pytest.skip("needs arm-none-eabi-gcc")
    main = files.graph(
        [files.node("Gather", "table ids", "y")], {"ids": np.zeros(1, "int64")}, "y", table=files.normal(5, 4)
    )
    ot.export_c(
        classifier_trainer(ot.load(files.save(tmp_path / "m.onnx", main)), loss="mse"),
        tmp_path / "c",
        name="math",
    )
    program = Target("arm-none-eabi-gcc -mthumb -mcpu=cortex-m0 --specs=rdimon.specs").build(
        tmp_path / "c", flags="-Os"
    )
    assert b"math_train_step" in program.read_bytes()


def test_a_state_knows_the_frozen_weights_and_the_adapters_scale(tmp_path):
    def trainer(alpha=2, bias=0.0):
        b = ot.Builder()
        return classifier_trainer(
            ot.add_lora(b.finish(b.dense(b.input([1, 4]), 3, bias=np.full(3, bias))), alpha=alpha)
        )

    for format in ("c", "safetensors"):
        trainer().save_checkpoint(tmp_path / format, format=format)
        trainer().load_checkpoint(tmp_path / format)
        for other in (trainer(alpha=32), trainer(bias=1.0)):
            with pytest.raises(ot.Error, match="another model"):
                other.load_checkpoint(tmp_path / format)


def test_every_kernel_is_found_in_files_that_stand_on_their_own(tmp_path):
    for files_of_one in {tuple(sources._kernel_files([kernel])) for kernel in load_kernels().kernels}:
        assert files_of_one
        (tmp_path / "used.h").write_text("".join(f'#include "{name}"\n' for name in files_of_one))
        defines = [
            f'-DOT_KERNEL_FILES="{tmp_path / "used.h"}"',
            "-DOT_KERNELS(X)=0",
            f"-I{sources._NATIVE / 'kernels'}",
        ]
        subprocess.run(
            ["gcc", "-fsyntax-only", "-Werror", *defines, sources._NATIVE / "isa_baseline.c"], check=True
        )


def exact_trainer(**options):
    """Its weights are exact, so that the samples' identities hold on every machine."""
    b = ot.Builder()
    model = b.finish(
        b.dense(b.input([1, 4]), 3, kernel=(np.arange(12, dtype="float32").reshape(3, 4) - 5) / 8)
    )
    return classifier_trainer(model, **options)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_format_version_opens_whole(version, tmp_path):
    """Each sample is `exact_trainer()` after two steps on the batch below."""
    sample, trainer, fresh = SAMPLES / f"c-state-v{version}.bin", exact_trainer(), exact_trainer()
    trainer.load_checkpoint(sample)
    trainer.save_checkpoint(tmp_path / "again", format="c")
    assert (tmp_path / "again").read_bytes() == sample.read_bytes()
    for each in (trainer, fresh, fresh, fresh):
        each.step(np.eye(4, dtype="float32"), [0, 1, 2, 0])
    assert_close(trainer.weights, fresh.weights)


def test_a_damaged_or_foreign_state_leaves_a_trainer_as_it_was(tmp_path):
    content, trainer, path = (SAMPLES / "c-state-v1.bin").read_bytes(), exact_trainer(), tmp_path / "state"
    before = trainer.weights
    for at in range(len(content)):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ot.Error):
                trainer.load_checkpoint(path)
    assert_identical(trainer.weights, before)
    path.write_bytes(content)
    with pytest.raises(ot.Error, match="other trainable weights"):
        exact_trainer(trainable="biases").load_checkpoint(path)
    with pytest.raises(ot.Error, match="another optimizer"):
        (other := exact_trainer(optimizer=ot.optimizers.SGD())).load_checkpoint(path)
    other.load_checkpoint(path, weights_only=True)
    trainer.load_checkpoint(path)
    assert_identical(other.weights, trainer.weights)


def test_the_table_of_instruction_sets_is_what_the_kernels_say():
    for name, own in load_kernels().isas.items():
        assert ISAS[name][1:3] == own[1:3]


def with_a_layer_on_constants(folder):
    """Its set-up stage packs a weight and then multiplies by it."""
    nodes = [
        files.node("Gemm", "table v", "t", transB=1),
        files.node("MatMul", "x w", "h"),
        files.node("MatMul", "h t", "y"),
    ]
    weights = {"table": files.normal(50, 8), "v": files.normal(40, 8) / 8, "w": files.normal(4, 50) / 8}
    return ot.load(files.save(folder / "m.onnx", files.graph(nodes, {"x": (1, 4)}, "y", **weights)))


@pytest.mark.thorough
@pytest.mark.parametrize("isa", ["neon", "avx2", "avx512"])
@pytest.mark.parametrize(
    ("make", "trainable"),
    [
        (lambda _: every_convolution(), "last:2"),
        (lambda folder: ot.add_head(int8_model(folder), 3), "new"),
        (with_a_layer_on_constants, "w"),
        (lambda folder: ot.load(stacked(folder / "model.onnx", "LSTM", 5)), "last:1"),
    ],
    ids=["convolutions", "integers", "constants", "recurrent"],
)
def test_frozen_weights_are_packed_for_any_instruction_set(isa, make, trainable, tmp_path):
    model = make(tmp_path)
    trainer = classifier_trainer(model, trainable=trainable)
    ot.export_c(trainer, folder := tmp_path / "c", isa=isa)
    target = TARGETS["gcc" if isa in available_isas() else "aarch64"]
    if not target.can_run or (isa != "neon" and isa not in available_isas()):
        pytest.skip("it is exported, and cannot run here")
    x = np.random.default_rng(0).random((8, *model.input_types[0].shape[1:]), "float32")
    write_batches(folder / "batches", [(x, Y)] * 3)
    found = losses(target.run(target.build(folder, flags="-O0"), "batches"))
    assert found == pytest.approx([trainer.step(x, Y) for _ in range(3)], rel=1e-3)
