"""Random files from all operators, under random settings. `python -m tests.properties` runs any range of seeds."""

from collections import Counter

import pytest

from onert_train.formats.onnx.operators import OPERATORS as ONNX_OPERATORS
from onert_train.formats.tflite.operators import OPERATORS as TFLITE_OPERATORS
from onert_train.ops.maths import Tanh
from tests.properties import onnx_operators, tflite_operators
from tests.properties.cases import Case
from tests.properties.checks import outcome
from tests.properties.tflite_graph import CUSTOM


@pytest.mark.parametrize(
    ("registry", "table", "first_seed"),
    [(TFLITE_OPERATORS, tflite_operators, 0), (ONNX_OPERATORS, onnx_operators, 1)],
    ids=["tflite", "onnx"],
)
def test_every_operator_is_built(registry, table, first_seed):
    # Other tests register operators of their own, whose names have a prefix.
    wanted = {kind for kind in registry if ":" not in kind} | {kind for kind in table.BUILDERS if ":" in kind}
    assert {*table.BUILDERS, *table.WITHOUT_BUILDER} == wanted
    missing = {kind.removesuffix(f":{CUSTOM}") for kind in table.BUILDERS}
    for seed in range(first_seed, 2000, 2):
        if not missing.isdisjoint(kind.partition(":")[0] for kind in Case(seed).steps()[0]):
            missing -= {node.kind for node in Case(seed).graph().finished().walk()}
    assert not missing


def test_random_files_run_train_and_export_as_they_mean(tmp_path):
    seeds, counts, faults = range(40), Counter(), {}
    for seed in seeds:
        check, faults[seed] = outcome(Case(seed), tmp_path)
        counts.update(check.counts)
    assert not {
        f"python -m tests.properties --seeds {seed}": fault for seed, fault in faults.items() if fault
    }
    assert counts["compared: steps"] >= 0.9 * len(seeds)
    for what in ("results", "gradients", "exports"):
        assert counts[f"compared: {what}"] >= max(len(seeds), 15 * counts[f"skipped: ill-conditioned {what}"])
    for setting in ("a budget", "recomputation", "16 bits in the plan", "LoRA", "several lanes"):
        assert counts[f"with {setting}"], setting


def test_a_gradient_that_is_off_by_a_hundredth_is_found(tmp_path, monkeypatch):
    seed = next(seed for seed in range(0, 100, 2) if "TANH" in Case(seed).steps()[0])
    case = Case(seed, without=("saved_activations", "budget", "lora"))
    monkeypatch.setattr(Tanh, "gradient", lambda op, dy, y, x: (dy * (1 - y * y) * 1.01,))
    assert outcome(case, tmp_path)[1].startswith("gradients")
