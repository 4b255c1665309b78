import struct

import numpy as np
import pytest

import onert_train as ot
from onert_train.formats.onert.checkpoint import read_checkpoint, write_checkpoint
from onert_train.formats.onert.constants import Outline, checkpoint_constants, checkpoint_order
from onert_train.optimizers import SGD, Adam, AdamW
from onert_train.training.checkpoints.onert_files import is_onert_checkpoint, with_onert_weights
from tests.formats.onert_models import batch, tangle
from tests.formats.tflite_files import Sketch, normal
from tests.support import assert_identical, classifier_data, classifier_trainer, small_classifier


@pytest.fixture
def model(tmp_path):
    return ot.load(tangle(4, seed=2).save(tmp_path / "model.circle", b"CIR0"))


def trained(model, optimizer=None, steps=2, **options):
    trainer = ot.Trainer(
        model, loss="categorical_crossentropy", optimizer=optimizer or Adam(0.01), batch_size=2, **options
    )
    for _ in range(steps):
        trainer.step(*batch())
    return trainer


def saved(trainer, folder):
    trainer.save_checkpoint(folder / "saved", format="onert")
    return folder / "saved"


def assert_refused(model, path, message, **options):
    trainer, untouched = (trained(model, steps=1, **options) for _ in range(2))
    with pytest.raises(ot.Error, match=message):
        trainer.load_checkpoint(path)
    for each in (trainer, untouched):
        each.step(*batch())
    assert_identical(trainer.weights, untouched.weights)


def test_the_order_is_that_of_a_file_by_onert():
    operators = [(0, 1, 2, 3), (3, 4, 5, 6), (6, 7), (7, 8, 9), (9, 10, 11, 12), (12, 13, 14, 15), (15, 16)]
    outline = Outline(17, {1, 2, 4, 5, 8, 10, 11, 13, 14}, [0], 16, operators)
    assert checkpoint_order(outline) == [5, 8, 2, 14, 1, 13, 4, 11, 10]
    with pytest.raises(ot.Error, match="20,753 tensors"):
        checkpoint_order(outline._replace(tensor_count=30_000))


@pytest.mark.parametrize("optimizer", [SGD(0.1), Adam(0.01)])
def test_a_built_model_resumes_bit_for_bit(tmp_path, optimizer):
    first, second = (classifier_trainer(optimizer=optimizer) for _ in range(2))
    first.step(*classifier_data(8))
    second.load_checkpoint(saved(first, tmp_path))
    for trainer in (first, second):
        trainer.step(*classifier_data(8))
    assert_identical(second.weights, first.weights)
    first.save_checkpoint(tmp_path / "own")
    assert [is_onert_checkpoint(tmp_path / name) for name in ("saved", "own", "absent")] == [
        True,
        False,
        False,
    ]


def test_a_weight_that_was_frozen_starts_with_zero_moments(model, tmp_path):
    before = read_checkpoint(saved(trained(model, trainable="last:2"), tmp_path))
    trainer = trained(model)
    trainer.load_checkpoint(tmp_path / "saved")
    after = read_checkpoint(saved(trainer, tmp_path))
    pairs = list(zip(before.moments[0], after.moments[0], strict=True))
    assert any(new.size > old.size for old, new in pairs)
    assert all(np.array_equal(old, new) if old.size else not new.any() for old, new in pairs)


def test_frozen_weights_that_differ_are_not_ignored(model, tmp_path):
    first = next(w.layers[0].position for w in ot.list_weights(model) if w.name == "kernel1")
    wider = f"last:{len(model.layers) - first}"
    source = trained(model, trainable=wider)
    path = saved(source, tmp_path)
    assert_refused(model, path, f"trainable='{wider}'", trainable="last:2")
    trainer = trained(with_onert_weights(model, path), trainable="last:2")
    trainer.load_checkpoint(path)
    assert trainer.step(*batch()) == pytest.approx(source.step(*batch()), rel=1e-6)
    with pytest.raises(ot.Error, match="was loaded from"):
        trainer.export(tmp_path / "model.circle")


@pytest.mark.parametrize("optimizer", [SGD(), SGD(momentum=0.9), AdamW()])
def test_another_optimizer_takes_only_the_weights(model, tmp_path, optimizer):
    source, trainer = trained(model), trained(model, optimizer)
    assert_refused(model, saved(source, tmp_path), "saved with Adam.*weights_only", optimizer=optimizer)
    trainer.load_checkpoint(tmp_path / "saved", weights_only=True)
    assert_identical(trainer.weights, source.weights)


@pytest.mark.parametrize(
    ("name", "block", "change", "message"),
    [
        ("kernel0", 0, lambda x: x[:-1], "60 bytes for 'kernel0'"),
        ("kernel0", 1, lambda x: x[:-1], "60 bytes for 'kernel0'"),
        ("flat", 0, lambda x: x[::-1], "'flat', which training never changes"),
        ("kernel0", 0, lambda x: x * np.nan, "NaN values for 'kernel0'"),
        ("kernel0", 1, lambda x: x + np.inf, "Adam's m of 'kernel0'"),
        ("kernel0", 2, lambda x: x - 1, "Adam's v of 'kernel0'"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(model, tmp_path, name, block, change, message):
    checkpoint = read_checkpoint(path := saved(trained(model), tmp_path))
    tensors = [checkpoint.weights, *checkpoint.moments][block]
    at = [constant.name for constant in checkpoint_constants(model)].index(name)
    tensors[at] = change(tensors[at].view(np.float32))
    write_checkpoint(checkpoint, path)
    assert_refused(model, path, message)


def test_another_models_file_is_refused(model, tmp_path):
    assert_refused(
        model, saved(classifier_trainer(), tmp_path), "does not fit this model: it holds 7 tensors"
    )


def test_copies_of_a_shared_weight_must_agree(tmp_path):
    sketch = tangle(2, shares=False)
    sketch.graph.operators[1].inputs[1] = sketch.graph.operators[0].inputs[1]
    model = ot.load(sketch.save(tmp_path / "tied.tflite"))
    trained(model).load_checkpoint(path := saved(trained(model), tmp_path))
    checkpoint, names = read_checkpoint(path), [constant.name for constant in checkpoint_constants(model)]
    assert names.count("kernel0") == 2
    checkpoint.weights[names.index("kernel0")] = normal(4, 4)
    write_checkpoint(checkpoint, path)
    assert_refused(model, path, "different values for 'kernel0'")


def test_any_cut_or_wrong_offset_is_refused(model, tmp_path):
    trainer = trained(model)
    content = saved(trainer, tmp_path).read_bytes()
    first, second, _, count = struct.unpack_from("<4I", content, 4)
    fields = [0, *range(4, 20, 4), *(start + 4 * at for start in (20, first, second) for at in range(count))]
    damaged = [content[:size] for size in (*range(30), len(content) - 1)] + [content + b"\0"]
    for at in fields:
        old = int.from_bytes(content[at : at + 4], "little")
        damaged += [content[:at] + struct.pack("<I", x) + content[at + 4 :] for x in (old + 4, 2**32 - 1)]
    for number, each in enumerate([*damaged, content[:2] + b"\2" + content[3:]]):
        (path := tmp_path / str(number)).write_bytes(each)
        with pytest.raises(ot.Error, match=str(path)):
            trainer.load_checkpoint(path)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (SGD(momentum=0.9), "SGD with momentum"),
        (Adam(state_bits=8), "8-bit"),
        (AdamW(), "not of AdamW"),
        (Adam(accumulate=3), "wait for an update"),
    ],
)
def test_state_that_the_format_lacks_is_not_dropped(model, tmp_path, optimizer, message):
    with pytest.raises(ot.Error, match=message):
        saved(trained(model, optimizer), tmp_path)
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.graph.outputs.append(s.graph.operators[0].outputs[0]), "2 outputs"),
        (lambda s: s.input(1, 4), "belongs to no operator"),
        (Sketch, "2 subgraphs"),
    ],
)
def test_a_model_that_onert_does_not_train_has_no_order(tmp_path, change, message):
    change(sketch := tangle(2))
    with pytest.raises(ot.Error, match=message):
        checkpoint_constants(ot.load(sketch.save(tmp_path / "model.tflite")))


def test_adapters_have_no_place(tmp_path):
    with pytest.raises(ot.Error, match="it has adapters"):
        saved(classifier_trainer(ot.add_lora(small_classifier(), rank=1)), tmp_path)
