"""Measures whole runs of `onert-train`: the cache of frozen layers, and what ten times the data costs.

python -m recipes.benchmarks.finetuning mobilenet_v2.tflite resnet8.tflite

The first model's head trains alone. The second takes 32 x 32 colour images. Needs Pillow.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

import onert_train as ot

CLASSES, COLUMNS = 4, 42
# The peak that the system reports for a child starts at its parent's size, so the child reads its own.
_COMMAND = (
    "import sys; from onert_train.cli import main; status = main(); "
    "print(open('/proc/self/status').read()); sys.exit(status)"
)


def run(*words: object) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MiB."""
    started = perf_counter()
    done = subprocess.run([sys.executable, "-c", _COMMAND, *map(str, words)], capture_output=True, text=True)
    if done.returncode or not (peak := re.search(r"VmHWM:\s*(\d+)", done.stdout)):
        sys.exit(done.stderr)
    return perf_counter() - started, int(peak[1]) / 1024


def write_arrays(path: Path, count: int, shape: tuple[int, ...] = (32, 32, 3)) -> Path:
    random = np.random.default_rng(0)
    path = path.with_suffix(".npz")
    np.savez(path, x=random.integers(0, 256, (count, *shape), np.uint8), y=np.arange(count) % CLASSES)
    return path


def write_photos(folder: Path, count: int) -> Path:
    from PIL import Image

    random = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"class {number % CLASSES}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (48, 64, 3), np.uint8)).save(path, compress_level=1)
    return folder


def write_table(path: Path, count: int) -> Path:
    rows = np.c_[np.arange(count) % CLASSES, np.random.default_rng(0).random((count, COLUMNS))]
    np.savetxt(path := path.with_suffix(".csv"), rows, fmt="%.6g", delimiter=",")
    return path


def cache(model: Path, folder: Path, samples: int) -> None:
    data = write_arrays(folder / "photos", samples, ot.load(model).input_types[0].shape[1:])
    flags = "--scale", "1/255", "--new-head", "--trainable", "new", "--epochs", 5, "--log", folder / "log"
    run(model, "--data", data, *flags)
    first, *later = (json.loads(line)["seconds"] for line in (folder / "log").read_text().splitlines())
    print(
        f"{model.stem}, head only, {samples:,} images: the first epoch takes {first:.2f} s, and the slowest"
    )
    print(f"later one {max(later) * 1000:.1f} ms, which is {first / max(later):,.0f} times as fast\n")


def growth(images: Path, folder: Path, samples: int) -> None:
    builder, dense = ot.Builder(), folder / "dense.tflite"
    hidden = builder.dense(builder.input([1, COLUMNS]), 64, activation="relu")
    model = builder.finish(builder.dense(hidden, CLASSES, activation="softmax"))
    ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD()).export(dense)
    cases: list[tuple[str, Callable[[Path, int], Path], int, tuple[object, ...]]] = [
        ("CSV", write_table, 25 * samples, (dense, "--label-column", 0)),
        ("PNG folder", write_photos, samples, (images, "--new-head")),
        ("PNG folder, head only", write_photos, samples, (images, "--new-head", "--trainable", "new")),
        (".npz", write_arrays, samples, (images, "--new-head")),
    ]
    print("| Data | Samples | Seconds | Peak MiB | With ten times as many: seconds | Peak MiB |")
    print("| --- " * 6 + "|")
    for at, (name, write, count, flags) in enumerate(cases):
        runs = [run(*flags, "--data", write(folder / f"{at}-{n}", n)) for n in (count, 10 * count)]
        cells = " | ".join(f"{seconds:.1f} | {peak:.0f}" for seconds, peak in runs)
        print(f"| {name} | {count:,} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backbone", type=Path)
    parser.add_argument("small", type=Path)
    parser.add_argument("--samples", type=int, default=2000)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        cache(arguments.backbone, Path(folder), arguments.samples // 4)
        growth(arguments.small, Path(folder), arguments.samples)


if __name__ == "__main__":
    main()
