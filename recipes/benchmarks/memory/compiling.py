"""How the processor time to make a trainer grows with the graph. It also runs alone, with `python -m`."""

from __future__ import annotations

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from time import process_time
from typing import NamedTuple

import onert_train as ot
from onert_train.compiler.memory.footprint import ACTIVATIONS

from ..report import figure, table

_OPERATIONS_IN_BLOCK, _SIZE, _WIDTH, _BATCH = 4, 8, 16, 2
# Less than one sample's activations, so that the planner must recompute.
_ACTIVATIONS_ALLOWED = 0.25


class Compilation(NamedTuple):
    operations: int
    seconds: float
    tight_budget: int
    choices: tuple[str, ...]


def chain(operations: int) -> ot.Model:
    net = ot.Builder(seed=0)
    x = net.input([1, _SIZE, _SIZE, _WIDTH])
    for _ in range(operations // _OPERATIONS_IN_BLOCK):
        x = x + net.conv2d(x, _WIDTH, 1, activation="relu")
    return net.finish(x)


def compile_chain(operations: int, threads: int, budget: int | None) -> Compilation:
    def compiled(model: ot.Model, budget: int | None) -> ot.Trainer:
        adam = ot.optimizers.Adam()
        return ot.Trainer(
            model, loss="mse", optimizer=adam, batch_size=_BATCH, threads=threads, memory_budget=budget
        )

    compiled(chain(_OPERATIONS_IN_BLOCK), None)  # Imports what a first compilation needs.
    model = chain(operations)
    started = process_time()
    plan = compiled(model, budget).plan
    seconds = process_time() - started
    tight = plan.peak_bytes - int((1 - _ACTIVATIONS_ALLOWED) * plan.bytes_by_kind[ACTIVATIONS])
    return Compilation(len(model.graph.operations), seconds, tight, plan.choices)


def growth(threads: int, sizes: tuple[int, int] = (500, 5000)) -> str:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        free = [pool.submit(compile_chain, size, threads, None).result() for size in sizes]
        tight = [
            pool.submit(compile_chain, size, threads, each.tight_budget).result()
            for size, each in zip(sizes, free, strict=True)
        ]
    rows = [
        {
            "Budget": name,
            **{f"{each.operations:,} operations, s": figure(each.seconds) for each in (small, large)},
            "Ratio": f"{large.seconds / small.seconds:.1f}",
        }
        for name, (small, large) in (
            ("none", free),
            (f"for {_ACTIVATIONS_ALLOWED:.0%} of the activations", tight),
        )
    ]
    choices = "; ".join(tight[-1].choices)
    return f"### Compiling a chain of residual blocks\n\n{table(rows)}\n\nTo fit the longer chain: {choices}."


if __name__ == "__main__":
    print(growth(threads=2))
