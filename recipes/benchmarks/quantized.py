"""Times quantized files' forward pass beside LiteRT with XNNPACK: python -m recipes.benchmarks.quantized FILE..."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import onert_train as ot
from onert_train.ir import Array

from .machine import processor
from .report import figure, table
from .turns import median_seconds


def litert(path: Path, threads: int, batch: int) -> tuple[Array, Callable[[], Array]]:
    """Returns random samples in the file's own type, and the function that gives LiteRT's first output for them."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    (given,), result = interpreter.get_input_details(), interpreter.get_output_details()[0]
    rng, shape = np.random.default_rng(0), (batch * given["shape"][0], *given["shape"][1:])
    if given["dtype"] == np.float32:
        x = rng.uniform(-1, 1, shape).astype(np.float32)
    else:
        x = rng.integers(0, 256, shape).astype(given["dtype"])

    scale, zero_point = result["quantization"]

    def invoke(samples: Array) -> Array:
        interpreter.set_tensor(given["index"], samples)
        interpreter.invoke()
        stored = np.asarray(interpreter.get_tensor(result["index"]), np.float32)
        return np.asarray((stored - zero_point) * (scale or 1))

    # Many files fix their batch size in a reshape. Sample by sample, the activations also stay in the cache.
    return x, lambda: np.concatenate([invoke(each) for each in np.split(x, batch)])


def row(path: Path, threads: int, batch: int, seconds: float) -> dict[str, str]:
    x, theirs = litert(path, threads, batch)
    ours = partial(ot.Session(ot.load(path), threads=threads).run, [x])
    difference = np.abs(ours()[0] - theirs()).max()
    our_time, their_time = median_seconds([ours, theirs], seconds)
    return {
        "File": f"`{path.name}`",
        "Threads": str(threads),
        "Batch": str(batch),
        "onert_train, ms": figure(1e3 * our_time),
        "LiteRT, ms": figure(1e3 * their_time),
        "Time over LiteRT's": f"{our_time / their_time:.2f}x",
        "Largest difference": f"{difference:.3g}",
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.benchmarks.quantized", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a .tflite with one input")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--seconds", type=float, default=2, help="for each row")
    options = parser.parse_args(arguments)
    cases = product(options.files, options.threads, options.batches)
    print(processor(), table([row(*case, options.seconds) for case in cases]), sep="\n\n")


if __name__ == "__main__":
    main()
