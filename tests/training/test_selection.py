import numpy as np
import pytest

import onert_train as ot
from tests.support import classifier_data, classifier_trainer, small_classifier

CONV, HIDDEN, HEAD = ([f"{layer}/kernel", f"{layer}/bias"] for layer in ("conv", "hidden", "head"))


@pytest.mark.parametrize(
    ("trainable", "names"),
    [
        ("all", CONV + HIDDEN + HEAD),
        ("last:2", HEAD),
        ("last:3", HIDDEN + HEAD),
        ("biases", [CONV[1], HIDDEN[1], HEAD[1]]),
        ("h*/kernel", [HIDDEN[0], HEAD[0]]),
        ("hidden", HIDDEN),
        ([0, "head/bias"], [*CONV, HEAD[1]]),
        (-2, HEAD),
        (range(1), CONV),
    ],
)
def test_exactly_the_selected_weights_train(trainable, names, tmp_path):
    trainer = classifier_trainer(trainable=trainable)
    trainer.step(*classifier_data(8))
    trainer.export(tmp_path / "tuned.tflite")
    before, after = (classifier_trainer(m).weights for m in (None, ot.load(tmp_path / "tuned.tflite")))
    assert list(trainer.weights) == names
    assert [name for name in before if not np.array_equal(before[name], after[name])] == names


@pytest.mark.parametrize(
    ("trainable", "message"),
    [
        ("last:1", "selects no weights.*'last:2' reaches"),
        ([], "selects no weights"),
        ("last:99", "from 1 to 6"),
        ("last:x", "from 1 to 6"),
        (17, "0 to 5"),
        (["head", "haed"], "named like 'haed'.*'conv/kernel'"),
        (None, "trainable takes"),
    ],
)
def test_a_selection_that_misses_is_an_error(trainable, message):
    with pytest.raises(ot.Error, match=message):
        classifier_trainer(trainable=trainable)


def test_what_is_frozen_by_default_trains_when_named():
    b = ot.Builder()
    zeros = b.weight(np.zeros(4), "zeros")
    x = (b.input([1, 4]) - b.weight(np.ones(4), "mean")) / b.weight(np.ones(4), "deviation")
    x = b.dense(b.dense(x, 4, bias=zeros, name="a"), 4, bias=zeros, name="b")
    x = x * b.weight(np.ones(4), "gamma") * b.weight(np.ones(1), "temperature") + b.constant(np.ones(4))
    model = b.finish(b.dense(x, 1, name="c"))
    frozen = {weight.name: weight.frozen_because for weight in ot.list_weights(model)}
    assert [name for name, why in frozen.items() if not why] == [
        "a/kernel",
        "b/kernel",
        "gamma",
        "c/kernel",
        "c/bias",
    ]
    assert frozen["mean"] == frozen["deviation"] == "input normalisation"
    assert frozen["temperature"] == "a scalar" and "shared" in frozen["zeros"]
    report = ot.gradcheck(model, trainable=["temperature", "mean"])
    assert report.ok and [check.name for check in report.weights] == ["mean", "temperature"]


def test_freezing_saves_memory():
    model = small_classifier()
    head, whole = (classifier_trainer(model, trainable=each).plan for each in ("last:2", "all"))
    for kind in ("gradients", "optimizer state", "activations and scratch"):
        assert head.bytes_by_kind[kind] < whole.bytes_by_kind[kind]


def test_a_weight_behind_arithmetic_is_listed_and_trains_when_named():
    b = ot.Builder()
    kernel = b.weight(np.ones((3, 4)), "w") * b.constant(np.tril(np.ones((3, 4))))
    model = b.finish(b.dense(b.input([1, 4]), 3, kernel=kernel))
    assert "arithmetic" in ot.list_weights(model)[0].frozen_because
    assert ot.gradcheck(model, trainable="w").ok
