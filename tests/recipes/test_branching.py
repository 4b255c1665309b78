"""The branching benchmark, and the jobs into which the Parallel executor cuts its model."""

import numpy as np

import onert_train as ot
from recipes.benchmarks import branching
from tests.runtime.test_executors import hooked


def test_every_row_is_printed_for_inference_and_training(capsys):
    branching.main(["--backends", "native", "reference", "--size", "4", "--width", "2", "--rounds", "1"])
    lines = capsys.readouterr().out.splitlines()
    for start, count in [
        ("| Single backend", 3),
        ("| Scheduler", 2),
        ("| Split by branch | 9 on native, 3 on", 5),
    ]:
        assert sum(line.startswith(start) for line in lines) == 2 * count


def test_parallel_cuts_only_where_another_backend_is_involved():
    model = branching.inception(4, 2, 1)
    side = {layer.position: "b" for layer in model.layers if layer.name.startswith("side")}
    # Split, "a" has the stem, its own branches, and the join.
    for placement, wanted in [({}, "a"), (side, "aaab")]:
        jobs = []
        backends = [hooked(name, lambda layer, name=name, jobs=jobs: jobs.append(name)) for name in "ab"]
        session = ot.Session(model, backends=backends, placement=placement, executor="parallel")
        session.run([np.ones((1, 4, 4, 3), np.float32)])
        assert "".join(sorted(jobs)) == wanted
