import numpy as np
import pytest

from onert_train.backends.memory import REPLICA, SHARED
from onert_train.compiler.memory.plan import plan_memory
from onert_train.compiler.memory.planners import PLANNERS, Block, squeeze, weighted_interval_colouring
from onert_train.compiler.memory.verifier import PlanError, verify_plan
from onert_train.compiler.pipeline import compile
from onert_train.compiler.target import Target
from onert_train.training.spec import TrainingSpec
from tests.support import small_classifier


@pytest.mark.parametrize("planner", [*PLANNERS.values(), squeeze])
@pytest.mark.parametrize("seed", range(10))
def test_blocks_that_are_live_together_never_overlap(seed, planner):
    random = np.random.default_rng(seed)
    blocks = [Block(int(random.integers(0, 9)) * 64, *sorted(random.integers(0, 30, 2))) for _ in range(40)]
    offsets = planner(blocks)
    for moment in range(30):
        live = [(at, b.size) for at, b in zip(offsets, blocks, strict=True) if b.first <= moment <= b.last]
        cells = [cell for at, size in live for cell in range(at, at + size, 64)]
        assert len(cells) == len(set(cells))


def test_each_planner_has_its_own_rule():
    blocks = [Block(64, 0, 1), Block(64, 1, 2), Block(128, 2, 3)]
    assert [PLANNERS[name](blocks) for name in ("bump", "firstfit", "wic")] == [
        [0, 64, 128],
        [0, 64, 128],
        [0, 128, 0],
    ]


def test_squeezing_closes_the_gap_that_largest_first_leaves():
    blocks = [Block(72, 0, 1), Block(110, 0, 0), Block(72, 1, 2), Block(144, 2, 3)]
    ends = [
        max(at + x.size for at, x in zip(plan(blocks), blocks, strict=True))
        for plan in (PLANNERS["wic"], squeeze)
    ]
    assert ends == [254, 216]


def test_a_chain_needs_two_blocks():
    assert set(weighted_interval_colouring([Block(64, at, at + 1) for at in range(9)])) == {0, 64}


def planned(planner):
    options = Target.parse(["reference"])
    problem = TrainingSpec(small_classifier(), "mse", "all", options)
    graph = compile(problem.graph, problem.objective, options).lowered.graph
    plan = plan_memory(graph, planner)
    return graph, plan.places, {SHARED: plan.shared_bytes, REPLICA: plan.replica_bytes}


@pytest.mark.parametrize(
    "careless",
    [
        lambda block: block._replace(last=max(block.first, block.last - 1)),
        # Forgets that accumulators are carried from slice to slice.
        lambda block: block._replace(first=block.last - 8) if block.first == 0 and block.last > 30 else block,
    ],
)
def test_the_verifier_catches_lifetimes_that_are_too_short(careless):
    verify_plan(*planned(weighted_interval_colouring))
    with pytest.raises(PlanError, match="overwritten"):
        verify_plan(*planned(lambda blocks: weighted_interval_colouring(list(map(careless, blocks)))))


def test_the_verifier_catches_an_arena_that_is_too_small():
    graph, places, sizes = planned(weighted_interval_colouring)
    with pytest.raises(PlanError, match="outside"):
        verify_plan(graph, places, {**sizes, REPLICA: sizes[REPLICA] - 64})
