"""Whole models across backends, layouts, planners and executors."""

from itertools import product

import numpy as np
import pytest

import onert_train as ot
from onert_train.compiler.observer import Observer
from onert_train.ir import Phase, Stage
from tests.random_models import RandomModel
from tests.support import (
    assert_close,
    assert_identical,
    classifier_data,
    classifier_trainer,
    small_classifier,
)

SETTINGS = list(product(["xla", "xla:nchw"], ["wic", "firstfit", "bump"], ["linear", "dataflow", "parallel"]))


class Graphs(Observer):
    def __init__(self):
        self.stages = {}

    def on_compile(self, stage, graph):
        self.stages[stage] = graph

    def names(self):
        return [
            operation.op.name for operation in self.stages["lowered"].operations if operation.op.has_kernel
        ]


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.thorough] * (x % 2)) for x in range(len(SETTINGS))]
)
def test_any_placement_gives_the_references_outputs_and_gradients(seed):
    case, (xla, planner, executor) = RandomModel(100 + seed, layers=5), SETTINGS[seed]
    backends = [str(name) for name in case.random.permutation(["native", "reference", xla])]
    options = {
        "backends": backends,
        "placement": {layer.position: str(case.random.choice(backends)) for layer in case.model.layers},
        "planner": planner,
        "executor": executor,
        "sequence_limit": [None, None, 3][case.random.integers(3)],
    }
    x, y = case.data(5)
    training = {"loss": "mse", "optimizer": ot.optimizers.SGD(0.01, momentum=0.5), "batch_size": 3}
    ours, reference = (
        ot.Trainer(case.model, **training, **each) for each in (options, {"backends": ["reference"]})
    )
    outputs = ot.Session(case.model, **options).run([each[:4] for each in x])
    assert_close(dict(enumerate(outputs)), {at: out[:4] for at, out in enumerate(reference.predict(x))})
    start = reference.weights
    # Without momentum yet, the first step is the gradient; the second shows that state crosses backends.
    for _ in range(2):
        assert ours.step(x, y) == pytest.approx(reference.step(x, y), rel=1e-4)
        moves = [
            {name: array - start[name] for name, array in each.weights.items()} for each in (ours, reference)
        ]
        assert_close(*moves, tolerance=1e-3)


def test_channels_first_converts_only_at_the_ends():
    b, graphs = ot.Builder(), Graphs()
    x = b.conv2d(b.input([1, 6, 5, 3]), 4, 3, activation="relu")
    gate = b.sigmoid(x.mean([1, 2], keepdims=True) * b.weight(np.arange(4)))
    x = b.pad(b.concat([x * gate, b.softmax(x)]), [(0, 0), (1, 0), (0, 2), (1, 1)])
    model = b.finish(b.depthwise_conv2d(b.max_pool(x), 2))
    images = np.random.default_rng(0).random((2, 6, 5, 3), np.float32)
    (got,) = ot.Session(model, backends=["xla:nchw"], observers=[graphs]).run([images])
    np.testing.assert_allclose(got, ot.Session(model).run([images])[0], atol=1e-5)
    assert graphs.names().count("Transpose") == 2 and "Conv2D[NCHW]" in graphs.names()


def test_backends_in_host_memory_share_tensors_without_a_permute():
    graphs = Graphs()
    trainer = classifier_trainer(placement={"CONV_2D": "reference"}, observers=[graphs])
    assert trainer.plan.backends_by_layer[0] == ("reference",) and "Permute" not in graphs.names()


def test_gradients_cross_back_and_constants_cross_once():
    graphs = Graphs()
    classifier_trainer(trainable="conv", placement={3: "xla"}, observers=[graphs])
    permutes = [each for each in graphs.stages["lowered"].operations if each.op.name == "Permute"]
    crossings = [(each.phase, each.op.destination) for each in permutes if each.stage is Stage.BODY]
    assert crossings == [
        (Phase.FORWARD, "xla"),
        (Phase.FORWARD, ""),
        (Phase.BACKWARD, "xla"),
        (Phase.BACKWARD, ""),
    ]
    # The frozen layer's kernel and bias.
    assert sum(each.stage is Stage.SETUP for each in permutes) == 2


def test_weights_stay_on_the_device_until_they_are_asked_for(monkeypatch, tmp_path):
    from onert_train.backends.xla.backend import Device

    # No weight has the shape of five labels.
    trainer, (x, y) = classifier_trainer(backends=["xla"], batch_size=5), classifier_data(5)
    trainer.step(x, y)
    trainer.save_checkpoint(tmp_path / "run")
    moved = []
    for name in ("upload", "download"):
        original = getattr(Device, name)
        monkeypatch.setattr(
            Device, name, lambda self, t, move=original: moved.append(t.shape) or move(self, t)
        )
    trainer.step(x, y)
    assert moved and not {array.shape for array in trainer.engine.state.weights.values()} & set(moved)
    after = trainer.weights
    trainer.load_checkpoint(tmp_path / "run")
    trainer.step(x, y)
    assert_identical(trainer.weights, after)


def test_a_nan_on_xla_leaves_the_weights():
    # No weight has the shape of five labels.
    trainer, (x, y) = classifier_trainer(backends=["xla"], batch_size=5), classifier_data(5)
    before = trainer.weights
    with pytest.raises(ot.NonFiniteError):
        trainer.step(x * np.nan, y)
    assert_identical(trainer.weights, before)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_concat_inputs_are_written_in_place(backend):
    b, graphs = ot.Builder(), Graphs()
    x = b.input([1, 5])
    left, right = b.dense(x, 3, activation="relu"), b.dense(x, 7).reshape([1, 7, 1]).reshape([1, 7])
    model = b.finish([b.concat([b.concat([left, right]), left * 2]), b.concat([left, x])])
    given = np.random.default_rng(0).random((2, 5), np.float32)
    session = ot.Session(model, backends=[backend], observers=[graphs])
    together, alone = session.run([given]), session.run([given[:1]])
    # The last Concat copies: `left` has its place already, and `x` is the caller's.
    assert graphs.names().count("Concat") == 1
    assert_close(dict(enumerate(alone)), {at: output[:1] for at, output in enumerate(together)})
    assert ot.gradcheck(model, given[:1], backends=[backend]).ok


def test_position_beats_kind_which_beats_the_default():
    placement = {"FULLY_CONNECTED": "reference", 4: "cpu", "MaxPool2D": "xla"}
    placed = classifier_trainer(placement=placement).plan.backends_by_layer
    assert [placed[at] for at in (0, 1, 3, 4)] == [("native",), ("xla",), ("reference",), ("native",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placement": {"CONV2D": "xla"}}, "'CONV2D'.*CONV_2D"),
        ({"placement": {9: "xla"}}, "0 to 5"),
        ({"placement": {0: "npu"}}, "no backend 'npu'"),
        ({"placement": ["xla"]}, "dictionary"),
        ({"backends": ["xla:chwn"]}, "'nhwc' or 'nchw'"),
        ({"backends": ["native:fast"]}, "takes no options"),
        ({"backends": ["xla"], "placement": {0: "xla:nchw"}}, "choose one"),
        ({"backends": 3}, "name of a backend"),
        ({"planner": "best"}, "wic, firstfit, bump"),
        ({"executor": "eager"}, "linear, dataflow, parallel"),
        ({"sequence_limit": 0}, "at least 1"),
        ({"observers": [print]}, "list of"),
        ({"backend": "xla"}, "no argument 'backend'"),
    ],
)
def test_bad_runtime_options_are_refused(options, message):
    with pytest.raises(ot.Error, match=message):
        ot.Session(small_classifier(), **options)
