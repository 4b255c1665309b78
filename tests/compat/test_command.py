import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from onert_train.compat.command import main
from onert_train.compat.command.raw_data import read_tensors, split
from onert_train.compat.training import Training
from onert_train.formats.onert.checkpoint import read_checkpoint
from onert_train.formats.onert.circle_plus import read_training_info, training_metadata
from onert_train.ir import FLOAT32, INT32, TensorType

DATA = "--load_input:raw x.bin --load_expected:raw y.bin"
USUAL = f"m.circle {DATA} --batch_size 2 --learning_rate 0.01 --loss 2 --loss_reduction_type 1 --optimizer 2"
RULE = "=" * 35
PRINTED = f"""\
Model Filename m.circle
== training parameter ==
- learning_rate        = 0.01
- batch_size           = 2
- loss_info            = {{loss = categorical crossentropy, reduction = sum over batch size}}
- optimizer            = adam
- num_of_trainable_ops = -1
========================
Epoch 1/1 - time: #ms/step - loss: [0] # - categorical_accuracy: [0] # - val_loss: [0] # - val_categorical_accuracy: [0] #
{RULE}
MODEL_LOAD   takes # ms
PREPARE      takes # ms
EXECUTE      takes # ms
- Epoch 1      takes # ms
{RULE}
"""  # noqa: E501


def run(words):
    return main(words.split())


def test_it_prints_onerts_lines_with_the_means_of_whole_batches(data, capsys):
    assert run(f"{USUAL} --epoch 1 --metric 0 --validation_split 0.3 -m -v 1 --output_sizes [0,12]") == 0
    out = capsys.readouterr().out
    phases = "".join(f"- {phase:<12} takes # kb\n" for phase in ("MODEL_LOAD", "PREPARE", "EXECUTE"))
    memory = "".join(f"{gauge}\n{phases}{RULE}\n" for gauge in ("RSS", "HWM", "PSS"))
    assert re.sub(r"\d+\.\d{3,4}|[1-9]\d+(?= kb)", "#", out) == PRINTED + memory

    x, y = data
    trainer = ot.Trainer(
        ot.load("m.circle"), loss="categorical_crossentropy", optimizer=ot.optimizers.Adam(0.01)
    )
    steps = []
    for at in (0, 2, 4):
        steps.append(list(trainer.evaluate(x[at : at + 2], y[at : at + 2]).values()))
        trainer.step(x[at : at + 2], y[at : at + 2])
    wanted = [*np.mean(steps, 0), *trainer.evaluate(x[7:9], y[7:9]).values()]
    assert list(map(float, re.findall(r"\[0\] (\S+)", out))) == pytest.approx(wanted, abs=1e-4)


def test_a_resumed_run_is_an_unbroken_one():
    assert run(f"{USUAL} --epoch 2 --export_circle whole") == 0
    assert run(f"{USUAL} --epoch 1 --export_checkpoint c") == 0
    assert run(f"{USUAL} --epoch 1 --checkpoint c --export_checkpoint c --export_circle resumed") == 0
    assert Path("whole").read_bytes() == Path("resumed").read_bytes() != Path("m.circle").read_bytes()
    assert read_checkpoint(Path("c")).updates == 10


def test_flags_beat_the_metadata_field_by_field(capsys):
    assert run(f"{USUAL} --epoch 0 --num_of_trainable_ops 3 --export_circleplus a.circle") == 0
    assert run(f"a.circle {DATA} --epoch 1 --optimizer 1 --export_circleplus b.circle") == 0
    model = ot.load("a.circle")
    stored = read_training_info(model)
    assert stored.trainable_ops == (4, 5, 6)
    assert read_training_info(ot.load("b.circle")) == replace(stored, optimizer="sgd")

    model.write(Path("c.circle"), metadata=training_metadata(stored := replace(stored, trainable_ops=(0, 5))))
    assert run(f"c.circle {DATA} --epoch 1 --export_circleplus d.circle") == 0
    assert "num_of_trainable_ops = -2" in capsys.readouterr().out
    assert read_training_info(ot.load("d.circle")) == stored


@pytest.mark.parametrize(
    ("words", "status", "reason"),
    [
        (f"m.circle {DATA} --loss 1", 1, "--batch_size, --loss_reduction_type, --optimizer"),
        ("m.circle", 1, "--load_input:raw"),
        (f"none.circle {DATA}", 1, "cannot find none.circle"),
        (f"{USUAL} --loss 3", 1, "--loss"),
        (f"{USUAL} --metric 1", 1, "--metric"),
        (f"{USUAL} --learning_rate nan", 1, "--learning_rate"),
        (f"{USUAL} --validation_split 1.5", 1, "from 0 to 1"),
        (f"{USUAL} --output_sizes [1]", 1, "JSON array"),
        (f"{USUAL} --num_of_trainable_ops 8", 1, "-1 to 7"),
        (f"{USUAL} --export_circle m.circle", 1, "overwrite the model"),
        (f"{USUAL} --export_checkpoint y.bin", 1, "overwrite --load_expected:raw"),
        (f"{USUAL} --export_circle none/m.circle", 1, "cannot write"),
        (f"{USUAL} --load_input:raw x.npy", 255, "no whole number of samples"),
        (f"{USUAL} --load_expected:raw x.bin", 255, "has 11 samples, and the expected file 264"),
        (f"{USUAL} --batch_size 12", 255, "training part has 11"),
        (f"{USUAL} --validation_split 0.1", 255, "validation part has 1"),
        (f"{USUAL} --checkpoint x.bin", 255, "x.bin"),
        (f"x.bin {DATA}", 255, "not a .tflite"),
    ],
)
def test_refusals(words, status, reason, capsys):
    assert run(words) == status
    out, err = capsys.readouterr()
    assert reason in err and "Epoch" not in out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_step_and_saves(number, monkeypatch, capsys):
    step, calls = Training.step, []

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(number)
        return step(*arguments)

    monkeypatch.setattr(Training, "step", signalled)
    assert run(f"{USUAL} --export_checkpoint c") == 128 + number
    assert read_checkpoint(Path("c")).updates == 3
    assert "--checkpoint c" in capsys.readouterr().err


def test_a_bad_sample_stops_the_run_and_keeps_the_steps_before_it(data):
    data[0][4] = np.nan
    data[0].tofile("x.bin")
    assert run(f"{USUAL} --export_checkpoint c") == 255
    assert read_checkpoint(Path("c")).updates == 2


def test_raw_files_hold_one_tensor_after_the_other_and_may_pass_4_gib():
    Path("two").write_bytes(np.arange(6, dtype="f4").tobytes() + np.arange(3, dtype="i4").tobytes())
    a, b = read_tensors(Path("two"), [TensorType(FLOAT32, (8, 2)), TensorType(INT32, (8,))])
    assert (a.tolist(), b.tolist()) == ([[0, 1], [2, 3], [4, 5]], [0, 1, 2])
    with Path("sparse").open("wb") as file:
        file.truncate(1000 * 2**23)
    arrays = read_tensors(Path("sparse"), [TensorType(FLOAT32, (1, 2**21))])
    assert [part.starts for part in split(arrays, arrays, 0.2, 1)] == [range(800), range(800, 999)]


def test_the_module_runs():
    done = subprocess.run(
        [sys.executable, "-m", "onert_train.compat", "--version"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "onert_train (nnfw runtime: v1.30.0)\n")
