"""The scheduler as a pure function: cases worked out by hand, and properties of random graphs."""

import numpy as np
import pytest

from onert_train.compiler.lowering.scheduler import Edge, Machine, Task, earliest_finish, predict, ranks


def machine(per_byte=0.0, **settings):
    return Machine(lambda source, destination, nbytes: per_byte * nbytes, "a", **settings)


def task(times, *producers, results=()):
    return Task(times, tuple(Edge(producer, 1) for producer in producers), results)


def diamond(branch):
    ends = {"a": 1, "b": 2}
    return [task(ends), task(branch, 0), task(branch, 0), task(ends, 1, 2)]


def test_ranks():
    tasks = [task({"a": 2, "b": 6}), task({"a": 5, "b": 5}, 0), task({"a": 7}, 0)]
    # Mean 4 times deviation 2; then the larger of 5 and 7, and a transfer of 10 in half of the cases.
    assert ranks(tasks, machine(10)) == [8 + 7 + 5, 5, 7]


def test_without_parallelism_each_task_weighs_transfer_plus_run_time():
    tasks = [task({"a": 1, "b": 9}), task({"a": 20, "b": 5}, 0), task({"a": 3, "b": 6}, 1)]
    assert earliest_finish(tasks, machine(2)) == (("a", "b", "a"), 1 + 2 + 5 + 2 + 3)
    assert earliest_finish(tasks, machine(4)) == (("a", "b", "b"), 1 + 4 + 5 + 6)
    assert earliest_finish(tasks, machine(2, handover=14)) == (("a", "a", "a"), 24)


def test_the_models_inputs_and_outputs_lie_on_the_host():
    tasks = [task({"a": 10, "b": 1}, None, results=(2,))]
    assert earliest_finish(tasks, machine(2, handover=99)) == (("b",), 2 + 1 + 4)
    assert earliest_finish(tasks, machine(4)) == (("a",), 10)


def test_branches_are_split_only_where_that_pays():
    tasks = diamond({"a": 10, "b": 11})
    assert earliest_finish(tasks, machine(1, parallel=True)) == (("a", "a", "b", "a"), 1 + 1 + 11 + 1 + 1)
    assert earliest_finish(tasks, machine(10, parallel=True)) == (("a",) * 4, 22)
    assert earliest_finish(tasks, machine(1)) == (("a",) * 4, 22)


@pytest.mark.parametrize(("length", "end"), [(10, 30), (11, 41)])
def test_a_task_fills_a_gap_only_if_it_fits(length, end):
    tasks = [task({"b": 10}), task({"a": 20}, 0), task({"a": length})]
    assert earliest_finish(tasks, machine(parallel=True)).time == end


def test_a_chain_is_followed_ahead_of_a_higher_rank():
    tasks = [task({"a": 2}), task({"a": 2}, 0), task({"a": 2.5, "b": 4.5})]
    assert ranks(tasks, machine()) == [4, 2, 3.5]
    # By rank alone task 2 would follow task 0 on a, ending at 4.5 too, and delay task 1 to 6.5.
    assert earliest_finish(tasks, machine(parallel=True)) == (("a", "a", "b"), 4.5)


def random_tasks(seed):
    random, tasks = np.random.default_rng(seed), []
    for index in range(random.integers(1, 25)):
        supported = random.permutation(list("abc"))[: random.integers(1, 4)]
        producers = random.integers(0, index, random.integers(0, 4)).tolist() if index else []
        tasks.append(task({str(name): int(random.integers(0, 50)) for name in supported}, *producers))
    return tasks


@pytest.mark.parametrize("parallel", [False, True])
def test_any_schedule_is_supported_and_possible(parallel):
    for tasks in map(random_tasks, range(100)):
        backends, time = earliest_finish(tasks, machine(3, parallel=parallel))
        load, path, transfers = dict.fromkeys("abc", 0), [], 0
        for each, backend in zip(tasks, backends, strict=True):
            assert backend in each.times
            delays = [(at, 3 * (backends[at] != backend)) for at, _ in each.inputs]
            path.append(max((path[at] + delay for at, delay in delays), default=0) + each.times[backend])
            load[backend] += each.times[backend]
            transfers += sum(delay for _, delay in delays)
        in_turn = sum(load.values()) + transfers
        assert max(*path, *load.values()) <= time <= in_turn
        assert predict(tasks, machine(3), backends) == in_turn


@pytest.mark.parametrize("parallel", [False, True])
def test_nothing_leaves_the_host_when_transfers_are_dear(parallel):
    for tasks in map(random_tasks, range(30)):
        tasks = [Task({"a": 50} | dict(each.times), each.inputs or (Edge(None, 1),)) for each in tasks]
        assert set(earliest_finish(tasks, machine(1e6, parallel=parallel)).backends) == {"a"}
