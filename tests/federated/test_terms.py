"""Nodes that differ from the server, or from each other, are not averaged."""

import pytest
from flwr.app import ArrayRecord
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp.exception import InconsistentMessageReplies
from flwr.serverapp.strategy import FedAdam, FedAvg

import onert_train as ot
from onert_train.data import load_data
from onert_train.federated import Node, client_app, get_arrays, set_arrays
from tests.federated.fleets import Grid, ask, trained
from tests.support import assert_close, classifier_data, classifier_trainer, small_classifier

X, Y = classifier_data(24)
PLAIN = small_classifier()
NAMED = PLAIN.with_classes(["ant", "bee", "cow"]).with_preprocessing({"scale": 0.5, "offset": -1})


def node(model, labels=Y, trainable="head*", **reading):
    data = load_data((X, labels), model, **reading)[0]
    return Node(classifier_trainer(model, trainable=trainable, threads=1), data, data)


def arrays_of(model, trainable="head*"):
    return get_arrays(classifier_trainer(model, trainable=trainable))


@pytest.mark.parametrize(
    ("model", "reading", "cause"),
    [
        (small_classifier(seed=1), {}, "other frozen weights"),
        (NAMED.with_classes(["bee", "ant", "cow"]), {}, "classes in another order"),
        (NAMED.with_classes(["ant", "bee", "secret"]), {}, "other classes"),
        (NAMED, {"scale": 0.4321}, '"scale": 0.5'),
        (PLAIN, {}, '"scale": 0.5'),
    ],
)
@pytest.mark.parametrize("kind", ["train", "evaluate"])
def test_a_node_that_differs_names_the_cause_and_nothing_of_its_own(model, reading, cause, kind):
    reply = ask(lambda _: node(model, **reading), arrays_of(NAMED), kind)
    assert not reply.has_content() and cause in reply.error.reason
    assert "secret" not in reply.error.reason and "4321" not in reply.error.reason


def test_one_scaling_may_be_spelt_in_two_ways():
    assert_close(
        trained(lambda _: node(NAMED, mean=[2, 2], std=2), arrays_of(NAMED)),
        trained(lambda _: node(NAMED), arrays_of(NAMED)),
    )


def test_the_terms_outlast_momentum_and_noise():
    def make_node(context):
        return node(small_classifier(seed=context.node_config["share"] // 2))

    grid = Grid(client_app(make_node, mods=[LocalDpMod(1, 0.01, 1, 0.1)]), errors=[])
    result = FedAdam(fraction_evaluate=0).start(grid, arrays_of(PLAIN), 2)
    assert [("frozen" in reason) for reason in grid.errors] == [True, True]
    with pytest.raises(ot.Error, match="this trainer has other frozen weights"):
        set_arrays(classifier_trainer(small_classifier(seed=1), trainable="head*"), result.arrays)


@pytest.mark.parametrize("other", [{"scale": 2}, {"model": PLAIN.with_classes(["bee", "ant", "cow"])}])
def test_nodes_agree_among_themselves_on_what_the_server_does_not_know(other):
    def run(*options):
        usual = {"model": PLAIN.with_classes(["ant", "bee", "cow"]), "scale": 0.5}
        app = client_app(lambda context: node(**usual | options[context.node_config["share"]]))
        return FedAvg(fraction_evaluate=0).start(Grid(app, 2), arrays_of(PLAIN), 1)

    assert run({}, {}).arrays
    with pytest.raises(InconsistentMessageReplies):
        run({}, other)


def test_arrays_without_terms_are_taken():
    weights = ArrayRecord({name: x for name, x in arrays_of(NAMED).items() if x.shape != (0,)})
    assert trained(lambda _: node(PLAIN), weights).keys() == weights.keys()


def test_no_error_of_the_users_own_code_is_sent():
    reason = ask(lambda _: {}["patient"], arrays_of(PLAIN)).error.reason
    assert "KeyError" in reason and "patient" not in reason


def test_another_alpha_is_refused():
    server, own = (ot.add_lora(PLAIN, rank=2, alpha=alpha) for alpha in (2, 4))
    assert "alpha" in ask(lambda _: node(own, trainable="auto"), arrays_of(server, "auto")).error.reason
