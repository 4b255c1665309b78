import numpy as np
import pytest

from onert_train.builder import Builder
from onert_train.ir.errors import Error, UnsupportedError
from tests.formats.tflite_files import assert_litert_agrees, constants, load, normal


def convolutional(b):
    x = b.conv2d(b.input([1, 12, 11, 2]), 4, (3, 2), stride=(2, 1), activation="relu")
    x = b.depthwise_conv2d(x, 3, multiplier=2, dilation=(1, 2), activation="relu6")
    x = b.relu(x + b.conv2d(x, 8, 1, groups=2, bias=False))
    x = b.max_pool(b.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)]))
    x = b.relu6(b.average_pool(x, (2, 3), stride=1, padding="same"))
    return [b.dense(b.flatten(x), 3, activation="softmax"), x.mean([1, 2])]


def dense_on_any_rank(b):
    x = b.dense(b.input([2, 3, 4]), 5, activation="relu")
    return b.dense(b.dense(x, 2, bias=False).sum([0, 1]), 3, activation="sigmoid")


def shared(b):
    x, kernel, bias = b.input([1, 4]), b.weight(normal(4, 4)), b.weight(normal(4))
    return b.dense(b.dense(x, 4, kernel=kernel, bias=bias), 4, kernel=kernel, bias=bias)


def used_before_its_activation(b):
    x = b.dense(b.input([1, 4]), 4)
    y = b.dense(x, 4)
    return [b.relu(x), y, b.relu(b.relu6(y))]


def arithmetic(b):
    x, y = b.input([2, 3]), b.input([3, 2])
    x = (1 - x * b.constant(normal(3))) / (abs(y).sqrt() + 1).transpose([1, 0])
    b.dense(x, 2)  # Reaches no output.
    x = b.pad(b.concat([x, -x]), [(0, 1), (0, 0)], fill=2)
    return x.mean([1], keepdims=True).reshape([1, 3])


KINDS = {
    convolutional: "CONV_2D DEPTHWISE_CONV_2D CONV_2D ADD PAD MAX_POOL_2D AVERAGE_POOL_2D RESHAPE "
    "FULLY_CONNECTED SOFTMAX MEAN",
    dense_on_any_rank: "FULLY_CONNECTED FULLY_CONNECTED SUM FULLY_CONNECTED LOGISTIC",
    shared: "FULLY_CONNECTED FULLY_CONNECTED",
    used_before_its_activation: "FULLY_CONNECTED FULLY_CONNECTED RELU RELU6 RELU",
    arithmetic: "MUL SUB ABS SQRT ADD TRANSPOSE DIV NEG CONCATENATION PADV2 MEAN RESHAPE",
}


def build(network, seed=0):
    b = Builder(seed)
    return b.finish(network(b))


@pytest.mark.parametrize("network", KINDS)
def test_export_is_fused_and_runs_on_litert(tmp_path, network):
    model = build(network)
    assert [layer.kind for layer in model.layers] == KINDS[network].split()
    assert {operation.origin for operation in model.graph.operations} == set(model.layers)
    weights = {name: normal(*array.shape, seed=7) / 3 for name, array in constants(model).items()}
    for name in ("model.circle", "model.tflite"):
        model.source.export(weights, tmp_path / name)
        assert load(tmp_path / name).layers == model.layers
    assert_litert_agrees(tmp_path / "model.tflite", model, weights)


def test_weights_are_named_seeded_and_glorot():
    def network(b):
        x = b.conv2d(b.input([1, 3, 3, 20]), 30, 3, name="stem") * b.constant(np.ones(30))
        return b.dense(b.dense(x, 2), 2, bias=False)

    weights = constants(build(network))
    assert list(weights) == ["stem/kernel", "stem/bias", "dense/kernel", "dense/bias", "dense_1/kernel"]
    assert abs(weights["stem/kernel"]).max() == pytest.approx((6 / (9 * 50)) ** 0.5, rel=0.01)
    assert not weights["stem/bias"].any()
    np.testing.assert_equal(constants(build(network)), weights)
    assert (constants(build(network, seed=1))["dense/kernel"] != weights["dense/kernel"]).all()


def test_arrays_are_copied():
    kernel = np.ones((2, 3), np.float32)
    model = build(lambda b: b.dense(b.input([1, 3]), 2, kernel=kernel))
    kernel[:] = 0
    assert constants(model)["dense/kernel"].all()


def test_operations_without_a_file_form_are_refused_at_export(tmp_path):
    model = build(lambda b: b.input([1, 3]).clip(2, 5).broadcast_to((4, 3)))
    with pytest.raises(UnsupportedError, match=r"Clip\(low=2, high=5\).*BroadcastTo"):
        model.source.export({}, tmp_path / "model.tflite")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.input([None, 3]), "whole number"),
        (lambda b, x: b.input([1], "text"), "dtype"),
        (lambda b, x: b.input([1], name="input"), "is taken"),
        (lambda b, x: b.weight("abc"), "array of numbers"),
        (lambda b, x: b.conv2d(x, 0, 3), "filters must be"),
        (lambda b, x: b.conv2d(x, 4, (3, 3, 3)), "one number or two"),
        (lambda b, x: b.conv2d(x, 4, 3, padding="full"), "'same' or 'valid'"),
        (lambda b, x: b.conv2d(x, 4, 3, groups=2), "must divide"),
        (lambda b, x: b.conv2d(x, 4, 9, padding="valid"), "does not fit"),
        (lambda b, x: b.conv2d(b.flatten(x), 4, 3), "rank 4"),
        (lambda b, x: b.dense(x, 4, activation="gelu"), "one of relu"),
        (lambda b, x: b.dense(x, 4, kernel=normal(3, 4)), r"\[4, 3\], but has \[3, 4\]"),
        (lambda b, x: b.dense(normal(1, 3), 4), "expected a value"),
        (lambda b, x: b.pad(x, [(1, 1)]), "each axis"),
        (lambda b, x: b.finish([]), "at least one"),
        (lambda b, x: Builder().finish(x), "another builder"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    b = Builder()
    with pytest.raises(Error, match=message):
        mistake(b, b.input([1, 5, 5, 3]))
