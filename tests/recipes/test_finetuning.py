"""The short recipes, each on a small job, with LiteRT's word on what they wrote."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import onert_train as ot
from onert_train import demo
from tests.formats.test_quantized_tflite import network

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def recipe(monkeypatch, capsys):
    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(RECIPES / name), run_name="__main__")
        return [float(x) / 100 for x in re.findall(r"([\d.]+)%", capsys.readouterr().out)[-2:]]

    return run


def litert_classes(path, samples):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    (scale, zero_point), found = source["quantization"], []
    for sample in samples:
        stored = np.rint(sample / scale + zero_point) if scale else sample
        interpreter.set_tensor(source["index"], stored.reshape(source["shape"]).astype(source["dtype"]))
        interpreter.invoke()
        found.append(interpreter.get_tensor(result["index"]).argmax())
    return np.array(found)


def test_image_transfer(recipe, tmp_path):
    data, names = np.load(demo.DATA), {8: "bag", 7: "sneaker", 1: "trouser"}
    chosen = np.flatnonzero(np.isin(data["y_train"], list(names)))[:150]
    x, y = data["x_train"][chosen], [names[label] for label in data["y_train"][chosen]]
    for number, (pixels, name) in enumerate(zip(x, y, strict=True)):
        (tmp_path / "photos" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{number}.png")
    after, before = recipe("image_transfer.py", demo.MODEL, tmp_path / "photos", tmp_path / "out.tflite")
    tuned = ot.load(tmp_path / "out.tflite")
    assert after > max(before, 0.85)
    assert tuned.preprocessing["scale"] == pytest.approx(1 / 255)
    assert np.mean(np.array(tuned.classes)[litert_classes(tmp_path / "out.tflite", x / 255)] == y) > 0.85


def test_gestures(recipe, tmp_path):
    b, names = ot.Builder(), np.array(["open", "fist", "wave"])
    model = b.finish(b.dense(b.dense(b.input([1, 3]), 8, activation="relu"), 2, activation="softmax"))
    model.source.export({}, tmp_path / "in.tflite")
    y = np.arange(300) % 3
    x = np.eye(3)[y] + np.random.default_rng(0).normal(0, 0.1, (300, 3))
    rows = [f"{name};" + ";".join(f"{v:.4f}" for v in row) for name, row in zip(names[y], x, strict=True)]
    (tmp_path / "in.csv").write_text("\n".join(["gesture;a;b;c", *rows]).replace(".", ","))
    files = (tmp_path / name for name in ("in.tflite", "in.csv", "out.tflite"))
    after, before = recipe("gestures.py", *files, "--known", "open,fist")
    assert before <= 2 / 3 < 0.95 < after
    assert ot.load(tmp_path / "out.tflite").classes == tuple(names)
    assert (litert_classes(tmp_path / "out.tflite", x) == y).mean() > 0.95


def test_int8_in_and_out(recipe, tmp_path):
    network("int8").save(tmp_path / "in.tflite")
    y = np.arange(600) % 3
    x = np.random.default_rng(0).uniform(-1, 1, (600, 6, 6, 2)) + (y - 1)[:, None, None, None] * [1, -1]
    np.savez(tmp_path / "data.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    files = (tmp_path / name for name in ("in.tflite", "data.npz", "out.tflite"))
    after, before = recipe("finetune_int8.py", *files, "--epochs", 8)
    assert after > before + 0.2
    assert (litert_classes(tmp_path / "out.tflite", x[500:]) == y[500:]).mean() == pytest.approx(
        after, abs=0.03
    )


def test_the_gradient_check(recipe, capsys):
    with pytest.raises(SystemExit) as stop:
        recipe("gradient_check.py")
    assert stop.value.code == 0
    assert "kernel" in capsys.readouterr().out
