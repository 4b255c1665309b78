"""The flags that describe data, and a command whose output cannot be written."""

import sys

import numpy as np
import pytest
from PIL import Image

import onert_train as ot


@pytest.fixture
def table(tmp_path, samples):
    def table(labels):
        rows = [[*x.ravel(), labels[y]] for x, y in zip(*samples, strict=True)]
        rows = [[*(f"f{at}" for at in range(12)), "label"], *rows]
        (tmp_path / "a.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return tmp_path / "a.csv"

    return table


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "\ufeffup\r\nmid way\r\ndown\r\n\r\n"),
        ("labels.txt", "0 up\n2 down\n1 mid way\n"),
        ("labels.csv", "up, mid way, down"),
        ("labels.csv", "index,name\n0,up\n2,down\n1,mid way\n"),
        ("labels.csv", '"down";3\n"up";1\n"mid way";2\n;\n'),
        ("labels.csv", 'index,mid,display_name\n0,/m/9,up\n1,"/m/1,2",mid way\n2,/m/3,down\n'),
        ("labels.json", '["up", "mid way", "down"]'),
        ("labels.json", '{"down": 2, "up": 0, "mid way": 1}'),
    ],
)
def test_class_names_from_a_file(cli, model, table, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    run = cli("evaluate", model, "--data", table(["up", "Mid Way", "down"]), "--class-names", tmp_path / name)
    assert (
        run.out
        == cli("evaluate", model, "--data", tmp_path / "a.csv", "--class-names", "up,mid way,down").out
    )
    assert run.status == 0


def test_merged_spellings_and_skipped_rows_are_listed(cli, model, table):
    path = table(["CO", "Co", "Fe"])
    path.write_text(path.read_text() + "1,2,3,4,5,6,7,8,9,10,11,,Fe\n")
    run = cli("evaluate", model, "--data", path, "--class-names", "co,fe,zn", "--skip-bad")
    assert all(words in run.out for words in ("'CO'", "'Co'", "Skipped 1 bad row", "line 202: column 11"))


def test_a_sigmoids_labels_that_count_from_one(cli, save_model, table):
    words = "evaluate", save_model(1, "sigmoid"), "--data", table([1, 2, 2])
    assert "has the label 2" in (error := cli(*words).err)
    assert "--class-names 1,2" in error
    assert cli(*words, "--class-names", "1,2").status == 0


def test_a_value_may_start_with_a_minus(cli, model, data):
    words = "predict", model, "--data", data, "--scale", "1/255"
    assert cli(*words, "--offset", "-1/2") == cli(*words, "--offset=-0.5")._replace(status=0)


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "full"])
def test_a_run_outlives_its_output(cli, model, data, tmp_path, monkeypatch, is_closed):
    for command in ("train", "--export", tmp_path / "out.tflite", "--force", "--epochs", 1), ("predict",):
        with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # noqa: PTH123
            patch.setattr(sys, "stdout", None if is_closed else full)
            run = cli(command[0], model, "--data", data, "--scale", "1/255", *command[1:])
        assert (run.status, "cannot write" in run.err) == ((0, False) if command[1:] else (1, True))
    x = np.ones((1, 12), np.float32)
    assert not np.array_equal(
        *(ot.Session(ot.load(each)).run(x) for each in (model, tmp_path / "out.tflite"))
    )


@pytest.mark.parametrize("order", [str, int])
def test_numbered_folders_do_not_swap_a_models_outputs(cli, tmp_path, order):
    names, random = sorted(map(str, range(12)), key=order), np.random.default_rng(0)
    net = ot.Builder()
    model = net.finish(net.dense(net.flatten(net.input([1, 4, 3, 1])), 12, activation="softmax"))
    kernel = next(weight.name for weight in ot.list_weights(model) if weight.kind == "kernel")
    model.source.export({kernel: np.eye(12, dtype="float32")}, tmp_path / "model.tflite")
    for at, name in enumerate(names):
        (tmp_path / "data" / name).mkdir(parents=True)
        for copy in range(3):
            pixels = random.integers(50, size=12) + 200 * np.eye(12)[at]
            Image.fromarray(pixels.astype("uint8").reshape(4, 3)).save(
                tmp_path / "data" / name / f"{copy}.png"
            )
    words = tmp_path / "model.tflite", "--data", tmp_path / "data", "--scale", 1, "--learning-rate", 1e-4
    run = cli(*words)
    if order is str:
        assert run.status == 1 and f"--class-names {','.join(names)} " in run.err
        run = cli(*words, "--class-names", ",".join(names))
    assert run.status == 0 and "accuracy 100.00%" in run.field("Before")
