import numpy as np
import pytest

import onert_train as ot
from onert_train.ir.errors import OptionError
from tests.formats.gguf_files import decoded_tensors, write_model
from tests.support import assert_close, classifier_data, classifier_trainer, small_classifier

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


def test_a_masked_kernel_trains_and_its_mask_stays():
    b = ot.Builder()
    kernel = b.weight(np.ones((3, 4)), "w") * b.weight(np.tril(np.ones((3, 4))), "mask")
    model = b.finish(b.dense(b.input([1, 4]), 3, kernel=kernel))
    assert [weight.frozen_because for weight in ot.list_weights(model)] == [None, "a mask", None]
    assert ot.gradcheck(model, trainable="w").ok


@pytest.mark.parametrize(
    ("freeze", "layers"),
    [
        ("conv", {"hidden", "head"}),
        ("first:4", {"head"}),
        ("3-5", {"conv"}),
        (range(1, 4), {"conv", "head"}),
        ("kind:fully_connected", {"conv"}),
        (["h*d", 0], {"hidden"}),
    ],
)
def test_freezing_takes_layers_away(freeze, layers):
    assert {name.split("/")[0] for name in classifier_trainer(freeze=freeze).weights} == layers


def test_freezing_by_the_kind_of_weight():
    assert list(classifier_trainer(trainable="last:2", freeze="kind:kernel").weights) == ["head/bias"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "all"}, "frozen too"),
        ({"freeze": "4-9"}, "which are 0-5"),
        ({"freeze": "kind:lstm"}, "choose from CONV_2D, FULLY_CONNECTED, bias, kernel"),
        ({"trainable": "new"}, "was given none"),
        ({"freeze": "conv", "rate_factors": {"conv": 2}}, "holds no weight that trains"),
        ({"rate_factors": {"conv": -1}}, "at least 0"),
    ],
)
def test_groups_that_miss_are_errors(options, message):
    with pytest.raises(ot.Error, match=message):
        classifier_trainer(**options)


@pytest.mark.parametrize("library", ["ours", "optax"])
def test_each_group_moves_at_its_own_rate(library):
    import optax

    x, y = classifier_data(8)
    optimizer = ot.optimizers.SGD(0.5) if library == "ours" else optax.sgd(0.5)
    trainer = classifier_trainer(optimizer=optimizer, rate_factors={"first:4": 0.1, "hidden": 3})
    before, gradients, rates = (
        trainer.weights,
        trainer.gradients(x, y),
        {"conv": 0.05, "hidden": 1.5, "head": 0.5},
    )
    trainer.step(x, y)
    wanted = {name: before[name] - rates[name.split("/")[0]] * gradients[name] for name in before}
    assert_close(trainer.weights, wanted, 1e-6)


def test_a_stored_weight_is_listed_with_its_real_shape_and_points_to_lora(tmp_path):
    write_model(tmp_path / "model.gguf")
    model, real = ot.load(tmp_path / "model.gguf"), decoded_tensors(tmp_path / "model.gguf")
    stored = {weight.name: weight.shape for weight in ot.list_weights(model) if weight.role == "stored"}
    assert stored == {name: array.shape for name, array in real.items() if array.ndim == 2}
    for trainable in ("blk.0.attn_q.weight", "kind:kernel", "*attn_q*"):
        with pytest.raises(OptionError, match="stored as Q8_0, which only a LoRA adapter can tune"):
            ot.Trainer(
                model,
                loss="sparse_categorical_crossentropy",
                optimizer=ot.optimizers.SGD(0.1),
                trainable=trainable,
            )
