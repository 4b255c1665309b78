"""The tasks on fleets whose nodes lack classes, judged by the exported file."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from flwr.serverapp.strategy import FedAvg
from PIL import Image

import onert_train as ot
from onert_train.federated import TaskNode, client_app, finetune_fleet, get_arrays, set_arrays
from tests.federated.fleets import Grid, ask
from tests.formats.gguf_files import write_model
from tests.support import classifier_trainer
from tests.tasks import test_chat as chat
from tests.tasks import test_segment as segment
from tests.tasks import test_sensors as sensors
from tests.tasks import test_ssd as detect
from tests.tasks import test_text as text
from tests.tasks.test_chat import path  # noqa: F401
from tests.tasks.test_text import files  # noqa: F401

NAMES = np.array(["ant", "bee", "cow"])


def fleet(model, sample, shares, rounds=3, errors=None, server=None, **options):
    """Returns the server's result and the strategy's."""
    app = client_app(
        lambda context: TaskNode(model, shares[context.node_config["share"]], threads=1, **options)
    )
    outcomes = []

    def run(arrays):
        outcomes.append(FedAvg().start(Grid(app, len(shares), errors), arrays, rounds))
        return outcomes[0].arrays

    return finetune_fleet(
        model, sample, run, progress=False, threads=1, **options | (server or {})
    ), *outcomes


def rows(count, seed, without=""):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype("f")
    frame = pd.DataFrame(x, columns=list("abcd")).assign(label=NAMES[x[:, :3].argmax(1)])
    return frame[frame.label != without]


def accuracy(file):
    test = rows(200, 9)
    return (NAMES[sensors.deployed(file, test[list("abcd")].to_numpy())[0].argmax(1)] == test.label).mean()


def test_nodes_follow_the_servers_classes_columns_and_rate(tmp_path):
    shares = [rows(300, 1, "ant"), rows(300, 2, "cow")[["d", "label", "c", "b", "a"]]]
    shares.append(rows(60, 3).replace("bee", "secret"))
    model, out, errors = sensors.network([4], 5, activation="softmax"), tmp_path / "a.tflite", []
    result, rounds = fleet(model, rows(90, 0), shares, 2, errors, {"export": out}, new_head=True)
    assert result.written == [out] and accuracy(out) > 0.85
    assert ot.load(out).classes == tuple(NAMES) and ot.load(out).preprocessing["columns"] == list("abcd")
    assert rounds.evaluate_metrics_clientapp[2]["eval_accuracy"] > 0.8
    assert len(errors) == 4 and all("has a class that" in x and "secret" not in x for x in errors)


@pytest.mark.thorough
def test_a_server_without_data_states_the_classes_itself(tmp_path):
    model, out = sensors.network([4], 5, activation="softmax"), tmp_path / "a.tflite"
    server, shares = (
        classifier_trainer(ot.replace_head(model, NAMES)),
        [rows(300, 1, "ant"), rows(300, 2, "cow")],
    )

    def make_node(context):
        return TaskNode(model, shares[context.node_config["share"]], new_head=True, learning_rate=0.02)

    set_arrays(
        server,
        FedAvg(fraction_evaluate=0).start(Grid(client_app(make_node), 2), get_arrays(server), 4).arrays,
    )
    server.export(out)
    assert accuracy(out) > 0.8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scale": 2}, "'scaling'"),
        ({"trainable": "last:2"}, "`trainable`"),
        ({"label_column": "x"}, "own log"),
    ],
)
def test_a_node_with_other_options_sends_no_weights(options, cause):
    model = sensors.network([4], 3, activation="softmax")

    def run(arrays):
        assert cause in ask(lambda _: TaskNode(model, rows(30, 1), **options), arrays).error.reason
        return arrays

    finetune_fleet(model, rows(30, 0), run, learning_rate=0.1, progress=False)


def test_options_that_would_do_nothing_are_refused():
    with pytest.raises(ot.Error, match="`export` is for the server"):
        TaskNode("a.tflite", "data", export="b.tflite")
    with pytest.raises(ot.Error, match="`patience` has no use"):
        finetune_fleet("a.tflite", "data", lambda x: x, patience=3)


@pytest.mark.thorough
def test_add_classes_and_adapters(tmp_path):
    model, out = sensors.network([4], 2, activation="softmax").with_classes(NAMES[:2]), tmp_path / "a.tflite"
    shares, options = [rows(400, 1, "ant"), rows(400, 2, "cow")], {"lora": 2, "learning_rate": 0.02}
    fleet(model, rows(90, 0), shares, 4, server={"export": out}, add_classes=True, **options)
    assert ot.load(out).classes == tuple(NAMES) and accuracy(out) > 0.85


@pytest.mark.thorough
def test_detect(tmp_path):
    source, out = detect.ssd(tmp_path / "ssd.tflite", "int8"), tmp_path / "tuned.tflite"
    truths = [detect.squares(tmp_path / str(seed), 30, seed, most=1) for seed in range(4)]
    for file, [(name, *_)] in truths[1].items():
        for each in (file, file.with_suffix(".xml")) if name == "blue" else ():
            each.unlink()
    shares = [tmp_path / "1", tmp_path / "2"]
    _, rounds = fleet(
        source, tmp_path / "0", shares, 2, server={"export": out}, new_head=True, mean=128, std=128
    )
    assert detect.litert_ap50(out, truths[3], "int8", (0, 1, 2, 3)) > 0.7
    assert rounds.evaluate_metrics_clientapp[2]["eval_AP50"] > 0.6


@pytest.mark.thorough
def test_segment(tmp_path):
    model, out = segment.onnx_model(tmp_path / "a.onnx", "transposed"), tmp_path / "b.onnx"
    masks = segment.blocks(8), segment.blocks(12, 2, 1), segment.blocks(12, 2, 2) + 1
    sample, *shares = (
        segment.write(tmp_path / str(at), each, lambda x: Image.fromarray(x * 7 + 3))
        for at, each in enumerate(masks)
    )
    _, rounds = fleet(model, sample, shares, 2, server={"export": out}, new_head=True, scale=1 / 255)
    test = segment.blocks(4, seed=3)
    assert segment.mean_iou(segment.onnx_outputs(out, test).argmax(1), test) > 0.85
    assert ot.load(out).preprocessing["mask_values"] == [3, 10, 17]
    assert rounds.train_metrics_clientapp[1]["train_loss"] < 0.3


@pytest.mark.thorough
def test_embed_and_its_tokenizer(files, tmp_path):  # noqa: F811
    model, out, tokenizer = files / "encoder.onnx", tmp_path / "a.onnx", files / "tokenizer.json"
    shares = [
        text.table(tmp_path / f"{at}.csv", [x for x in text.sentences(at + 2, 150) if x[1] != lacking])
        for at, lacking in enumerate(text.TOPICS)
    ]
    options = {"task": "embed", "learning_rate": 0.05}
    fleet(model, files / "train.csv", shares, 4, server={"export": out}, tokenizer=tokenizer, **options)
    before, after = (text.neighbour_accuracy(text.vectors_in_onnxruntime(files, x)) for x in (model, out))
    assert after > before + 0.4
    assert ot.evaluate(out, files / "test.csv", progress=False).scores  # It has the tokenizer.

    (other := tmp_path / "other.json").write_text(tokenizer.read_text().replace("um3", "er3"))
    errors, server = [], {"tokenizer": tokenizer}
    with pytest.raises(ot.Error, match="no node has ever replied"):
        fleet(model, files / "train.csv", shares[:2], 1, errors, server, tokenizer=other, **options)
    assert "tokenizer" in errors[0]


@pytest.mark.thorough
def test_anomaly(tmp_path):
    def states(speeds, seed):
        frame, speeds = sensors.recordings(speeds, seed=seed)
        return frame.assign(state=np.where(speeds > 1, "worn", "OK"))

    shares, out = [states([0.3] * 10 + [1.1] * 3, 2), states([0.3] * 10, 3)], tmp_path / "a.tflite"
    options = {"window": 8, "group_column": "take", "learning_rate": 0.02, "epochs": 4}
    server = {"export": out, "validation_split": 0.5}
    fleet(sensors.autoencoder([2, 8], 4), states([0.3] * 8, 0), shares, 4, server=server, **options)
    test = sensors.windows(sensors.recordings([0.3, 1.1, 0.3], seed=1)[0])
    scores = np.square(sensors.deployed(out, test)[0] - test).mean((1, 2))
    is_abnormal = scores > ot.load(out).preprocessing["anomaly_threshold"]
    assert is_abnormal[17:34].all() and is_abnormal.sum() < 17 + 6


@pytest.mark.thorough
def test_chat(path, tmp_path):  # noqa: F811
    adapter, data = tmp_path / "tuned.gguf", tmp_path / "sample.jsonl"
    data.write_text("\n".join(map(json.dumps, chat.CHATS[:20])))
    fleet(path, data, [chat.CHATS[20:70], chat.CHATS[70:]], 6, server={"save_adapter": adapter}, epochs=15)
    answers = ot.predict(path, ["777a", "1000b"], adapter=adapter, progress=False).rows()
    assert [row[2] for row in answers][1:] == ["<c>", "de"]


@pytest.mark.parametrize("storage", [pytest.param("F32", marks=pytest.mark.thorough), "Q8_0"])
def test_a_language_model_with_other_weights_is_refused(tmp_path, storage):
    settings = {"vocabulary": len(chat.TOKENS), "blocks": 1, "metadata": chat.METADATA, "storage": storage}
    ours = write_model(tmp_path / "a.gguf", **settings)
    theirs = write_model(
        tmp_path / "b.gguf", tensors={"blk.0.ffn_up.weight": np.ones((64, 32), "f")}, **settings
    )

    def run(arrays):
        assert "other frozen weights" in ask(lambda _: TaskNode(theirs, chat.CHATS[:9]), arrays).error.reason
        return arrays

    finetune_fleet(ours, chat.CHATS[9:20], run, progress=False)


NODE = """
import re, sys
import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.supercore.task_identity import TaskIdentity
from onert_train.federated import TaskNode
from onert_train.files.resident import peak_resident_bytes
from tests.federated.fleets import client_app, context, Message, RecordDict

TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
folder, limit = sys.argv[1:]
data = np.ones((8, 512), "f"), np.arange(8)
app = client_app(lambda _: TaskNode(f"{folder}/a.tflite", data, learning_rate=1e-4, threads=1, memory_limit=limit))
for _ in range(3):
    with np.load(f"{folder}/arrays.npz") as saved:
        arrays = ArrayRecord({name: Array(saved[name]) for name in saved})
    if (reply := app(Message(RecordDict({"arrays": arrays}), 2, "train"), context())).has_error():
        sys.exit(print(re.search(r"([\\d.]+) MiB", reply.error.reason)[1], "refused"))
    del arrays, reply
print(peak_resident_bytes() / 2**20, "kept")
"""


@pytest.mark.thorough
def test_the_limit_that_a_node_asks_for_holds_over_rounds(tmp_path):
    net = ot.Builder()
    x = net.input([1, 512])
    for _ in range(24):
        x = net.dense(x, 512, activation="relu")
    net.finish(net.dense(x, 8, activation="softmax")).write(tmp_path / "a.tflite")
    arrays = get_arrays(classifier_trainer(ot.load(tmp_path / "a.tflite")))
    np.savez(tmp_path / "arrays.npz", **{name: x.numpy() for name, x in arrays.items()})

    def run(limit):
        figure, outcome = subprocess.check_output(
            [sys.executable, "-c", NODE, tmp_path, f"{limit}MiB"]
        ).split()
        return float(figure), outcome

    least, first = run(32)
    peak, second = run(least)
    assert (first, second) == (b"refused", b"kept") and peak <= least
