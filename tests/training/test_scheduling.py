"""Profiling mode and the choice of a placement. Where times matter, the tests write them."""

import json
from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.reference.backend import ReferenceBackend
from onert_train.formats.state.exec_time import UNSUPPORTED
from onert_train.training.scheduling import measure, schedule
from tests.support import assert_close

BOTH = ["native", "reference"]
X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8)


def two_layers():
    b = ot.Builder()
    return b.finish(b.softmax(b.dense(b.input([1, 8]), 4)))


def write(path, **backends):
    """Each backend's microseconds for the dense layer and for the softmax."""
    tree = {
        name: {"FullyConnected": {"0": [[192, dense]]}, "Softmax": {"0": [[32, softmax]]}}
        for name, (dense, softmax) in backends.items()
    }
    path.write_text(json.dumps(tree))


def set_runs(path, runs):
    tree = json.loads(path.read_text())
    (section,) = (name for name in tree if name.startswith("onert_train/"))
    tree[section] = {label: {"0": [[0, time]]} for label, time in runs.items()}
    path.write_text(json.dumps(tree))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "exec_time.json"


def sizes(entry):
    return [size for size, _ in entry["0"]]


def test_layers_and_transfers_are_measured_and_training_is_kept_apart(path):
    model, settings = two_layers(), {"backends": ["native", "xla"], "batch_size": 3}
    path.write_text('{"ruy": {"Conv2D": {"1": [[5, 6]]}}}')
    measure(model, path, **settings)
    inference = json.loads(path.read_text())
    assert inference["ruy"] == {"Conv2D": {"1": [[5, 6]]}}
    for backend, other in [("cpu", "xla"), ("xla", "cpu")]:
        assert sizes(inference[backend]["FullyConnected"]) == [4 * (3 * 8 + 8 * 4 + 4 + 3 * 4)]
        assert sizes(inference[backend][other]) == [2 * 4 * 3 * 4, 2 * 4 * 3 * 8]
    placement = schedule(model, path, **settings)
    assert placement.keys() == {0, 1}
    got = ot.Session(model, backends=settings["backends"], placement=placement).run([X])
    np.testing.assert_allclose(got, ot.Session(model).run([X]), rtol=1e-5)

    with pytest.raises(ot.Error, match=r"no training time for FULLY_CONNECTED .* on native.*ot\.measure"):
        schedule(model, path, loss="mse", **settings)
    measure(model, path, loss="mse", **settings)
    both = json.loads(path.read_text())
    assert both["xla/training"].keys() == {"FullyConnected", "Softmax"}
    assert both["cpu"]["FullyConnected"] == inference["cpu"]["FullyConnected"]
    placement = schedule(model, path, loss="mse", **settings)
    trainers = [
        ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(), placement=each)
        for each in (placement, {})
    ]
    assert_close(*(trainer.gradients(X, X[:, :4]) for trainer in trainers))


def test_frozen_layers_are_kept_apart(path):
    b = ot.Builder()
    model = b.finish(b.dense(b.dense(b.input([1, 8]), 8), 8))
    measure(model, path, backends=["native"], loss="mse", trainable="last:1")
    assert json.loads(path.read_text())["cpu/training"].keys() == {"FullyConnected", "FullyConnected/frozen"}


def test_a_layer_that_a_backend_refuses_is_marked_and_never_placed_there(path):
    class NoSoftmax(ReferenceBackend):
        name = "picky"

        def refusal(self, op, inputs):
            return "has no kernel for it" if op.name == "Softmax" else None

    backends = [NoSoftmax(), "native"]
    measure(two_layers(), path, backends=backends)
    assert json.loads(path.read_text())["picky"]["Softmax"] == {"0": [[32, UNSUPPORTED]]}
    write(path, picky=(1, 1), cpu=(900, 900))
    assert schedule(two_layers(), path, backends=backends) == {0: "picky", 1: "native"}


@pytest.mark.parametrize(
    ("native", "reference", "wanted"),
    [
        ((100, 900), (900, 100), ["native", "reference"]),
        ((800, 1000), (900, 800), ["reference", "reference"]),  # A mix is predicted to win, but narrowly.
        ((100, 900), (UNSUPPORTED, 2000), ["native", "native"]),
    ],
)
def test_an_untimed_mix_must_be_predicted_to_win_clearly(path, native, reference, wanted):
    write(path, cpu=native, reference=reference)
    assert schedule(two_layers(), path, backends=BOTH) == dict(enumerate(wanted))


def test_dear_transfers_keep_layers_together(path):
    write(path, cpu=(100, 900), xla=(950, 100))
    assert schedule(two_layers(), path, backends=["native", "xla"]) == {0: "native", 1: "xla"}
    tree = json.loads(path.read_text())
    tree["cpu"]["xla"] = {"0": [[32, 5000]]}
    path.write_text(json.dumps(tree))
    assert schedule(two_layers(), path, backends=["native", "xla"]) == {0: "native", 1: "native"}


def test_times_of_the_whole_model_overrule_the_sums_for_their_own_settings_only(path):
    model, settings = two_layers(), {"backends": BOTH, "threads": 1}
    write(path, cpu=(10, 10**9), reference=(10**9, 10))
    measure(model, path, **settings)
    (runs,) = (each for name, each in json.loads(path.read_text()).items() if name.startswith("onert_train/"))
    labels = ["0=native;1=native", "0=reference;1=reference", "0=native;1=reference"]
    assert list(runs) == labels
    for times, wanted in [
        ((100, 200, 90), BOTH),
        ((100, 200, 99), ["native"] * 2),
        ((9, 8, 9), ["reference"] * 2),
    ]:
        set_runs(path, dict(zip(labels, times, strict=True)) | {"0=gone;1=native": 1})
        assert schedule(model, path, **settings) == dict(enumerate(wanted))
    assert schedule(model, path, backends=BOTH, threads=2) == dict(enumerate(BOTH))


def test_the_loss_goes_with_the_last_layer(path):
    write(path, **{"cpu/training": (900, 900), "reference/training": (9, 9)})
    placement = schedule(two_layers(), path, backends=BOTH, loss="mse")
    assert placement == {0: "reference", 1: "reference", "loss": "reference"}


def test_a_stored_file_still_finds_its_model():
    sample = Path(__file__).parents[1] / "formats/samples/exec_time-v1.json"
    # Its times for the whole model were edited to favour xla, which the layers' times do not.
    assert schedule(two_layers(), sample, backends=["native", "xla"], threads=1) == {0: "xla", 1: "xla"}


def test_missing_and_damaged_files(path):
    with pytest.raises(ot.Error, match=r"does not exist.*ot\.measure"):
        schedule(two_layers(), path, backends=BOTH)
    write(path, cpu=(1, UNSUPPORTED), reference=(1, UNSUPPORTED))
    with pytest.raises(ot.Error, match=r"SOFTMAX .* unsupported on every backend"):
        schedule(two_layers(), path, backends=BOTH)
    path.write_text("my notes")
    with pytest.raises(ot.Error, match="is damaged"):
        measure(two_layers(), path, backends=BOTH)
    assert path.read_text() == "my notes"
