import re

import numpy as np
import pytest

import onert_train as ot
from onert_train.ir.progress import Meter

QUICK = ("--scale", "1/255", "--learning-rate", "0.02")


def accuracies(outcome):
    return [float(number) for number in re.findall(r"([\d.]+)%", outcome.field("accuracy"))]


@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
def test_the_export_has_the_reported_accuracy(cli, model, data, samples, tmp_path, suffix):
    tuned = tmp_path / f"tuned{suffix}"
    outcome = cli(model, "--data", data, *QUICK, "--epochs", 5, "--export", tuned)
    assert (outcome.status, outcome.err) == (0, "")
    before, after = accuracies(outcome)
    assert before < 70 < 95 < after

    x, y = (array[160:] for array in samples)
    scores = ot.Session(ot.load(tuned)).run([x.reshape(-1, 12) / np.float32(255)])[0]
    assert after == pytest.approx(100 * np.mean(scores.argmax(axis=1) == y))
    assert {path.name for path in tmp_path.iterdir()} == {model.name, data.name, tuned.name}


@pytest.mark.parametrize(
    ("units", "activation", "labels", "loss"),
    [
        (3, "softmax", lambda y: y, "sparse_categorical_crossentropy"),
        (3, None, lambda y: y[:, None] * 1.0, "sparse_categorical_crossentropy"),
        (3, "softmax", lambda y: np.eye(3)[y], "categorical_crossentropy"),
        (3, None, lambda y: np.eye(3)[y], "categorical_crossentropy"),
        (1, "sigmoid", lambda y: y == 1, "binary_crossentropy"),
        (1, None, lambda y: y % 2, "binary_crossentropy"),
        (3, None, lambda y: 1 - np.eye(3)[y], "binary_crossentropy"),
        (1, None, lambda y: y, "mse"),
    ],
)
def test_the_loss_is_inferred(cli, save_model, samples, tmp_path, units, activation, labels, loss):
    np.savez(tmp_path / "data.npz", x=samples[0], y=labels(samples[1]))
    outcome = cli(save_model(units, activation), "--data", tmp_path / "data.npz", *QUICK)
    assert outcome.status == 0, outcome.err
    assert outcome.field("Loss").split()[1] == loss
    assert "samples at random" in outcome.field("Validation")


def test_unscaled_pixels_are_pointed_out(cli, model, data):
    assert "add --scale 1/255" in cli(model, "--data", data).out
    assert "add --scale" not in cli(model, "--data", data, "--scale", 1).out
    scaled = cli(model, "--data", data, "--scale", "2/255", "--offset", -1)
    assert "divided by 127.5, minus 1" in scaled.field("Preprocess")
    assert "flattened" in scaled.field("Inputs")


def test_the_choice_of_validation_data(cli, model, data, samples, tmp_path):
    np.savez(tmp_path / "other.npz", x=samples[0][:7], y=samples[1][:7])
    for flags, expected in [
        ((), "x_test in data.npz: 40 samples"),
        (("--validation", tmp_path / "other.npz"), "x in other.npz: 7 samples"),
        (("--validation-split", 0.25), "samples at random"),
        (("--validation-split", 0), "none"),
    ]:
        outcome = cli(model, "--data", data, *QUICK, *flags)
        assert expected in outcome.field("Validation")
        assert ("On 160 training samples" in outcome.out) == (expected == "none")


def test_validation_data_of_another_type_is_pointed_out(cli, model, data, samples, tmp_path):
    np.savez(tmp_path / "scaled.npz", x=samples[0] / 255, y=samples[1])
    outcome = cli(model, "--data", data, *QUICK, "--validation", tmp_path / "scaled.npz")
    assert "x in scaled.npz is float64 and x_train in data.npz is uint8" in outcome.out


def test_flags_reach_the_trainer(cli, model, data, tmp_path):
    def exported(*flags):
        path = tmp_path / "tuned.tflite"
        assert (
            cli(model, "--data", data, *QUICK, "--threads", 1, "--export", path, "--force", *flags).status
            == 0
        )
        return path.read_bytes()

    changes = [
        "--seed=1",
        "--optimizer=sgd",
        "--optimizer=adamw",
        "--batch-size=7",
        "--epochs=2",
        "--trainable=biases",
    ]
    assert exported() == exported()
    assert len({exported(), *map(exported, changes)}) == 1 + len(changes)


def test_resuming_equals_not_stopping(cli, model, data, tmp_path):
    common = (model, "--data", data, *QUICK, "--threads", 1)
    cli(*common, "--epochs", 2, "--export", tmp_path / "straight.tflite")
    cli(*common, "--checkpoint", tmp_path / "run.safetensors")
    cli(
        *common,
        "--epochs",
        2,
        "--resume",
        tmp_path / "run.safetensors",
        "--export",
        tmp_path / "resumed.tflite",
    )
    assert (tmp_path / "resumed.tflite").read_bytes() == (tmp_path / "straight.tflite").read_bytes()


@pytest.mark.parametrize("flags", [(), ("--checkpoint", "tuned.ckpt")])
def test_ctrl_c_saves_the_run_and_says_how_to_go_on(cli, model, data, tmp_path, monkeypatch, flags):
    def interrupt(self, samples, scores=None):
        if scores:  # In an epoch.
            raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    words = model, "--data", data, *QUICK, "--epochs", 2, *flags, "--export", "tuned.tflite"
    with monkeypatch.context() as patch:
        patch.setattr(Meter, "advance", interrupt)
        outcome = cli(*words)
    assert (outcome.status, outcome.err.strip()) == (130, "Interrupted.")
    assert outcome.field("Saved").endswith("add: --resume tuned.ckpt")
    assert not (tmp_path / "tuned.tflite").exists()
    assert (
        "Resume it, choose another name, or remove tuned.ckpt"
        in cli(*words, "--checkpoint", "tuned.ckpt").err
    )
    assert "after 0 epoch(s) and 1 step(s)" in cli(*words, "--resume", "tuned.ckpt").out
    cli(model, "--data", data, *QUICK, "--epochs", 2, "--export", "straight.tflite")
    assert (tmp_path / "tuned.tflite").read_bytes() == (tmp_path / "straight.tflite").read_bytes()


def test_the_source_is_replaced_only_when_asked(cli, model, data):
    before = model.read_bytes()
    assert "--overwrite-source" in cli(model, "--data", data, *QUICK, "--export", model).err
    assert model.read_bytes() == before
    assert cli(model, "--data", data, *QUICK, "--export", model, "--overwrite-source").status == 0
    assert model.read_bytes() != before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--export tuned.h5", ".tflite"),
        ("--export absent/tuned.tflite", "does not exist"),
        ("--export .", "is a folder"),
        ("--checkpoint model.tflite", "would overwrite"),
        ("--checkpoint data.npz", "would overwrite"),
        ("--resume absent.safetensors", "absent.safetensors"),
        ("--labels model.tflite", "no known format"),
        ("--loss hinge", "hinge"),
        ("--trainable nothing*", "nothing*"),
        ("--backends abacus", "abacus"),
    ],
)
def test_errors_come_before_training(cli, model, data, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    outcome = cli(model, "--data", data, *flags.split())
    assert outcome.status == 1
    assert outcome.err.startswith("error: ") and message in outcome.err and ".onert-train-" not in outcome.err
    assert "Before" not in outcome.out


@pytest.mark.parametrize(
    "flag",
    [
        "--epochs=0",
        "--batch-size=-1",
        "--scale=1/0",
        "--learning-rate=nan",
        "--validation-split=1",
        "--epoch=1",
    ],
)
def test_bad_flags(cli, flag):
    outcome = cli("model.tflite", "--data", "data.npz", flag)
    assert outcome.status == 2
    assert flag.partition("=")[0] in outcome.err.splitlines()[-1]
