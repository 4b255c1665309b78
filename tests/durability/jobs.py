"""Whole runs of the command line, each in a child process that can be killed or made to fail."""

import contextlib
import io
import os
import sys
import traceback
from pathlib import Path

import numpy as np

from onert_train.cli import main
from tests.formats.onnx import files
from tests.formats.onnx.files import node, normal
from tests.formats.test_quantized_tflite import network
from tests.training.test_cache import backbone

CRASHED = 99


def with_dropout_and_batch_norm(path):
    nodes = [
        node("Conv", "x k", "c"),
        node("BatchNormalization", "c scale offset mean variance", "n"),
        node("Relu", "n", "r"),
        node("Flatten", "r", "f"),
        node("Dropout", "f ratio", "d"),
        node("Gemm", "d w", "y"),
    ]
    ones, zeros = np.ones(4, "float32"), np.zeros(4, "float32")
    weights = {"k": normal(4, 3, 3, 3) / 4, "w": normal(144, 3) / 8, "ratio": np.float32(0.3)}
    weights |= {"scale": ones, "offset": zeros, "mean": zeros, "variance": ones}
    files.save(path, files.graph(nodes, {"x": ("n", 3, 8, 8)}, {"y": ("n", 3)}, **weights))


# Between them they have every kind of state: the model, its maker, the shape of a sample, and flags.
JOBS = {
    "dropout, statistics, augmentation, a schedule and accumulation": (
        "model.onnx",
        with_dropout_and_batch_norm,
        (3, 8, 8),
        "--batch-norm update --augment flip,brightness --lr-schedule cosine --warmup 2 --accumulate 3",
    ),
    "frozen layers and early stopping": (
        "model.tflite",
        lambda path: backbone().source.export({}, path),
        (16, 16, 3),
        "--trainable last:4 --patience 1 --learning-rate 0.3",
    ),
    "int8 with moving ranges": (
        "model.tflite",
        lambda path: network("int8").save(path),
        (6, 6, 2),
        "--optimizer sgd",
    ),
}


class Job:
    def __init__(self, name, folder, samples=60, epochs=4):
        model, write, shape, flags = JOBS[name]
        folder.mkdir()
        write(folder / model)
        random = np.random.default_rng(0)
        np.savez(
            folder / "data.npz",
            x=random.random((samples, *shape), "float32"),
            y=random.integers(0, 3, samples),
        )
        self.out = folder / "out"
        self.export = self.out / f"tuned{Path(model).suffix}"
        words = [
            folder / model,
            "--data",
            folder / "data.npz",
            "--epochs",
            epochs,
            "--batch-size",
            8,
            *flags.split(),
        ]
        words += ["--checkpoint", self.out / "run.ckpt", "--checkpoint-every", 5, "--resume", "--force"]
        self._words = list(map(str, [*words, "--export", self.export, "--log", self.out / "log"]))

    def clear(self):
        import shutil

        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()

    def run(self):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return main(self._words)

    def start(self, prepare=lambda: None):
        """The child's process number. It ends with the command's status, or with CRASHED after a traceback."""
        sys.stdout.flush()
        if child := os.fork():
            return child
        status = CRASHED
        try:
            prepare()
            status = self.run()
        except SystemExit as stop:
            status = stop.code
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
