import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import onert_train as ot
from onert_train import demo
from onert_train.cli.flags.spelling import with_flags


def test_help(cli):
    for words in ((), ("--help",)):
        outcome = cli(*words)
        assert outcome.status == 0
        assert all(command in outcome.out for command in ("inspect", "gradcheck", "demo"))
    assert "--learning-rate" in cli("model.tflite", "--help").out


def test_brief_help_names_every_flag_and_describes_the_common_ones(cli):
    brief, full = (cli("train", flag).out for flag in ("--help", "--help-all"))
    described = (set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)) for text in (brief, full))
    common, every = described
    assert {"--data", "--export"} < common < every and len(common) <= 15
    assert every - {"--cache", "--dropout"} <= set(re.findall(r"--[\w-]+", brief))


@pytest.mark.parametrize(
    ("wrong", "meant"),
    [
        ("--lr=1", "--learning-rate"),
        ("--batch_size=8", "--batch-size"),
        ("--epoch=1", "--epochs"),
        ("--size=9", "--image-size"),
    ],
)
def test_a_near_miss_gets_a_suggestion(cli, wrong, meant):
    assert meant in cli("model.tflite", "--data", "data.npz", wrong).err.partition("Did you mean")[2]


@pytest.mark.parametrize(
    ("keyword", "flag"),
    [
        ("`scale=1/255`", "--scale 1/255"),
        ("`new_head=True`", "--new-head"),
        ("`header=False`", "--no-header"),
        ("`size`", "--image-size"),
        ("`mean=(0.5, -1)`", "--mean 0.5,-1"),
        ("`resume='my run.ckpt'`", "--resume 'my run.ckpt'"),
        ("`fit`", "`fit`"),
    ],
)
def test_keywords_are_spelt_as_flags(keyword, flag):
    assert with_flags(keyword) == flag


def test_the_module_runs_and_reports_an_error_in_one_line(tmp_path):
    command = [sys.executable, "-m", "onert_train", "inspect", tmp_path / "absent.tflite"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"error: .*absent\.tflite.*\n", done.stderr)


def test_inspect(cli, model):
    outcome = cli("inspect", model, "--trainable", "head/*")
    assert (outcome.status, outcome.err) == (0, "")
    assert re.search(r"0 +FULLY_CONNECTED +float32\[1, 16\]", outcome.out)
    assert re.search(r"\[16, 12\] +body/kernel +no: not selected", outcome.out)
    assert re.search(r"\[3, 16\] +head/kernel +yes", outcome.out)
    assert "2 of 4 weights, 51 values" in outcome.field("Trains")
    assert outcome.field("Tasks").split()[1] == "classify"
    assert "planned" in outcome.field("Memory")


def test_inspect_lists_the_layers_of_a_model_that_cannot_train(cli, tmp_path):
    net = ot.Builder()
    net.finish(net.softmax(net.input([1, 4]))).source.export({}, tmp_path / "bare.tflite")
    outcome = cli("inspect", tmp_path / "bare.tflite")
    assert outcome.status == 1
    assert "SOFTMAX" in outcome.out and outcome.err.startswith("error: ")


def test_gradcheck(cli, model, monkeypatch):
    outcome = cli("gradcheck", model)
    assert outcome.status == 0
    assert "body/kernel" in outcome.out
    monkeypatch.setattr(ot, "gradcheck", lambda *_, **__: SimpleNamespace(ok=False))
    assert cli("gradcheck", model).status == 1


def test_names_from_files_cannot_steer_the_terminal(cli, save_model, tmp_path):
    name = "a\x1b[2J\x9b\r\u202eb"
    model = save_model(name=name)
    np.savez(tmp_path / "data.npz", **{name: np.zeros(1), "other": np.zeros(1)})
    for words in (("inspect", model), ("gradcheck", model), (model, "--data", tmp_path / "data.npz")):
        outcome = cli(*words)
        text = outcome.out + outcome.err
        assert "[2J" in text
        assert text.replace("\n", "").isprintable()


def test_the_demo_improves_on_held_out_pictures(cli):
    outcome = cli("demo", "--epochs", 1)
    before, after = map(float, re.findall(r"([\d.]+)%", outcome.field("accuracy")))
    assert after > max(before + 15, 75)


def test_the_demo_is_small():
    assert sum(path.stat().st_size for path in demo.MODEL.parent.iterdir() if path.is_file()) < 2_000_000


def test_a_mistyped_command_or_flag_gets_the_right_help(cli, model):
    assert "Did you mean 'inspect'?" in cli("inpsect", model).err
    assert "usage: onert-train inspect MODEL" in cli("inspect", model, "--epochs", 2).err
    assert cli("--version").out.startswith("onert-train ")
