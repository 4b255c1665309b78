import csv

import numpy as np
import pytest

import onert_train as ot
from tests.formats.test_state import RECURRENT, SEQUENCE, litert_calls, save_recurrent

X = np.random.default_rng(0).normal(size=(130, 12)).astype(np.float32)


@pytest.fixture
def inputs(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_rows_rank_the_classes(cli, model, tmp_path):
    np.savetxt(tmp_path / "x.csv", X, delimiter=",")
    [expected] = ot.Session(ot.load(model)).run([X])
    assert (
        cli("predict", model, "--data", tmp_path / "x.csv", "--top", 2, "--out", tmp_path / "y.csv").status
        == 0
    )
    header, *rows = read_csv(tmp_path / "y.csv")
    assert header == ["line", "class", "probability", "class_2", "probability_2"]
    rows = np.array(rows, float)
    np.testing.assert_array_equal(rows[:, 0], np.arange(1, 131))
    np.testing.assert_array_equal(rows[:, [1, 3]], np.argsort(-expected)[:, :2])
    np.testing.assert_allclose(rows[:, [2, 4]], -np.sort(-expected)[:, :2], rtol=1e-5)
    printed = cli("predict", model, "--data", tmp_path / "x.csv").out.splitlines()
    assert [line.split()[1] for line in printed[1:]] == list(map(str, expected.argmax(1)))


def test_raw_values(cli, save_model, inputs, tmp_path):
    model = save_model(activation=None)
    [expected] = ot.Session(ot.load(model)).run([X * 2])
    for name in "y.npy", "y.csv":
        assert cli("predict", model, "--data", inputs, "--scale", 2, "--out", tmp_path / name).status == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)
    np.testing.assert_allclose(np.array(read_csv(tmp_path / "y.csv")[1:], float)[:, 1:], expected, atol=1e-5)


def test_names_stay_text(cli, save_model, inputs, tmp_path):
    ot.load(save_model(1, "sigmoid")).with_classes(["=1+1", "\x1b[2Jb,c"]).write(
        named := tmp_path / "named.tflite"
    )
    cli("predict", named, "--data", inputs, "--top", 5, "--out", tmp_path / "y.csv")
    _, first, chance, second, rest = read_csv(tmp_path / "y.csv")[1]
    assert {first, second} == {"'=1+1", "\x1b[2Jb,c"}
    assert float(chance) + float(rest) == pytest.approx(1)
    assert "\x1b" not in cli("predict", named, "--data", inputs, "--top", 2).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--out y.txt", ".csv or .npy"), ("--out x.npy", "overwrite"), ("--out y.npy --top 2", "--top")],
)
def test_refusals(cli, model, inputs, monkeypatch, flags, message):
    monkeypatch.chdir(inputs.parent)
    outcome = cli("predict", model, "--data", inputs, *flags.split())
    assert outcome.status == 1 and message in outcome.err


def test_five_photos_a_class(cli, model, tmp_path):
    image = pytest.importorskip("PIL.Image").new("RGB", (8, 6), "red")
    photos = tmp_path / "photos"
    for name in "ant", "bee", "cat":
        (photos / name).mkdir(parents=True)
        for number in range(5):
            image.save(photos / name / f"{number}.jpg")
    (photos / "cat/notes.txt").touch()
    printed = cli("evaluate", model, "--data", photos, "--image-size", "3x4").out
    for expected in "0 = ant (5), 1 = bee (5)", "order is assumed", "'notes.txt'", "grey, stretched to 3x4":
        assert expected in printed
    rows = cli("predict", model, "--data", photos, "--image-size", "3x4").out.splitlines()
    assert (len(rows), rows[-1].split()[0]) == (16, str(photos / "cat/4.jpg"))


def test_state_is_carried_only_in_a_stream(cli, tmp_path):
    path, x = save_recurrent(tmp_path, *RECURRENT[-2]), np.ones((2, *SEQUENCE), np.float32)
    np.save(tmp_path / "x.npy", x)
    first, second = (outputs[0] for outputs in litert_calls(path, x))
    assert not np.allclose(first, second)
    for flags, wanted in ((), [first, first]), (["--stream"], [first, second]):
        assert (
            cli("predict", path, "--data", tmp_path / "x.npy", "--out", tmp_path / "y.npy", *flags).status
            == 0
        )
        np.testing.assert_allclose(np.load(tmp_path / "y.npy").ravel(), np.ravel(wanted), atol=1e-5)


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        ({"resize": "stretch"}, "add --scale 1/255"),
        ({"scale": 0.5}, "saved with the model"),
        ({"scale": 1}, ""),
    ],
)
def test_a_saved_scaling_is_stated_and_its_lack_is_a_caution(cli, model, data, tmp_path, saved, said):
    ot.load(model).with_preprocessing(saved).write(tuned := tmp_path / "tuned.tflite")
    lines = cli("predict", tuned, "--data", data).err
    assert said in lines and ("--scale" in lines) == ("scale" not in saved)
