"""Executors and the scheduler on a branching model: python -m recipes.benchmarks.branching"""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import onert_train as ot
from onert_train.backends.native import NativeBackend
from onert_train.training.scheduling import measure, schedule
from onert_train.training.scheduling.timing import time_side_by_side

CLASSES = 10
LOSS = "sparse_categorical_crossentropy"


class Twin(NativeBackend):
    """The native kernels under another name, and so with a worker of their own."""

    name = "twin"


class Row(NamedTuple):
    title: str
    backends: Sequence[Any]
    executor: str
    threads: int
    placement: Mapping[Any, str]


def inception(size: int, width: int, blocks: int) -> ot.Model:
    """Blocks of four branches. The two whose layers are named `side...` hold about half of the work."""
    b = ot.Builder(seed=0)
    conv = partial(b.conv2d, activation="relu")
    x = conv(b.input([1, size, size, 3]), 4 * width, 3)
    for block in range(blocks):
        wide = conv(conv(x, width // 2, 1, name=f"side{block}_a"), width, 5, name=f"side{block}_b")
        point = conv(x, width, 1, name=f"side{block}_c")
        narrow = conv(conv(x, width, 1), width, 3)
        pooled = conv(b.max_pool(x, 3, stride=1, padding="same"), width, 1)
        x = b.concat([wide, point, narrow, pooled])
    return b.finish(b.dense(x.mean([1, 2]), CLASSES, activation="softmax"))


def rows(
    model: ot.Model, backends: Sequence[str], threads: int, task: dict[str, Any], folder: Path
) -> Iterator[Row]:
    def scheduled(among: Sequence[Any], executor: str, threads: int) -> Row:
        path = folder / f"exec_time-{threads}.json"
        settings = {"backends": among, "executor": executor, "threads": threads, **task}
        measure(model, path, **settings)
        return Row("Scheduler", among, executor, threads, schedule(model, path, **settings))

    def split(first: str, second: str) -> dict[int, str]:
        return {layer.position: second if layer.name.startswith("side") else first for layer in model.layers}

    for backend in backends:
        yield Row("Single backend", [backend], "linear", threads, {})
    yield scheduled(backends, "linear", threads)
    ends = backends[0], backends[-1]
    for executor in ("linear", "dataflow", "parallel"):
        yield Row("Split by branch", ends, executor, threads, split(*ends))
    # Parallel can win only if no backend takes all the cores, and xla cannot be held to one.
    twins = "native", Twin()
    yield Row("Single backend", ["native"], "linear", 1, {})
    for executor in ("linear", "parallel"):
        yield Row("Split by branch", twins, executor, 1, split("native", Twin.name))
    yield scheduled(twins, "parallel", 1)


def prepare(model: ot.Model, row: Row, batch_size: int, training: bool) -> Callable[[], Any]:
    """Returns a function that runs one batch, and returns the outputs or the loss."""
    random = np.random.default_rng(0)
    x = random.random((batch_size, *model.graph.types(model.graph.inputs)[0].shape[1:]), np.float32)
    runtime = row._asdict()
    del runtime["title"]
    if not training:
        return partial(ot.Session(model, **runtime).run, [x])
    trainer = ot.Trainer(model, loss=LOSS, optimizer=ot.optimizers.Adam(), batch_size=batch_size, **runtime)
    return partial(trainer.step, x, random.integers(0, CLASSES, batch_size))


def table(model: ot.Model, args: argparse.Namespace, training: bool) -> str:
    task = {"loss": LOSS if training else None, "batch_size": args.batch_size}
    with TemporaryDirectory() as folder:
        listed = list(rows(model, args.backends, args.threads, task, Path(folder)))
    runners = [prepare(model, row, args.batch_size, training) for row in listed]
    # In training, the second loss shows that the updates agree too.
    results = [[run(), run()] for run in runners]
    for row, result in zip(listed, results, strict=True):
        np.testing.assert_allclose(result, results[0], rtol=1e-3, atol=1e-5, err_msg=str(row))
    times = time_side_by_side(runners, args.rounds)
    singles = [(row.threads, time) for row, time in zip(listed, times, strict=True) if not row.placement]
    lines = [
        f"{'A training step' if training else 'Inference'}, batch {args.batch_size}:\n",
        "| Placement | Layers | Executor | Threads | ms | Against the best single backend with those threads |",
        "| --- | --- | --- | ---: | ---: | ---: |",
    ]
    for row, time in zip(listed, times, strict=True):
        best = min(single for threads, single in singles if threads == row.threads)
        counts = Counter(row.placement.get(layer.position, row.backends[0]) for layer in model.layers)
        layers = ", ".join(f"{count} on {name}" for name, count in sorted(counts.items()))
        cells = row.title, layers, row.executor, row.threads, f"{time / 1000:.2f}", f"{time / best:.2f}x"
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--backends",
        nargs="+",
        default=["native", "reference", "xla"],
        help="the split is between the first and the last",
    )
    parser.add_argument("--threads", type=int, default=2, help="of the native backend")
    parser.add_argument("--batch-size", type=int, default=4, help="samples in a call")
    parser.add_argument("--size", type=int, default=20, help="of the image")
    parser.add_argument("--width", type=int, default=48, help="channels of a branch")
    parser.add_argument("--blocks", type=int, default=1, help="of four branches each")
    parser.add_argument("--rounds", type=int, default=30, help="turns that each row gets")
    args = parser.parse_args(argv)
    model = inception(args.size, args.width, args.blocks)
    for training in (False, True):
        print(table(model, args, training), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
