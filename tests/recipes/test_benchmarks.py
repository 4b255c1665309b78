"""The benchmark's harness and models. Nothing here depends on how fast anything is."""

import json
from importlib.util import find_spec
from math import nan
from xml.etree import ElementTree

import numpy as np
import pytest

import onert_train as ot
from recipes.benchmarks import run, scaling
from recipes.benchmarks.architectures import Layers, write_model
from recipes.benchmarks.describe import describe
from recipes.benchmarks.frameworks import FRAMEWORKS, OURS, Framework
from recipes.benchmarks.job import Measurement
from recipes.benchmarks.report import Result, markdown, mean_ratios
from recipes.benchmarks.workloads import WORKLOADS, Workload

LOSSES = [2.3, 2.2, 2.1]


def measured(step_ms=1.0, losses=LOSSES):
    return Measurement(losses, step_ms, timed_steps=3, peak_mib=50.0, first_step_s=0.5)


def result(**measurements):
    return Result(WORKLOADS["mlp"], 1.0, measurements)


@pytest.mark.parametrize(
    ("name", "operators", "weights", "gflop"),
    [
        ("mlp", 4, 235_146, 0.0322),
        ("cnn", 8, 421_642, 0.800),
        ("resnet8", 16, 77_706, 2.37),
        ("dscnn", 13, 22_604, 0.490),
        ("vww", 31, 210_850, 0.703),
        ("mobilenet_v2", 65, 2_219_616, 14.2),
        ("mobilenet_v2_last7", 65, 2_219_616, 6.05),
    ],
)
def test_a_built_model_has_its_namesakes_size_and_a_live_signal(tmp_path, name, operators, weights, gflop):
    workload, path = WORKLOADS[name], tmp_path / "model.tflite"
    write_model(workload.model, path)
    network, arrays = describe(path)
    assert len(network.layers) == operators
    assert sum(array.size for layer in arrays for array in layer) == weights
    assert network.step_flops(workload.batch, workload.last) / 1e9 == pytest.approx(gflop, rel=5e-3)

    session = ot.Session(ot.load(path))
    inputs = np.random.default_rng(0).random((2, 1, *network.input_shape), np.float32)
    first, second = (np.log(session.run([x])[0]) for x in inputs)
    assert first.min() > -10, "the activations explode"
    assert np.abs(first - second).max() > 1e-3, "the input no longer reaches the output"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with a small model that has every kind of layer, and odd and even padding."""
    net, folder = Layers(), tmp_path_factory.mktemp("models")
    x = net.max_pool(net.conv(net.input([1, 16, 12, 3]), 4, (3, 3), stride=2))
    x = net.relu(x + net.depthwise(x, activation="relu6"))
    x = net.average_pool(net.conv(x, 5, (2, 1), activation=None), 2, stride=1)
    x = net.hidden(net.flatten(x), 5) + x.mean([1, 2])
    net.finish(net.classify(x, 3, bias=False)).source.export({}, folder / "small.tflite")
    return folder


@pytest.mark.parametrize("peer", ["pytorch", "onert", "jax"])
def test_a_peer_takes_the_same_steps(models, peer):
    if not find_spec(FRAMEWORKS[peer].distribution):
        pytest.skip(f"{peer} is not installed")
    options = run.parse(["--seconds", "0", "--threads", "1"])
    options.models = models
    # All but the first convolution train.
    outcome = run.run_workload(
        Workload("small", "small", 4, last=11), [FRAMEWORKS[OURS], FRAMEWORKS[peer]], options
    )
    ours = outcome.measurements[OURS].losses
    assert outcome.disagreements() == []
    assert ours[-1] < ours[0] - 1e-3, "a step this small would agree with anything"


def test_a_run_reports_in_markdown_and_json_and_skips_a_missing_peer(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(FRAMEWORKS, "jax", FRAMEWORKS["jax"]._replace(distribution="not-installed"))
    arguments = [
        "--workloads",
        "mlp",
        "--peers",
        "jax",
        "--seconds",
        "0",
        "--json",
        str(tmp_path / "out.json"),
    ]
    assert run.main(arguments) == 0
    printed = capsys.readouterr()
    assert "Skipping jax" in printed.err
    assert printed.out.count("| `mlp`") == 3
    (workload,) = json.loads((tmp_path / "out.json").read_text())["workloads"]
    assert list(workload["measurements"]) == [OURS]
    assert min(workload["measurements"][OURS][key] for key in ("step_ms", "peak_mib", "first_step_s")) > 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (LOSSES, [2.301, 2.2, 2.1]),
        (LOSSES, [2.3, 2.3, 2.3]),
        (LOSSES, [2.3, 2.2, nan]),
        ([nan] * 3, [nan] * 3),
    ],
)
def test_unequal_losses_fail_the_run(capsys, monkeypatch, ours, theirs):
    monkeypatch.setattr(Framework, "version", lambda self: "1.0")
    answers = {OURS: measured(losses=ours), "jax": measured(losses=theirs)}
    monkeypatch.setattr(run, "measure_in_turns", lambda frameworks, job: answers)
    assert run.main(["--workloads", "mlp", "--peers", "jax"]) == 1
    assert "error: mlp: the losses of" in capsys.readouterr().err


def test_losses_may_drift_by_a_share_of_their_progress():
    def agree(ours, theirs):
        return not result(onert_train=measured(losses=ours), jax=measured(losses=theirs)).disagreements()

    assert agree([2.5, 1.5, 1.0], [2.5, 1.5, 1.002])
    assert not agree([2.5, 2.499, 2.498], [2.5, 2.5, 2.5])


def test_ratios_are_the_peers_costs_over_ours():
    results = [
        result(onert_train=measured(1), pytorch=measured(2), jax=measured(9)),
        result(onert_train=measured(2), pytorch=measured(16), jax=measured(2)),
    ]
    assert mean_ratios(results, "step_ms") == pytest.approx({"pytorch": 4, "jax": 3, "best peer": 2**0.5})
    assert "16.0 (8.00x)" in markdown(results)


def test_a_folder_without_the_models_is_refused_before_anything_runs(tmp_path, capsys):
    with pytest.raises(SystemExit):
        run.main(["--models", str(tmp_path), "--workloads", "cnn"])
    assert "lacks cnn.tflite" in capsys.readouterr().err


@pytest.fixture
def saved_run(tmp_path, monkeypatch, capsys):
    """A run's JSON file and its report. The `mlp` step is 0.0322 GFLOP, which takes us 1 ms and JAX 2.5."""
    path = tmp_path / "run.json"
    with monkeypatch.context() as patch:
        patch.setattr(Framework, "version", lambda self: "1.0")
        patch.setattr(
            run, "measure_in_turns", lambda frameworks, job: {OURS: measured(1), "jax": measured(2.5)}
        )
        patch.setattr(run, "peak_gflops", lambda cores: 64.5 * cores)
        assert run.main(["--workloads", "mlp", "--peers", "jax", "--peak", "--json", str(path)]) == 0
    return str(path), capsys.readouterr().out


def test_a_saved_run_is_reported_again_and_with_its_share_of_the_peak(saved_run, capsys):
    path, printed = saved_run
    assert run.main(["--from-json", path]) == 0
    assert capsys.readouterr().out == printed
    assert " 25% |" in printed


def test_the_chart_shows_each_workload_and_peer(saved_run, tmp_path):
    pytest.importorskip("matplotlib")
    assert run.main(["--from-json", saved_run[0], "--chart", str(tmp_path / "chart.svg")]) == 0
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"mlp", "JAX", "2.50x"} <= texts
    assert "PyTorch" not in texts


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"workloads": [1]}'])
def test_another_file_is_not_taken_for_a_run(tmp_path, capsys, content):
    (tmp_path / "other.json").write_text(content)
    assert run.main(["--from-json", str(tmp_path / "other.json")]) == 1
    assert "that --json wrote" in capsys.readouterr().err


def test_threads_are_compared_on_convolutions_and_fit_on_everything(capsys):
    scaling.main(["--workloads", "mlp", "dscnn", "--seconds", "0"])
    _, threads, epochs = capsys.readouterr().out.split("###")
    assert "`dscnn`" in threads and "`mlp`" not in threads
    assert "`dscnn`" in epochs and "`mlp`" in epochs
