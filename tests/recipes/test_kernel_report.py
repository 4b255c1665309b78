import pytest

from recipes.benchmarks import kernels
from recipes.benchmarks.architectures import write_model
from recipes.benchmarks.describe import describe
from recipes.benchmarks.workloads import WORKLOADS


def test_the_kernels_add_up_to_the_arithmetic_of_a_step(tmp_path):
    workload, path = WORKLOADS["mlp"], tmp_path / "mlp.tflite"
    write_model(workload.model, path)
    costs = kernels.measure(workload, path, 0)
    expected = describe(path)[0].step_flops(workload.batch, None)
    assert sum(cost.flops for cost in costs.values()) == pytest.approx(expected)


def test_speeds_are_set_beside_the_peaks():
    costs = {"MatMul": kernels.Cost(0.003, 150_000_000, 3_000_000), "Sum": kernels.Cost(0.001, 0, 5_000_000)}
    rows = list(kernels.table(costs, kernels.Peaks(100, 50, 10)))
    assert rows[2] == "| MatMul | 3.000 | 75% | 50.0 | 50% | 1.0 | 2% |"
    assert rows[3] == "| Sum | 1.000 | 25% |  |  | 5.0 | 10% |"


def test_a_missing_compiler_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert kernels.main([]) == 1
    assert "needs gcc or clang" in capsys.readouterr().err
