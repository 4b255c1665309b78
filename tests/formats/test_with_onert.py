"""Exchanges files with the real onert, and reads some that it wrote."""

from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from onert_train.formats.onert.checkpoint import read_checkpoint
from onert_train.formats.onert.circle_plus import TrainingInfo, read_training_info
from onert_train.formats.onert.constants import checkpoint_constants
from tests.formats import onert_wheel as wheel
from tests.formats.onert_models import batch, tangle
from tests.support import assert_identical, classifier_data, small_classifier

SAMPLES = Path(__file__).parents[3] / "shared/onert-samples"
OPTIMIZERS = {wheel.SGD: ot.optimizers.SGD, wheel.ADAM: ot.optimizers.Adam}

needs_onert = pytest.mark.skipif(not wheel.IS_INSTALLED, reason="the onert package is not installed")
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason=f"onert's sample files are not in {SAMPLES}")


def trainer_for(model, optimizer=wheel.ADAM, last=-1, rate=0.01, loss="categorical_crossentropy"):
    trainable = "all" if last < 0 else f"last:{last}"
    return ot.Trainer(
        model, loss=loss, optimizer=OPTIMIZERS[optimizer](rate), batch_size=2, trainable=trainable
    )


def job(model, actions, optimizer=wheel.ADAM, last=-1, **more):
    settings = 0.01, 2, wheel.CROSSENTROPY, wheel.MEAN, optimizer, last
    return {"model": model, "actions": actions, "settings": settings, **more}


def steps(trainer, data, count=2):
    return [trainer.step(*data) for _ in range(count)]


def close(losses):
    return pytest.approx(losses, rel=1e-5)


@pytest.fixture
def data(tmp_path):
    x, y = classifier_data(2)
    np.savez(tmp_path / "data.npz", x, y := np.eye(3, dtype=np.float32)[y])
    trainer_for(small_classifier()).export(tmp_path / "m.circle")
    return x, y


@needs_onert
def test_the_order_holds_as_onerts_tables_grow(tmp_path):
    jobs = []
    for seed, layers in enumerate([1, 3, 5, 8, 12, 20, 45, 80]):
        inputs = 1 + seed % 2
        tangle(layers, seed, inputs=inputs).save(tmp_path / f"{seed}.circle", b"CIR0")
        np.savez(tmp_path / f"{seed}.npz", *batch(inputs))
        jobs.append(job(f"{seed}.circle", ["evaluate", f"export_checkpoint {seed}"], data=f"{seed}.npz"))
    wheel.run(tmp_path, *jobs)
    for seed in range(len(jobs)):
        ours = [x.data.tobytes() for x in checkpoint_constants(ot.load(tmp_path / f"{seed}.circle"))]
        assert ours == [x.tobytes() for x in read_checkpoint(tmp_path / str(seed)).weights]


@needs_onert
@pytest.mark.parametrize(
    ("optimizer", "last", "is_tangled"),
    [(wheel.SGD, -1, False), (wheel.ADAM, -1, True), (wheel.ADAM, 3, False)],
)
def test_each_resumes_the_others_checkpoint(tmp_path, data, optimizer, last, is_tangled):
    if is_tangled:
        tangle(8).save(tmp_path / "m.circle", b"CIR0")
        np.savez(tmp_path / "data.npz", *(data := batch()))
    first, second = (trainer_for(ot.load(tmp_path / "m.circle"), optimizer, last) for _ in range(2))
    steps(first, data)
    first.save_checkpoint(tmp_path / "ours", format="onert")
    unbroken, resumed = wheel.run(
        tmp_path,
        job("m.circle", ["step", "step", "export_checkpoint theirs", "step", "step"], optimizer, last),
        job("m.circle", ["import_checkpoint ours", "step", "step"], optimizer, last),
    )
    assert resumed == close(steps(first, data))
    second.load_checkpoint(tmp_path / "theirs")
    second.save_checkpoint(tmp_path / "again", format="onert")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "theirs").read_bytes()
    assert steps(second, data) == close(unbroken[2:])


@needs_onert
@pytest.mark.parametrize(
    ("name", "optimizer", "last", "loss", "codes"),
    [
        ("ours.circle", wheel.ADAM, 3, "categorical_crossentropy", (wheel.CROSSENTROPY, wheel.MEAN)),
        ("ours.tflite", wheel.SGD, -1, ot.losses.MeanSquaredError(reduction="sum"), (wheel.MSE, wheel.SUM)),
    ],
)
def test_each_reads_the_others_circle_plus(tmp_path, data, name, optimizer, last, loss, codes):
    trainer = trainer_for(ot.load(tmp_path / "m.circle"), optimizer, last, loss=loss)
    trainer.export(tmp_path / name, circle_plus=True)
    settings = [0.01, 2, *codes, optimizer, last]
    (read, *losses), _ = wheel.run(
        tmp_path,
        {"model": name, "actions": ["step", "step"]},
        {
            "model": "m.circle",
            "actions": ["step", "step", "export_circleplus theirs.circle"],
            "settings": settings,
        },
    )
    assert read == close(settings)
    assert losses == close(steps(trainer, data))
    theirs = ot.load(tmp_path / "theirs.circle")
    assert read_training_info(theirs) == read_training_info(ot.load(tmp_path / name))
    assert trainer_for(theirs, loss=loss).step(*data) == close(trainer.step(*data))


@needs_onert
def test_onert_runs_our_exports(tmp_path, data):
    trainer_for(small_classifier()).export(tmp_path / "m.tflite")
    trainer = trainer_for(ot.load(tmp_path / "m.tflite"), loss="sparse_categorical_crossentropy")
    trainer.step(data[0], data[1].argmax(1))
    trainer.export(tmp_path / "plain.circle")
    trainer.export(tmp_path / "plus.circle", circle_plus=True)
    for outputs in wheel.run(
        tmp_path, *({"model": f"{x}.circle", "actions": "infer"} for x in ("plain", "plus"))
    ):
        np.testing.assert_allclose(outputs, trainer.predict(data[0]), rtol=1e-5)


def sample_batch():
    x = (7 * np.arange(72, dtype=np.float32) % 11 - 5) / 5
    return x.reshape(2, 6, 6, 1), np.eye(3, dtype=np.float32)[[0, 2]]


@needs_samples
@pytest.mark.parametrize(
    ("name", "settings", "losses"),
    [
        ("tiny-sgd.ckpt", (wheel.SGD, -1, 0.1), [1.290318, 1.108262, 1.069389, 1.015331]),
        ("tiny-adam-last3.ckpt", (wheel.ADAM, 3, 0.01), [1.290318, 1.252299, 1.216520, 1.182983]),
    ],
)
def test_the_sample_checkpoints(tmp_path, name, settings, losses):
    trainer = trainer_for(ot.load(SAMPLES / "tiny.circle"), *settings)
    assert steps(trainer, sample_batch(), 4) == close(losses)
    trainer.load_checkpoint(SAMPLES / name)
    trainer.save_checkpoint(tmp_path / name, format="onert")
    assert (tmp_path / name).read_bytes() == (SAMPLES / name).read_bytes()
    assert trainer.step(*sample_batch()) == close(losses[-1])


@needs_samples
def test_the_sample_circle_plus():
    model = ot.load(SAMPLES / "tiny-plus.circle")
    assert read_training_info(model) == TrainingInfo(
        "adam", 0.01, "categorical_crossentropy", "mean", 2, (4, 5, 6)
    )
    plus, resumed = trainer_for(model), trainer_for(ot.load(SAMPLES / "tiny.circle"))
    resumed.load_checkpoint(SAMPLES / "tiny-adam-last3.ckpt")
    assert_identical(plus.weights, resumed.weights)
    assert plus.step(*sample_batch()) == close(1.182983)
