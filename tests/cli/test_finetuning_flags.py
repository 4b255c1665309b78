import json
import re

import numpy as np
import pytest

import onert_train as ot

QUICK = ("--learning-rate", 0.02, "--epochs", 8)
NAMES = np.array(["top", "middle", "bottom"])


@pytest.fixture
def table(tmp_path, samples):
    def table(labels):
        rows = [
            ",".join([str(y), *map(str, x.ravel() / 255)]) for x, y in zip(samples[0], labels, strict=True)
        ]
        (tmp_path / "data.csv").write_text("\n".join(rows))
        return "--data", tmp_path / "data.csv", "--label-column", 0

    return table


def after(outcome, name="accuracy"):
    assert outcome.status == 0, outcome.err
    return float(re.findall(rf"^{name} .* ([\d.]+)%?$", outcome.out, re.M)[-1])


def test_a_new_head_and_its_names_reach_evaluate(cli, save_model, table, samples, tmp_path):
    data, out = table(NAMES[samples[1]]), tmp_path / "out.circle"
    assert "--new-head" in cli(save_model(units=5), *data).err
    assert after(cli(save_model(units=5), *data, *QUICK, "--new-head", "--export", out)) > 90
    scored = cli("evaluate", out, *data, "--metrics", "f1")
    assert after(scored, "f1") > 90
    assert scored.field("middle").split()[1] == str((samples[1] == 1).sum())


@pytest.mark.parametrize(
    ("labels", "flags", "classes"),
    [
        (np.arange(3), (), ("0", "1", "2")),
        (np.arange(3), ("--class-names", "top,middle"), ("top", "middle", "2")),
        (NAMES, ("--class-names", "middle,top"), ("middle", "top", "bottom")),
    ],
)
def test_adding_a_class(cli, save_model, table, samples, tmp_path, labels, flags, classes):
    out = tmp_path / "out.tflite"
    outcome = cli(
        save_model(units=2), *table(labels[samples[1]]), *QUICK, "--add-classes", *flags, "--export", out
    )
    assert after(outcome) > 90
    assert ot.load(out).classes == classes


def test_an_adapter_scores_as_the_merged_model(cli, model, table, samples, tmp_path):
    data, out, adapter = table(samples[1]), tmp_path / "out.tflite", tmp_path / "adapter"
    outcome = cli(model, *data, *QUICK, "--lora", 2, "--export", out, "--save-adapter", adapter)
    assert "on 2 kernels" in outcome.field("LoRA")
    merged, applied = cli("evaluate", out, *data), cli("evaluate", model, *data, "--adapter", adapter)
    assert after(merged) == after(applied) > 90


def test_a_worse_model_is_written_only_by_force(cli, model, table, samples, tmp_path):
    good, bad, report = (tmp_path / name for name in ("good.tflite", "bad.tflite", "run.html"))
    cli(model, *table(samples[1]), *QUICK, "--export", good)
    x, y = samples[0] / 255, samples[1]
    np.savez(tmp_path / "wrong.npz", x_train=x, y_train=(y + 1) % 3, x_test=x, y_test=y)
    words = good, "--data", tmp_path / "wrong.npz", *QUICK, "--export", bad
    refused = cli(*words, "--report", report)
    assert (refused.status, bad.exists()) == (1, False)
    assert "--force" in refused.err
    assert "was not written" in report.read_text()
    insisting = cli(*words, *refused.field("Saved").partition("add: ")[2].split())
    assert after(insisting) < 50
    assert "val_loss" not in insisting.out
    assert bad.exists()


def test_the_loop_flags(cli, model, table, samples, tmp_path):
    loop = "--class-weights", "balanced", "--label-smoothing", 0.1, "--patience", 2, "--monitor", "val_f1"
    groups = "--freeze", "kind:bias", "--lr-factor", "body=0.5"
    outcome = cli(
        model, *table(samples[1]), *QUICK, *loop, *groups, "--metrics", "f1", "--log", tmp_path / "log"
    )
    scores = [json.loads(line)["val_f1"] for line in (tmp_path / "log").read_text().splitlines()]
    assert len(scores) == np.argmax(scores) + 3
    assert after(outcome, "f1") == pytest.approx(100 * max(scores), abs=0.01)
    assert "2 of 4 weights" in outcome.field("Trains")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--add-classes",), "no class in the data that the model lacks"),
        (("--save-adapter", "a"), "Add --lora"),
        (("--class-weights", "1,2"), "2 class weights for 3 classes"),
        (("--patience", 1, "--validation-split", 0), "needs validation data"),
        (("--metrics", "r2"), "r2"),
        (("--log", "data.csv"), "would overwrite"),
    ],
)
def test_flags_that_cannot_work_cost_no_epoch(
    cli, model, table, samples, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    outcome = cli(model, *table(samples[1]), *flags)
    assert (outcome.status, "epoch" in outcome.out) == (1, False)
    assert message in outcome.err


def test_adding_a_class_without_samples_of_the_old_ones_is_refused(cli, model, table):
    assert "would make the model forget" in cli(model, *table([3] * 200), "--add-classes").err
