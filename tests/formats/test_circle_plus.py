from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

import onert_train as ot
from onert_train.formats.onert.circle_plus import ENTRY, TrainingInfo, read_training_info, training_metadata
from onert_train.optimizers import SGD, Adam, AdamW
from tests.support import classifier_trainer, small_classifier

MODEL = small_classifier()
INFO = TrainingInfo("adam", 0.01, "categorical_crossentropy", "sum", 8, (1, 3), 4, 2, 0.8, 0.99, 1e-5, True)


def holding(content):
    return replace(MODEL, source=SimpleNamespace(metadata={ENTRY: content}.get))


def exported(trainer, path, **options):
    trainer.export(path, **options)
    return ot.load(path)


@pytest.mark.parametrize("info", [INFO, TrainingInfo("sgd", 0.0, "mse", "mean", 0, ())])
def test_every_field_comes_back(info):
    assert read_training_info(holding(training_metadata(info)[ENTRY])) == info


@pytest.mark.parametrize("suffix", [".circle", ".tflite"])
def test_an_export_adds_keeps_and_replaces_the_entry(tmp_path, suffix):
    model = exported(classifier_trainer(), tmp_path / f"plain{suffix}")
    assert read_training_info(model) is None
    model = exported(classifier_trainer(model), tmp_path / f"plus{suffix}", circle_plus=True)
    info = TrainingInfo("adam", 0.01, "categorical_crossentropy", "mean", 8, tuple(range(len(model.layers))))
    assert read_training_info(model) == info
    trainer = classifier_trainer(model, optimizer=SGD(0.5))
    assert read_training_info(exported(trainer, tmp_path / "kept.circle")) == info
    new = exported(trainer, tmp_path / "new.circle", circle_plus=True)
    assert read_training_info(new) == replace(info, optimizer="sgd", learning_rate=0.5)


@pytest.mark.parametrize(("trainable", "operators"), [("last:2", (4, 5)), ([0, 4], (0, 4)), ([3], (3,))])
def test_the_operators_that_train_are_listed(tmp_path, trainable, operators):
    model = exported(classifier_trainer(trainable=trainable), tmp_path / "m.circle", circle_plus=True)
    assert read_training_info(model).trainable_ops == operators


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": AdamW()}, "AdamW"),
        ({"optimizer": SGD(momentum=0.5)}, "momentum"),
        ({"optimizer": SGD(lambda _: 0.1)}, "schedule"),
        ({"optimizer": Adam(clip_norm=1)}, "clipping"),
        ({"optimizer": Adam(beta1=0)}, "beta1 is 0"),
        ({"loss": "mae"}, "the loss mae"),
        ({"loss": ot.losses.CategoricalCrossentropy(label_smoothing=0.1)}, "smoothing"),
        ({"trainable": "biases"}, "a part of an operator's weights"),
        ({"model": small_classifier().with_outputs(["op:4"])}, "another tensor"),
    ],
)
def test_settings_that_it_cannot_hold_are_refused(tmp_path, options, message):
    with pytest.raises(ot.Error, match=message):
        classifier_trainer(**options).export(tmp_path / "m.circle", circle_plus=True)
    assert not list(tmp_path.iterdir())


def test_an_operator_that_the_model_lacks_is_damage():
    with pytest.raises(ot.Error, match="damaged: there is no operator 6"):
        read_training_info(holding(training_metadata(replace(INFO, trainable_ops=(6,)))[ENTRY]))


def test_damage_gives_an_error_or_sound_settings():
    content = training_metadata(INFO)[ENTRY]
    flipped = [content[:at] + x + content[at + 1 :] for at in range(len(content)) for x in (b"\0", b"\xff")]
    for each in (*flipped, *(content[:size] for size in range(1, len(content)))):
        info = INFO
        with suppress(ot.Error):
            info = read_training_info(holding(each))
        assert training_metadata(info)
