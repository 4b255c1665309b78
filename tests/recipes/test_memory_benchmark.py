"""The memory benchmark's harness. Nothing here depends on how fast anything is."""

import sys
from importlib.util import find_spec

import pytest

from recipes.benchmarks.architectures import Layers, write_model
from recipes.benchmarks.charts import Curve, Point, draw_curves
from recipes.benchmarks.describe import describe
from recipes.benchmarks.memory import compiling, resident, run
from recipes.benchmarks.memory.probes import job_for, probe, probes
from recipes.benchmarks.network import BenchmarkError
from recipes.benchmarks.workloads import Workload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def job(tmp_path):
    net = Layers()
    x = net.conv(net.input([1, 96, 96, 3]), 8, (1, 1), activation=None)
    for _ in range(3):
        x = x + net.conv(net.conv(x, 64, (1, 1)), 8, (1, 1), activation=None)
    net.finish(net.classify(x.mean([1, 2]), 3)).source.export({}, tmp_path / "small.tflite")
    with job_for(Workload("small", "small", 2), tmp_path / "small.tflite", 1) as job:
        yield job


def test_a_process_grows_as_planned_and_a_budget_changes_only_that(job):
    budget_mib = 7
    with probes([job, job._replace(budget=budget_mib * 2**20)]) as pair:
        free, tight = (each.step(3) for each in pair)
    assert tight.planned_mib <= budget_mib < free.planned_mib
    assert tight.loss == pytest.approx(free.loss, rel=1e-4)
    assert resident.is_as_planned(free.peak_mib - free.before_mib, free.planned_mib)


def test_a_trainer_that_fails_is_reported_with_its_cause(job):
    with probe(job._replace(budget=1)) as trainer, pytest.raises(BenchmarkError, match="no plan fits"):
        trainer.step()


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_pytorch_takes_the_same_steps_with_checkpoints(job):
    with probe(job) as ours, probe(job._replace(checkpoints=True), "with_pytorch") as theirs:
        assert theirs.step(3).loss == pytest.approx(ours.step(3).loss, rel=1e-4)


def test_checkpoints_fall_between_the_blocks_of_mobilenet_v2(tmp_path):
    write_model("mobilenet_v2", tmp_path / "model.tflite")
    network, _ = describe(tmp_path / "model.tflite")
    # Each of the 17 bottlenecks has one depthwise convolution.
    depthwise = [sum(network.layers[at].groups > 1 for at in block) for block in network.blocks()]
    assert depthwise[:17] == [1] * 17


@pytest.mark.parametrize(("growth", "verdict"), [(113, True), (113.1, False), (87, True), (86.9, False)])
def test_the_verdict_allows_a_share_and_some_slack_either_way(growth, verdict):
    assert resident.is_as_planned(growth, 100) is verdict


def test_the_chain_has_its_length_and_its_budget_makes_the_planner_recompute():
    free = compiling.compile_chain(100, 1, None)
    assert free.operations == 100
    assert "computed again" in compiling.compile_chain(100, 1, free.tight_budget).choices[-1]


def test_the_curves_are_labelled(tmp_path):
    pytest.importorskip("matplotlib")
    points = [Point(label, 50 * at, 10) for at, label in enumerate(("9MiB", "free", "plain", "again"), 1)]
    draw_curves([Curve("Model", points[:2], points[2:])], "Machine.", tmp_path / "curves.svg")
    assert all(f">{point.label}<" in (tmp_path / "curves.svg").read_text() for point in points)


def test_an_unknown_part_is_refused(capsys):
    with pytest.raises(SystemExit):
        run.main(["everything"])
    assert "choose from growth" in capsys.readouterr().err
