import re
from xml.etree import ElementTree

import pytest

import onert_train as ot


@pytest.fixture
def deep(tmp_path):
    net = ot.Builder()
    x = net.input([1, 32, 32, 8])
    for _ in range(12):
        x = net.conv2d(x, 8, 1, activation="relu")
    net.finish(x).source.export({}, tmp_path / "deep.tflite")
    return tmp_path / "deep.tflite"


def test_a_refused_budget_names_one_that_works_and_the_plan_says_how(cli, deep, tmp_path):
    free, refused = cli("plan", deep), cli("plan", deep, "--memory-budget", "1KiB")
    assert free.status == 0 and "To fit" not in free.out and "optimizer state" in free.out
    assert refused.status == 1
    smallest = re.search(r"would do is (\S+):", refused.err)[1]
    tight = cli("plan", deep, "--memory-budget", smallest, "--picture", tmp_path / "arena.svg")
    assert tight.status == 0 and tight.field("To fit")
    assert {"forward", "backward", "recomputed"} <= set(
        ElementTree.parse(tmp_path / "arena.svg").getroot().itertext()
    )


def test_a_budget_that_costs_nothing_says_so(cli, model):
    assert "the fastest plan fits" in cli("plan", model, "--memory-budget", "1GB").field("Budget")


@pytest.mark.parametrize("backends", ["reference", "xla"])
def test_other_backends_have_a_plan_too(cli, model, tmp_path, backends):
    outcome = cli("plan", model, "--backends", backends, "--picture", tmp_path / "arena.svg")
    assert outcome.status == 0 and backends in outcome.field("Memory")
    assert ElementTree.parse(tmp_path / "arena.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (("--picture", "arena.png"), 1, "ending in .svg"),
        (("--picture", "nowhere/arena.svg"), 1, "does not exist"),
        (("--memory-budget", "64"), 2, "such as 64MiB"),
        (("--state-bits", "8", "--optimizer", "sgd"), 1, "is for adam and adamw"),
    ],
)
def test_wrong_flags_are_explained(cli, model, flags, status, message):
    outcome = cli("plan", model, *flags)
    assert outcome.status == status and message in outcome.err


@pytest.mark.parametrize("command", ["train", "inspect", "profile", "plan"])
def test_each_command_keeps_the_budget(cli, model, data, command):
    words = (command, model, *(("--data", data) if command == "train" else ()))
    assert cli(*words, "--memory-budget", "1MiB").status == 0
    assert "no plan fits" in cli(*words, "--memory-budget", "1KiB").err


@pytest.mark.parametrize("flags", [("--saved-activations", "bfloat16"), ("--state-bits", 8)])
def test_the_flags_that_round_shrink_the_plan(cli, tmp_path, flags):
    net = ot.Builder()
    x = net.input([1, 128])
    for _ in range(8):
        x = net.dense(x, 128, activation="relu")
    net.finish(x).source.export({}, path := tmp_path / "wide.tflite")

    def planned(*flags):
        number, unit = (
            cli("plan", path, "--batch-size", 256, "--threads", 1, *flags).field("Memory").split()[1:3]
        )
        return float(number) * {"KiB": 1, "MiB": 1024}[unit]

    assert planned(*flags) < planned()


def test_with_data_the_job_is_rehearsed_and_writes_nothing(cli, model, data, tmp_path):
    before = set(tmp_path.iterdir())
    files = ("--export", tmp_path / "tuned.tflite", "--report", tmp_path / "run.html")
    outcome = cli("plan", model, "--data", data, "--new-head", "--batch-size", 8, *files)
    assert outcome.status == 0 and "batches of 8" in outcome.field("Step")
    assert "epoch" not in outcome.out and set(tmp_path.iterdir()) == before
    assert "--data" in cli("plan", model, "--new-head").err


def test_verify_refuses_a_limit(cli, model):
    assert "another runtime" in cli("verify", model, "--memory-limit", "1GiB").err
