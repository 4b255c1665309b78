"""Windows, several label columns and anomalies, from raw tables to a file that LiteRT or ONNX Runtime runs."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper, numpy_helper, save
from PIL import Image

import onert_train as ot
from onert_train.ir.errors import DataError, OptionError, WorseModelError

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 4)).astype(np.float32)
FRAME, TAGS = pd.DataFrame(X, columns=list("abcd")), X[:, :3] > 0
QUIET = {"threads": 1, "progress": False}
QUICK = {"learning_rate": 0.03, "epochs": 12, **QUIET}


def deployed(path, x):
    """Returns the outputs for each sample."""
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(None, {"x": x})
    runner, rows = Interpreter(str(path)), []
    runner.allocate_tensors()
    for sample in x:
        runner.set_tensor(runner.get_input_details()[0]["index"], sample[None])
        runner.invoke()
        rows.append([runner.get_tensor(each["index"])[0] for each in runner.get_output_details()])
    return list(map(np.array, zip(*rows, strict=True)))


def network(shape, *units, activation=None):
    net = ot.Builder()
    hidden = net.dense(net.flatten(net.input([1, *shape])), 16, activation="relu")
    return net.finish([net.dense(hidden, each, activation=activation) for each in units])


def softmax_file(path):
    if path.suffix == ".tflite":
        return network([4], 5, activation="softmax").write(path)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["z"]), helper.make_node("Softmax", ["z"], ["y"], axis=1)]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", w]) for n, w in (("x", 4), ("y", 5)))
    graph = helper.make_graph(nodes, "m", [x], [y], [numpy_helper.from_array(X[:5].T, "w")])
    return save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)


def recordings(speeds, seed=0):
    phases = np.random.default_rng(seed).uniform(0, 6, len(speeds))
    waves = [np.arange(72) * speed + phase for speed, phase in zip(speeds, phases, strict=True)]
    frames = [pd.DataFrame({"take": at, "x": np.sin(t), "y": np.cos(t)}) for at, t in enumerate(waves)]
    return pd.concat(frames), np.repeat(speeds, 72)


def windows(frame):
    steps = frame[["x", "y"]].to_numpy(np.float32).reshape(-1, 72, 2)
    return np.lib.stride_tricks.sliding_window_view(steps, 8, 1)[:, ::4].reshape(-1, 2, 8).copy()


def test_windows_are_classified_and_the_export_remembers_how(tmp_path):
    frame, speeds = recordings([0.2, 0.9] * 6)
    frame = frame.assign(activity=np.where(speeds > 0.5, "run", "walk"))
    files = {"export": tmp_path / "tuned.tflite", "report": tmp_path / "run.html"}
    ot.finetune(network([2, 8], 4), frame, new_head=True, window=8, group_column="take", **files, **QUICK)
    answers = deployed(files["export"], windows(frame))[0].argmax(1)
    assert (answers == np.repeat([1, 0] * 6, 17)).all()
    assert ot.evaluate(files["export"], frame, **QUIET).scores["accuracy"] == 1
    rows = list(ot.predict(files["export"], frame.drop(columns="activity"), progress=False).rows())
    assert [row[1] for row in rows[1:]] == np.array(["run", "walk"])[answers].tolist()
    swapped = frame.assign(activity=frame.activity.to_numpy()[::-1])
    ot.finetune(files["export"], swapped, report=files["report"], **QUICK)
    assert 'class="signal"' in files["report"].read_text()


@pytest.mark.parametrize("units", [(2,), (1, 1)])
def test_several_values(tmp_path, units):
    frame, path = FRAME.assign(**{"sum, kg": X.sum(1), "gap": X[:, 0] - X[:, 1]}), tmp_path / "tuned.tflite"
    ot.finetune(network([4], *units), frame, label_column=["gap", "sum, kg"], export=path, **QUICK)
    assert np.square(np.hstack(deployed(path, X)) - frame[["gap", "sum, kg"]].to_numpy()).mean() < 0.05
    assert ot.evaluate(path, frame[frame.columns[::-1]], **QUIET).scores["loss"] < 0.1


def test_an_output_for_each_column_of_names():
    frame = FRAME.assign(side=np.where(TAGS[:, 0], "up", "down"), size=np.where(TAGS[:, 1], "big", "small"))
    after = ot.finetune(network([4], 2, 2), frame, label_column="side,size", **QUICK).comparison.after
    assert min(after["accuracy_0"], after["accuracy_1"]) > 0.85
    with pytest.raises(DataError, match="must hold numbers"):
        ot.finetune(network([4], 2), frame, label_column="side,size", **QUICK)


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_several_classes_at_once(tmp_path, suffix):
    names, path = np.array(["dry", "hot", "loud"]), tmp_path / f"tuned{suffix}"
    softmax_file(model := tmp_path / f"model{suffix}")
    if suffix == ".onnx":
        frame, options = FRAME.join(pd.DataFrame(TAGS, columns=names)), {"label_column": "dry,hot,loud"}
    else:
        frame, options = FRAME.assign(label=["|".join(names[row]) for row in TAGS]), {"label_separator": "|"}
    ot.finetune(model, frame, new_head=True, export=path, **options, **QUICK)
    [scores] = deployed(path, X)
    assert np.mean((scores > 0.5) == TAGS) > 0.95 and scores.sum(1).max() > 2
    assert ot.evaluate(path, frame, **QUIET).scores["f1"] > 0.95
    header, *rows = ot.predict(path, FRAME, progress=False).rows()
    assert header[1:] == ["classes", *names]
    assert [row[1] for row in rows] == [";".join(names[row > 0.5]) for row in scores]


def test_lists_of_names_are_told_from_names_with_a_comma():
    def classes(*labels):
        return ot.data.find_classes(FRAME[:30].assign(label=labels * 10))

    assert classes("hot", "dry", "Hot; dry") == ("dry", "hot")
    assert classes("pear", "fig, ripe", "fig, raw") == ("fig, raw", "fig, ripe", "pear")
    with pytest.raises(DataError, match="softmax chooses exactly one"):
        ot.finetune(
            network([4], 2, activation="softmax"), FRAME.assign(label=["a", "b", "a;b"] * 100), **QUICK
        )


def autoencoder(shape, width):
    net = ot.Builder()
    code = net.dense(net.flatten(net.input([1, *shape])), width)
    return net.finish(net.dense(code, int(np.prod(shape))).reshape((1, *shape)))


def test_an_autoencoder_learns_the_normal_rows_and_gets_a_threshold(tmp_path):
    frame, speeds = recordings([0.3] * 10 + [1.1] * 3)
    files = {"export": tmp_path / "tuned.tflite", "report": tmp_path / "run.html"}
    frame = frame.assign(state=np.where(speeds > 1, "worn", "OK"))
    result = ot.finetune(autoencoder([2, 8], 4), frame, window=8, group_column="take", **files, **QUICK)
    assert result.task == "anomaly" and files["report"].read_text().count('class="signal"') == 24

    test, speeds = recordings([0.3, 1.1, 0.3], seed=1)
    scores = np.square(deployed(files["export"], windows(test))[0] - windows(test)).mean((1, 2))
    is_abnormal = scores > ot.load(files["export"]).preprocessing["anomaly_threshold"]
    assert is_abnormal[17:34].all() and is_abnormal.sum() < 17 + 6
    _, *rows = ot.predict(files["export"], test, progress=False).rows()
    np.testing.assert_allclose([row[1] for row in rows], scores, rtol=0.01, atol=1e-7)
    assert [row[2] == "abnormal" for row in rows] == is_abnormal.tolist()
    found = ot.evaluate(
        files["export"], test.assign(state=np.where(speeds > 1, "cracked", "ok")), **QUIET
    ).scores
    assert (found["auc"], found["recall"]) == (1, 1)
    assert found["loss"] == pytest.approx(np.delete(scores, range(17, 34)).mean(), rel=0.01)
    assert list(ot.evaluate(files["export"], test, **QUIET).scores) == ["loss", "false_alarms"]


def test_a_folder_of_recordings_without_labels(tmp_path):
    for take, part in recordings([0.3] * 6)[0].groupby("take"):
        part[["x", "y"]].to_csv(tmp_path / f"day_{take}.csv", index=False)
    result = ot.finetune(autoencoder([2, 8], 4), tmp_path, window=8, **QUICK)
    assert result.task == "anomaly" and result.comparison.after.samples % 17 == 0


def test_images_with_a_test_part(tmp_path):
    for folder, number in (("train/good", 40), ("test/good", 10), ("test/scratch", 10)):
        (tmp_path / "parts" / folder).mkdir(parents=True)
        for at in range(number):
            pixels = RANDOM.integers(50, 200) + RANDOM.integers(0, 8, (10, 10))
            pixels[at % 10] *= "good" in folder
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "parts" / folder / f"{at}.png")
    model, report = autoencoder([10, 10, 1], 2), tmp_path / "run.html"
    result = ot.finetune(model, tmp_path / "parts", scale=1 / 255, batch_size=4, report=report, **QUICK)
    assert result.comparison.after["auc"] > 0.9 and report.read_text().count("<img") == 24
    assert "Threshold" in [fact.label for fact in result.facts]


def test_images_are_for_an_autoencoder_unless_they_have_masks(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        for at in range(6):
            shape, top = ((10, 10, 3), 255) if folder == "images" else ((10, 10), 3)
            Image.fromarray(RANDOM.integers(0, top, shape, np.uint8)).save(tmp_path / folder / f"{at}.png")
    net, options = ot.Builder(), {**QUICK, "epochs": 1, "scale": 1 / 255}
    model = net.finish(net.conv2d(net.input([1, 10, 10, 3]), 3, 1))
    assert ot.finetune(model, tmp_path / "images", **options).task == "anomaly"
    assert ot.finetune(model, tmp_path, **options).task == "segment"


def test_a_model_that_copies_is_not_exported(tmp_path):
    np.save(data := tmp_path / "normal.npy", X)
    with pytest.raises(WorseModelError, match="merely copies"):
        ot.finetune(autoencoder([4], 8), data, export=tmp_path / "tuned.tflite", **QUICK)
    assert not (tmp_path / "tuned.tflite").exists()


def test_what_is_no_anomaly_job():
    with pytest.raises(OptionError, match="needs an autoencoder"):
        ot.finetune(network([4], 2), FRAME, task="anomaly", **QUICK)
    with pytest.raises(DataError, match="normal_label"):
        ot.finetune(autoencoder([4], 2), FRAME.assign(label=[1, 1, 0] * 100), task="anomaly", **QUICK)
