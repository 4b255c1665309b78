"""Times a whole job, from a folder of photos to the exported file, beside the same recipe in PyTorch."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image

from .frameworks import OURS, ROOT, environment, thread_variables
from .network import Array, save_network
from .report import figure, table

RECIPES = {"The defaults": (), "Flips and crops, 10 epochs": ("--augment=flip,crop", "--epochs=10")}


def labelled(folder: Path) -> tuple[list[Path], list[int]]:
    classes = sorted(each for each in folder.iterdir() if each.is_dir())
    paths = [path for each in classes for path in sorted(each.iterdir())]
    return paths, [classes.index(path.parent) for path in paths]


def pixels(path: Path, shape: Sequence[int]) -> Array:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def scaled(x: Any) -> Any:
    """Scales pixels as MobileNets want them."""
    return x / 127.5 - 1


def _accuracy(export: Path, folder: Path, shape: Sequence[int]) -> str:
    # The peer imports this module, and must not pay for ours.
    from onert_train import load
    from onert_train.cli.commands.stock import open_runtime

    run, (paths, labels) = open_runtime(export, load(export), None, export.parent).run, labelled(folder)
    answers = [run([scaled(pixels(path, shape)[None].astype(np.float32))])[0].argmax() for path in paths]
    return f"{np.equal(answers, labels).mean():.1%}"


def _timed(threads: int, module: str, *words: object) -> tuple[float, str]:
    command, started = [sys.executable, "-m", module, *map(str, words)], perf_counter()
    done = subprocess.run(
        command, cwd=ROOT, env=environment(**thread_variables(threads)), capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"error: {module} ended with status {done.returncode}:\n{done.stderr}")
    return perf_counter() - started, done.stdout


def _rows(model: Path, photos: Path, threads: int, scratch: Path) -> Iterator[dict[str, str]]:
    from .describe import describe

    network, weights = describe(model)
    save_network(scratch, network, weights)
    train, ours, theirs = photos / "train", scratch / "tuned.tflite", scratch / "tuned.onnx"
    for name, flags in RECIPES.items():
        ours.unlink(missing_ok=True)
        words = f"--data={train}", "--new-head", f"--export={ours}", f"--threads={threads}", *flags
        seconds, printed = _timed(threads, OURS, model, *words)
        rate, epochs = re.findall(r"learning rate ([\d.e-]+)", printed)[0], printed.count("\nepoch ")
        peer = f"{__package__}.runners.photos_pytorch"
        peer_seconds, _ = _timed(threads, peer, scratch, train, theirs, rate, epochs, threads, *flags[:1])
        yield {
            "Recipe": name,
            "Epochs": str(epochs),
            f"{OURS}, s": figure(seconds),
            "PyTorch, s": f"{figure(peer_seconds)} ({peer_seconds / seconds:.2f}x)",
            "Our accuracy": _accuracy(ours, photos / "test", network.input_shape),
            "PyTorch's": _accuracy(theirs, photos / "test", network.input_shape),
        }


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m recipes.benchmarks.photos", description=__doc__)
    parser.add_argument(
        "model", type=Path, help="a float32 MobileNet as .tflite, with its scaling in its metadata"
    )
    parser.add_argument("photos", type=Path, help="holds train/ and test/, each with a folder for each class")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    options = parser.parse_args(arguments)
    with TemporaryDirectory() as scratch:
        rows = _rows(options.model.absolute(), options.photos.absolute(), options.threads, Path(scratch))
        print(table(list(rows)))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
