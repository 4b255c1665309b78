"""The client app under Flower's own messages and strategies, in one process."""

import os
import runpy
import subprocess
import sys

import numpy as np
import optax
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as stock

import onert_train as ot
from onert_train.federated import Node, client_app, get_arrays, set_arrays
from tests.federated.fleets import Grid, ask, context, numbers, trained
from tests.formats import test_quantized_tflite as quantized
from tests.support import (
    assert_close,
    assert_identical,
    classifier_data,
    classifier_trainer,
    small_classifier,
)
from tests.training import test_modes as modes

SGD = ot.optimizers.SGD
X, Y = classifier_data(60)
MODEL = small_classifier()


def skewed_node(context):
    rows = context.node_config["share"] != Y
    return Node(classifier_trainer(MODEL, optimizer=SGD(0.1), threads=1), (X[rows], Y[rows]), (X, Y))


def node(data=(X, Y), model=MODEL, **options):
    return lambda _: Node(classifier_trainer(model, **options), data, data)


@pytest.mark.parametrize(
    "strategy",
    [
        stock.FedAvg(),
        stock.FedAvgM(server_momentum=0.5),
        stock.FedAdam(eta=0.03),
        stock.FedYogi(eta=0.03),
        stock.FedAdagrad(eta=0.03),
        stock.FedMedian(),
        stock.FedTrimmedAvg(),
        stock.FedProx(proximal_mu=0.1),
        stock.QFedAvg(client_learning_rate=0.1, q=0.01),
        stock.DifferentialPrivacyServerSideFixedClipping(stock.FedAvg(), 1e-4, 10, 3),
        *(
            pytest.param(each, marks=pytest.mark.thorough)
            for each in (
                stock.MultiKrum(num_nodes_to_select=3),
                stock.Bulyan(),
                stock.DifferentialPrivacyServerSideAdaptiveClipping(stock.FedAvg(), 1e-4, 3, 10),
            )
        ),
        stock.FedAvg(arrayrecord_key="weights", configrecord_key="settings"),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_stock_strategies_learn(strategy):
    server = classifier_trainer(MODEL)
    before = server.evaluate(X, Y)["loss"]
    config = ConfigRecord({"epochs": 2})
    result = strategy.start(Grid(client_app(skewed_node)), get_arrays(server), 2, train_config=config)
    assert list(result.arrays) == list(get_arrays(server))  # With the terms.
    set_arrays(server, result.arrays)
    after = server.evaluate(X, Y)["loss"]
    assert after < before - 0.02
    assert result.evaluate_metrics_clientapp[2]["eval_loss"] == pytest.approx(after, rel=1e-4)


def test_a_mod_clips_the_update():
    strategy = stock.DifferentialPrivacyClientSideFixedClipping(stock.FedAvg(fraction_evaluate=0), 0, 0.01, 3)
    server = classifier_trainer(MODEL)
    result = strategy.start(Grid(client_app(skewed_node, mods=[fixedclipping_mod])), get_arrays(server), 1)
    moves = [(x - server.weights[name]).ravel() for name, x in numbers(result.arrays).items()]
    assert 0 < np.linalg.norm(np.concatenate(moves)) < 0.0101


def test_a_round_starts_from_the_servers_weights_with_its_settings():
    server = classifier_trainer(small_classifier(seed=1), optimizer=SGD(0.3), batch_size=60)
    arrays = ArrayRecord(dict(reversed(list(get_arrays(server).items()))))
    message = Message(
        RecordDict({"arrays": arrays, "config": ConfigRecord({"epochs": 3, "learning-rate": 0.3})}),
        2,
        "train",
    )
    reply = client_app(node(optimizer=SGD(0), batch_size=60))(message, context()).content
    history = server.fit(X, Y, epochs=3, progress=False)
    assert list(reply["arrays"]) == list(arrays)
    assert_close(numbers(reply["arrays"]), server.weights)
    assert dict(reply["metrics"]) == pytest.approx(
        {"num-examples": 60, "train_loss": history["loss"][-1], "train_accuracy": history["accuracy"][-1]}
    )


@pytest.mark.parametrize("kind", ["train", "evaluate"])
def test_an_iterables_samples_are_counted(kind):
    reply = ask(node([(X[:7], Y[:7]), (X[7:12], Y[7:12])]), kind=kind, epochs=2)
    assert reply.content["metrics"]["num-examples"] == 12


def test_only_what_trains_is_sent():
    assert trained(node(trainable="head*")).keys() == {x for x in trained(node()) if x.startswith("head")}
    names = trained(node(model=ot.add_lora(MODEL, rank=2)))
    assert names and all("/lora_" in name for name in names)


def test_running_statistics_are_sent():
    def make_node(_):
        return Node(modes.norm_trainer(batch_norm="update"), (modes.X, modes.Y))

    server = make_node(None).trainer
    arrays = ask(make_node).content["arrays"]
    set_arrays(server, arrays)
    assert not np.allclose(arrays["mean"].numpy(), modes.START["mean"])
    assert_identical(numbers(get_arrays(server)), numbers(arrays))


def test_each_round_shuffles_in_its_own_way():
    first, again, second = (trained(node(), server__round=number) for number in (1, 1, 2))
    assert_identical(first, again)
    assert any((first[name] != second[name]).any() for name in first)
    unnumbered = context()
    assert_identical(trained(node(), on=unnumbered), first)
    assert_identical(trained(node(), on=unnumbered), second)


@pytest.mark.parametrize("make", [lambda: SGD(0.1, momentum=0.9), lambda: optax.sgd(0.1, momentum=0.9)])
def test_the_proximal_term_joins_the_gradient(make):
    oracle = classifier_trainer(MODEL)
    start, arrays = oracle.weights, get_arrays(oracle)
    velocity = dict.fromkeys(start, 0)
    for _ in range(3):
        weights, gradients = oracle.weights, oracle.gradients(X, Y)
        velocity = {k: 0.9 * velocity[k] + gradients[k] + 2 * (weights[k] - start[k]) for k in start}
        oracle.set_weights({k: weights[k] - 0.1 * velocity[k] for k in start})
    other = node(model=small_classifier(seed=1), optimizer=make(), batch_size=60)
    assert_close(trained(other, arrays, epochs=3, proximal__mu=2.0), oracle.weights, 1e-5)


def test_a_quantized_node_finds_ranges_for_the_servers_weights(tmp_path):
    path, data = quantized.network("int8").save(tmp_path / "int8.tflite"), (quantized.X, quantized.Y)
    server = quantized.train(path, epochs=30, rate=0.03)
    server.export(tmp_path / "out.tflite", calibration=quantized.X)
    wanted = classifier_trainer(ot.load(tmp_path / "out.tflite")).evaluate(*data)["loss"]
    reply = ask(node(data, ot.load(path)), get_arrays(server), "evaluate")
    assert reply.content["metrics"]["eval_loss"] == pytest.approx(wanted, abs=0.005)


BIAS = next(name for name, x in classifier_trainer(MODEL).weights.items() if x.shape == (3,))


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        (BIAS, None, "lack the weight"),
        (BIAS, Array(np.zeros(4, np.float32)), "has the shape [4]"),
        (BIAS, Array(np.full(3, np.nan)), "NaN"),
        (BIAS, Array("float32", (3,), "numpy.ndarray", b"cut short"), "cannot be read"),
        ("other", Array(np.zeros(3)), "does not train"),
    ],
)
@pytest.mark.parametrize("kind", ["train", "evaluate"])
def test_a_misfit_is_an_error_reply_that_names_the_weight(name, value, reason, kind):
    arrays = {**get_arrays(classifier_trainer(MODEL)), name: value}
    error = ask(node(), ArrayRecord({k: x for k, x in arrays.items() if x is not None}), kind).error
    assert repr(name) in error.reason and reason in error.reason


@pytest.mark.parametrize(
    ("make_node", "request_", "reason"),
    [
        (node(), {"epochs": 0}, "epochs must be"),
        (node(), {"lr": 0.1}, "Call it 'learning-rate'"),
        (node(), {"learning__rate": "high"}, "learning-rate must be"),
        (node(), {"proximal__mu": -1.0}, "proximal-mu must be"),
        (node(optimizer=optax.sgd(0.1)), {"learning__rate": 0.1}, "optax"),
        (node(optimizer=SGD(0.1, accumulate=99)), {}, "before the first update"),
        (node(), {"arrays": ArrayRecord()}, "no arrays"),
        (lambda _: (classifier_trainer(MODEL), X, Y), {"arrays": ArrayRecord()}, "must return Node"),
        (lambda _: Node(classifier_trainer(MODEL), (X, Y)), {"kind": "evaluate"}, "fraction_evaluate=0"),
    ],
)
def test_what_cannot_be_done_is_an_error_reply(make_node, request_, reason):
    assert reason in ask(make_node, **request_).error.reason


def test_flower_is_needed_only_for_this():
    code = (
        "import sys; sys.modules['flwr'] = None; import onert_train as ot\n"
        "try: import onert_train.federated\n"
        "except ot.Error as error: print(error)"
    )
    assert "onert-train[federated]" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_flowers_telemetry_is_turned_off(monkeypatch):
    monkeypatch.delenv("FLWR_TELEMETRY_ENABLED")
    runpy.run_path(sys.modules["onert_train.federated"].__file__)
    assert os.environ["FLWR_TELEMETRY_ENABLED"] == "0"


def test_the_values_in_a_nodes_data_do_not_reach_the_server():
    x, y = classifier_data(8)
    reason = ask(lambda context: Node(classifier_trainer(), (x, y + 7654))).error.reason
    assert "DataError" in reason
    assert "765" not in reason
