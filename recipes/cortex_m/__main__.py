"""Trains a classifier on an emulated Cortex-M4, and the same in Python. LiteRT scores the two files.

python -m recipes.cortex_m
python -m recipes.cortex_m --model kws_int8.tflite --data clips --epochs 15 --front-end mlperf-kws --batch-size 8

Without a model, an int8 form of the demo's gets a new head. Other flags go to `onert-train export-c --new-head`.
Needs arm-none-eabi-gcc and qemu-system-arm. Fails if the device's file scores over 3 points below Python's.
"""

from __future__ import annotations

import argparse
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import onert_train as ot
from onert_train import cli, demo
from onert_train.c_export.library import BASELINE_STACK_BYTES
from onert_train.cli.commands.export_c import make_trainer
from onert_train.cli.output.display import Terminal
from onert_train.data import Dataset, load_data
from onert_train.ir import FLOAT32, INT32, Array
from onert_train.tasks.job.job import Job
from recipes.benchmarks.c_targets import BOARD, CORTEX_M, FLAGS, write_batches

from . import demo_model

_HERE = Path(__file__).parent
_MOST_LOSS = 0.03
_DEMO_SAMPLES = 400
_OTHER_BYTES = 1536
_USUAL_FLAGS = "--new-head --loss sparse_categorical_crossentropy --batch-size 4 --learning-rate 0.05"


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", type=Path)
    parser.add_argument("--data", type=Path, default=demo.DATA)
    parser.add_argument("--test", type=Path, help="default: the data's own test set, or a fifth of it")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--ram", type=int, default=64, help="in KiB")
    parser.add_argument("--out", type=Path, default=Path("build/cortex-m"))
    given, flags = parser.parse_known_args(words)
    out = given.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    if given.model is None:
        demo_model.write(out / "demo_int8.tflite")
        flags = ["--scale", "1/255", *flags]
    usual = ["--data", str(given.data), *_USUAL_FLAGS.split()]
    _, options = cli.parse(["export-c", str(given.model or out / "demo_int8.tflite"), *usual, *flags])

    batches: list[tuple[Array, Array]] = []

    def rate(step: int) -> float:  # As in firmware.c.
        return (options.learning_rate or 0) * (1 - step / max(len(batches), 1))

    trainer = make_trainer(Job(options, Terminal()), rate)
    train, test = _split(given.data, given.test, trainer.engine.model)
    (x, y), random = _arrays(train), np.random.default_rng(options.seed)
    order = np.concatenate([random.permutation(len(x)) for _ in range(given.epochs)])
    batches += [
        (x[rows], y[rows])
        for rows in np.resize(order, (len(order) // options.batch_size, options.batch_size))
    ]
    x, y = _arrays(test)
    write_batches(out / "train.bin", batches)
    write_batches(out / "test.bin", list(zip(x, y, strict=True)))

    # The arena may have the RAM that the stack, a batch and the firmware's few other variables leave.
    budget = given.ram * 1024 - BASELINE_STACK_BYTES - options.batch_size * (x[0].nbytes + 4) - _OTHER_BYTES
    library = ot.export_c(trainer, out / "library", memory_budget=max(budget, 1))
    if library.model_file is None:
        parser.error(f"the model cannot be changed in place: {library.unpatched_because}")
    _build(out, given.ram * 1024)
    print(f"Taking {len(batches):,} steps on the emulated Cortex-M4...", flush=True)
    told = _run(out)
    for batch in batches:
        trainer.step(*batch)
    trainer.export(out / "python.tflite")

    files = library.model_file, out / "device.tflite", out / "python.tflite"
    before, device, python = (litert_accuracy(path, x, y) for path in files)
    print(f"The arena took {library.arena_bytes:,} bytes, and the stack {told['stack']:,}.")
    print(f"On {len(x):,} test samples, the library itself scores {told['right'] / len(x):.1%}. In LiteRT:")
    print(f"  before training         {before:.1%}")
    print(f"  patched on the device   {device:.1%}  ({told['pages']} pages changed)")
    print(f"  exported by Python      {python:.1%}")
    return int(device < python - _MOST_LOSS)


def _split(data: Path, test: Path | None, model: ot.Model) -> tuple[Dataset, Dataset]:
    """Reads the samples with the classes and preprocessing that the model has been given."""
    train, own = load_data(data, model)
    if data == demo.DATA and own:  # Emulation is slow.
        return train.subset(np.arange(_DEMO_SAMPLES)), own.subset(np.arange(_DEMO_SAMPLES))
    held_out = load_data(test, model)[0] if test else own
    return train.split(0.2) if held_out is None else (train, held_out)


def _arrays(data: Dataset) -> tuple[Array, Array]:
    return np.asarray(data.x[0][:], FLOAT32), np.asarray(data.class_numbers(), INT32)


def _build(out: Path, ram_bytes: int) -> None:
    sources = [str(_HERE / "firmware.c"), str(_HERE / "board.c"), "model_train.c", "model_data.c"]
    linking = f"-lm -nostartfiles --specs=nano.specs -Wl,--print-memory-usage,--defsym=ram_bytes={ram_bytes}"
    command = [*f"{CORTEX_M} {FLAGS} -Os -I. -o ../firmware.elf".split(), *sources, *linking.split()]
    if subprocess.run([*command, "-T", _HERE / "memory.ld"], cwd=out / "library").returncode:
        raise SystemExit(
            "The firmware does not build. If it overflows the RAM, lower --batch-size or raise --ram."
        )


def _run(out: Path) -> dict[str, int]:
    """Runs the firmware, and returns the numbers that it reports."""
    done = subprocess.run(
        [*BOARD.split(), "firmware.elf"], cwd=out, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"The firmware failed:\n{done.stdout}{done.stderr}")
    return {label: int(number) for label, number in re.findall(r"(\w+): (\d+)", done.stdout + done.stderr)}


def litert_accuracy(path: Path, x: Array, y: Array) -> float:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = source["quantization"]
    if scale:
        limits = np.iinfo(source["dtype"])
        x = np.clip(np.rint(x / scale) + zero_point, limits.min, limits.max).astype(source["dtype"])
    right = 0
    for sample, label in zip(x, y, strict=True):
        interpreter.set_tensor(source["index"], sample.reshape(source["shape"]))
        interpreter.invoke()
        right += interpreter.get_tensor(result["index"]).argmax() == label
    return right / len(y)


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except ot.Error as error:
        raise SystemExit(f"error: {error}") from None
