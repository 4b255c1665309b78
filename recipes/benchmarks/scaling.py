"""What a second thread gains, and what `fit` costs beyond its steps: python -m recipes.benchmarks.scaling"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter

import onert_train as ot

from . import ours
from .machine import processor
from .report import figure, table
from .turns import median_seconds
from .workloads import WORKLOADS, Workload

_LEAST_BATCH_FOR_THREADS = 8
# An epoch has as many batches as take about this long, within these bounds.
_EPOCH_SECONDS, _FEWEST_BATCHES, _MOST_BATCHES = 0.08, 4, 200


def threads_row(model: ot.Model, workload: Workload, seconds: float) -> dict[str, str]:
    batch = ours.random_samples(model, workload.batch)
    single, double, twin = (
        partial(ours.trainer_for(model, workload, threads=count).step, *batch) for count in (1, 2, 1)
    )
    with ThreadPoolExecutor(1) as pool:

        def side_by_side() -> None:
            # Two trainers that share nothing show what the machine's second core can give at all.
            other = pool.submit(twin)
            single()
            other.result()

        double()
        side_by_side()
        one, two, both = median_seconds([single, double, side_by_side], seconds)
    return {
        "Workload": f"`{workload.name}`",
        "Batch": str(workload.batch),
        "One thread, ms": figure(1e3 * one),
        "Two threads, ms": figure(1e3 * two),
        "Speed-up": f"{one / two:.2f}x",
        "Two separate trainers": f"{2 * one / both:.2f}x",
    }


def fit_row(model: ot.Model, workload: Workload, seconds: float) -> dict[str, str]:
    trainer, size = ours.trainer_for(model, workload, threads=2), workload.batch
    batch = ours.random_samples(model, size)
    trainer.step(*batch)
    started = perf_counter()
    trainer.step(*batch)
    count = min(max(round(_EPOCH_SECONDS / (perf_counter() - started)), _FEWEST_BATCHES), _MOST_BATCHES)
    x, y = ours.random_samples(model, count * size)
    ready = [(x[at : at + size], y[at : at + size]) for at in range(0, len(x), size)]
    stepped, fitted = median_seconds(
        [lambda: [trainer.step(*each) for each in ready], partial(trainer.fit, x, y, progress=False)], seconds
    )
    return {
        "Workload": f"`{workload.name}`",
        "Batches": str(count),
        "Steps, ms": figure(1e3 * stepped),
        "`fit`, ms": figure(1e3 * fitted),
        "Extra": f"{fitted / stepped - 1:+.1%}",
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.benchmarks.scaling", description=__doc__)
    ours.add_arguments(parser)
    parser.add_argument("--seconds", type=float, default=4, help="for each row (default: %(default)s)")
    options = parser.parse_args(arguments)
    workloads = [WORKLOADS[name] for name in options.workloads]
    with ours.model_files(options.models, {workload.model for workload in workloads}) as files:
        loaded = [(ot.load(files[workload.model]), workload) for workload in workloads]
        print(f"{processor()}. Each pair takes turns in one process, and the figures are medians.")
        if rows := [
            threads_row(model, workload, options.seconds)
            for model, workload in loaded
            if workload.batch >= _LEAST_BATCH_FOR_THREADS and any("CONV" in x.kind for x in model.layers)
        ]:
            print(f"\n### A step on two threads and on one\n\n{table(rows)}", flush=True)
        rows = [fit_row(model, workload, options.seconds) for model, workload in loaded]
        print(f"\n### A shuffled epoch, and as many steps on ready batches, on two threads\n\n{table(rows)}")


if __name__ == "__main__":
    main()
