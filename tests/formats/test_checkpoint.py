from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import onert_train as ot
from onert_train.formats.state.checkpoint import VERSION
from tests.support import assert_identical, classifier_data, classifier_trainer

SAMPLES = Path(__file__).parent / "samples"


def test_a_resumed_run_matches_an_unbroken_one(tmp_path):
    data, (unbroken, first, second) = classifier_data(30), (classifier_trainer() for _ in range(3))
    unbroken.fit(*data, epochs=3, progress=False)
    first.fit(*data, epochs=1, progress=False)
    first.save_checkpoint(tmp_path / "run.ckpt")
    second.load_checkpoint(tmp_path / "run.ckpt")
    second.fit(*data, epochs=2, progress=False)
    assert_identical(second.weights, unbroken.weights)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_format_version_opens_whole(version, tmp_path):
    """Each sample is `classifier_trainer()` after six steps of a run with early stopping on `classifier_data(30)`."""
    sample = SAMPLES / f"checkpoint-v{version}.safetensors"
    trainer = classifier_trainer()
    trainer.load_checkpoint(sample)
    trainer.save_checkpoint(tmp_path / "again")
    assert_identical(load_file(tmp_path / "again"), load_file(sample))
    run = {"epochs": 3, "patience": 3, "monitor": "loss", "progress": False}
    resumed = classifier_trainer(threads=1).fit(*classifier_data(30), resume=sample, **run)
    assert resumed["loss"] == pytest.approx(
        classifier_trainer().fit(*classifier_data(30), **run)["loss"], rel=1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": ot.optimizers.SGD()}, "saved with 'SGD'"),
        ({"trainable": "last:2"}, "lacks 'weights/conv"),
    ],
)
def test_another_runs_checkpoint_changes_nothing(options, message, tmp_path):
    other, trainer = classifier_trainer(**options), classifier_trainer(trainable="all")
    other.step(*classifier_data(8))
    other.save_checkpoint(tmp_path / "other")
    before = trainer.weights
    with pytest.raises(ot.Error, match=message):
        trainer.load_checkpoint(tmp_path / "other")
    assert_identical(trainer.weights, before)


def test_files_that_are_not_checkpoints_are_refused(tmp_path):
    trainer, path = classifier_trainer(), tmp_path / "file"
    with pytest.raises(ot.Error, match="file"):
        trainer.load_checkpoint(path)
    save_file({"a": np.zeros(1)}, path)
    with pytest.raises(ot.Error, match="not one that save_checkpoint wrote"):
        trainer.load_checkpoint(path)
    save_file({"a": np.zeros(1)}, path, {"format": "onert_train.checkpoint", "version": "99"})
    with pytest.raises(ot.Error, match="upgrade"):
        trainer.load_checkpoint(path)
    trainer.save_checkpoint(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ot.Error, match="damaged"):
        trainer.load_checkpoint(path)


def test_weights_alone_load_under_another_optimizer(tmp_path):
    other, trainer = classifier_trainer(optimizer=ot.optimizers.SGD()), classifier_trainer()
    other.step(*classifier_data(8))
    other.save_checkpoint(tmp_path / "other")
    trainer.load_checkpoint(tmp_path / "other", weights_only=True)
    assert_identical(trainer.weights, other.weights)


def accumulating(batches, **options):
    optimizer = ot.optimizers.Adam(ot.optimizers.cosine_decay(0.01, 5, warmup=1), accumulate=batches)
    return classifier_trainer(optimizer=optimizer, **options)


def test_a_run_resumes_between_two_updates(tmp_path):
    data, (unbroken, first, second) = classifier_data(40), (accumulating(3) for _ in range(3))
    unbroken.fit(*data, epochs=3, progress=False)
    first.fit(*data, progress=False)  # Five batches, so two are pending.
    first.save_checkpoint(tmp_path / "run.ckpt")
    second.load_checkpoint(tmp_path / "run.ckpt")
    second.fit(*data, epochs=2, progress=False)
    assert_identical(second.weights, unbroken.weights)


def test_pending_gradients_are_never_dropped(tmp_path):
    first, shorter, batch = accumulating(3), accumulating(2), classifier_data(8)
    first.fit(*classifier_data(40), progress=False)
    first.save_checkpoint(tmp_path / "run.ckpt")
    with pytest.raises(ot.Error, match="gradients that wait for an update"):
        accumulating(1).load_checkpoint(tmp_path / "run.ckpt")
    shorter.load_checkpoint(tmp_path / "run.ckpt")
    for trainer in (first, shorter):
        trainer.step(*batch)
    assert_identical(shorter.weights, first.weights)
