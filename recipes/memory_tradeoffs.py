"""Measures what each way of saving memory that changes the numbers gains, and what it costs in accuracy.

python recipes/memory_tradeoffs.py
python recipes/memory_tradeoffs.py classifier.tflite --data folder --scale 1/255 --samples 4000
"""

from __future__ import annotations

import argparse
import sys
from fractions import Fraction
from math import ceil
from statistics import mean
from typing import NamedTuple

import numpy as np

import onert_train as ot
from onert_train import demo
from onert_train.data import Dataset, load_data

KIB = 2**10
COLUMNS = ("Choice", "Accuracy, %", "Range", "Plan, KiB", "Activations", "Optimizer state", "Step, ms")


class Choice(NamedTuple):
    title: str
    saved_activations: str = "float32"
    state_bits: int = 32
    trainable: tuple[str | int, ...] = ("all",)


class Run(NamedTuple):
    accuracy: float
    step_seconds: float
    sizes: tuple[int, ...]  # In bytes: the whole plan, the activations and the optimizer state.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", help="a classifier; the bundled demo by default")
    parser.add_argument("--data", help="an .npz, .npy or IDX file, or a folder of .npy or IDX files")
    parser.add_argument("--scale", type=Fraction, default=1, help="multiplies the inputs, such as 1/255")
    parser.add_argument("--samples", type=int, default=4000, help="the most to train on, and to test on")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=2e-3, help="at the start; it falls to zero")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if (arguments.model is None) != (arguments.data is None):
        parser.error("name both a model and --data, or neither for the demo")
    if min(arguments.samples, arguments.epochs, arguments.seeds, arguments.batch_size) < 1:
        parser.error("--samples, --epochs, --seeds and --batch-size must be at least 1")
    if arguments.model is None:
        arguments.model, arguments.data, arguments.scale = demo.MODEL, demo.DATA, Fraction(1, 255)
    return arguments


def choices(model: ot.Model) -> list[Choice]:
    weights = (weight for weight in ot.list_weights(model) if weight.frozen_because is None)
    head = max((layer.position for weight in weights for layer in weight.layers), default=0)
    last = f"last:{max(len(model.layers) // 2, len(model.layers) - head)}"
    return [
        Choice("Everything in float32"),
        Choice("bfloat16 activations", "bfloat16"),
        Choice("float16 activations", "float16"),
        Choice("8-bit state", state_bits=8),
        Choice("bfloat16 and 8-bit state", "bfloat16", 8),
        Choice("Biases and head", trainable=("biases", head)),
        Choice(f"`{last}`", trainable=(last,)),
    ]


def make_trainer(
    model: ot.Model, train: Dataset, choice: Choice, seed: int, arguments: argparse.Namespace
) -> ot.Trainer:
    steps = arguments.epochs * ceil(train.size / arguments.batch_size)
    rate = ot.optimizers.cosine_decay(arguments.learning_rate, steps)
    return ot.Trainer(
        model,
        loss=[each.name for each in ot.infer_losses(model, train.y)],
        optimizer=ot.optimizers.Adam(rate, state_bits=choice.state_bits),
        saved_activations=choice.saved_activations,
        trainable=choice.trainable,
        batch_size=arguments.batch_size,
        seed=seed,
        threads=arguments.threads,
    )


def accuracy(trainer: ot.Trainer, test: Dataset) -> float:
    scores = trainer.evaluate(test.x, test.y)
    if "accuracy" not in scores:
        raise ot.Error("there is no accuracy to compare; give a classifier with one output, and its labels")
    return 100 * scores["accuracy"]


def run(trainer: ot.Trainer, train: Dataset, test: Dataset, arguments: argparse.Namespace) -> Run:
    seconds = trainer.fit(train.x, train.y, epochs=arguments.epochs, progress=False)["seconds"]
    kinds = trainer.plan.bytes_by_kind
    sizes = trainer.plan.peak_bytes, kinds["activations and scratch"], kinds["optimizer state"]
    return Run(accuracy(trainer, test), min(seconds) / ceil(train.size / arguments.batch_size), sizes)


def row(choice: Choice, runs: list[Run]) -> tuple[str, ...]:
    scores = [each.accuracy for each in runs]
    return (
        choice.title,
        f"{mean(scores):.1f}",
        f"{min(scores):.1f} to {max(scores):.1f}",
        *(f"{ceil(size / KIB):,}" for size in runs[0].sizes),
        f"{1000 * min(each.step_seconds for each in runs):.2f}",
    )


def main() -> None:
    arguments = parse_arguments()
    model = ot.load(arguments.model)
    train, test = load_data(arguments.data, model, scale=float(arguments.scale))
    if test is None:
        train, test = train.split(0.2)
    random = np.random.default_rng(0)
    train, test = (
        each.subset(np.sort(random.permutation(each.size)[: arguments.samples])) for each in (train, test)
    )
    runs: dict[Choice, list[Run]] = {choice: [] for choice in choices(model)}
    before = accuracy(make_trainer(model, train, next(iter(runs)), 0, arguments), test)
    print(f"{train.size:,} samples to train on and {test.size:,} held out. Before training: {before:.1f}%\n")
    # The choices take turns, so that a drift in the machine's speed reaches them all.
    for seed in range(arguments.seeds):
        print(f"Seed {seed + 1} of {arguments.seeds}", file=sys.stderr)
        for choice, results in runs.items():
            results.append(run(make_trainer(model, train, choice, seed, arguments), train, test, arguments))
    rule = ("---", *["---:"] * (len(COLUMNS) - 1))
    for cells in (COLUMNS, rule, *(row(choice, results) for choice, results in runs.items())):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    try:
        main()
    except ot.Error as error:
        sys.exit(f"error: {error}")
