"""Reports each kind of kernel's share of a training step, and its speed beside the machine's peaks."""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

import onert_train as ot
from onert_train.observers import Event, Observer

from .architectures import write_model
from .machine import Peaks, measure_peaks, processor
from .network import BenchmarkError
from .workloads import LEARNING_RATE, WORKLOADS, Workload

MIN_SHARE = 0.01


@dataclass
class Cost:
    seconds: float = 0
    flops: int = 0
    bytes: int = 0


class KernelClock(Observer):
    """Keeps, for each kernel call of a step, its shortest time over the steps."""

    def __init__(self) -> None:
        self._steps: list[list[float]] = []
        self._events: list[Event] = []
        self._start = 0.0

    def before_run(self, kind: str, inputs: list[ot.ir.Array]) -> None:
        self._steps.append([])
        self._events.clear()

    def before_layer(self, event: Event) -> None:
        self._start = perf_counter()

    def after_layer(self, event: Event) -> None:
        self._steps[-1].append(perf_counter() - self._start)
        self._events.append(event)

    def costs(self) -> dict[str, Cost]:
        # The first step also packs frozen weights.
        times = np.min(self._steps[1:], axis=0)
        costs: dict[str, Cost] = defaultdict(Cost)
        for event, seconds in zip(self._events, times, strict=True):
            cost = costs["+".join(event.operations)]
            cost.seconds += seconds
            cost.flops += 2 * event.multiply_adds
            cost.bytes += sum(x.nbytes for x in (*event.inputs, *event.outputs))
        return costs


def measure(workload: Workload, path: Path, seconds: float) -> dict[str, Cost]:
    model, clock = ot.load(path), KernelClock()
    trainer = ot.Trainer(
        model,
        loss=workload.loss,
        optimizer=ot.optimizers.Adam(LEARNING_RATE),
        batch_size=workload.batch,
        trainable=f"last:{workload.last}" if workload.last else "all",
        threads=1,
        sequence_limit=1,
        observers=[clock],
    )
    image, scores = model.graph.types((*model.graph.inputs, *model.graph.outputs))
    rng, classes = np.random.default_rng(0), scores.shape[-1]
    x = rng.random((workload.batch, *image.shape[1:]), np.float32)
    y = np.eye(classes, dtype=np.float32)[rng.integers(classes, size=len(x))]
    steps, end = 0, perf_counter() + seconds
    while steps < 3 or perf_counter() < end:
        trainer.step(x, y)
        steps += 1
    return clock.costs()


def table(costs: dict[str, Cost], peaks: Peaks) -> Iterator[str]:
    total = sum(cost.seconds for cost in costs.values())
    yield "| Kernel | ms | Share | GFLOP/s | Of the peak | GB/s | Of the cache's |"
    yield "| --- | ---: | ---: | ---: | ---: | ---: | ---: |"
    rest = 0.0
    for name, cost in sorted(costs.items(), key=lambda item: -item[1].seconds):
        if cost.seconds < MIN_SHARE * total:
            rest += cost.seconds
            continue
        gflops, gbs = 1e-9 * cost.flops / cost.seconds, 1e-9 * cost.bytes / cost.seconds
        arithmetic = f"{gflops:.1f} | {gflops / peaks.gflops:.0%}" if gflops else " | "
        traffic = f"{gbs:.1f} | {gbs / peaks.cache_gbs:.0%}"
        yield f"| {name} | {1e3 * cost.seconds:.3f} | {cost.seconds / total:.0%} | {arithmetic} | {traffic} |"
    yield f"| Others | {1e3 * rest:.3f} | {rest / total:.0%} | | | | |"
    gflops = 1e-9 * sum(cost.flops for cost in costs.values()) / total
    yield f"| All | {1e3 * total:.3f} | 100% | {gflops:.1f} | {gflops / peaks.gflops:.0%} | | |"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m recipes.benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, metavar="FOLDER", help="holds mlp.tflite and the rest (default: build them)")
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), help="default: all")
    add("--seconds", type=float, default=1.0, help="of steps for each workload (default: %(default)s)")
    options = parser.parse_args(arguments)
    with TemporaryDirectory() as scratch:
        try:
            peaks = measure_peaks()
        except BenchmarkError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        print(
            f"{processor()}, one thread. Peaks: {peaks.gflops:.0f} GFLOP/s; {peaks.cache_gbs:.0f} GB/s on 4 MiB "
            f"(the cache) and {peaks.memory_gbs:.0f} GB/s on 256 MiB (memory).\n\n"
            "A kernel's bytes are those of its inputs and outputs. Its time includes the call from Python."
        )
        for workload in map(WORKLOADS.__getitem__, options.workloads):
            path = (options.models or Path(scratch)) / f"{workload.model}.tflite"
            if not options.models:
                write_model(workload.model, path)
            try:
                costs = measure(workload, path, options.seconds)
            except ot.Error as error:
                print(f"error: {error}", file=sys.stderr)
                return 1
            print(f"\n### `{workload.name}`, batch {workload.batch}\n", *table(costs, peaks), sep="\n")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
