"""Holds exported C libraries against the Python trainer, and measures their memory, code and time.

python -m recipes.benchmarks.c_export --models FOLDER

The folder holds cnn.tflite, resnet8.tflite, dscnn.tflite and vww.tflite. Needs the tools of .ci/install-tools,
and qemu-system-arm.
"""

from __future__ import annotations

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import onert_train as ot

from .c_targets import CORTEX_M, TARGETS, losses, write_batches

STEPS, BATCH_SIZE, TOLERANCE = 20, 4, 1e-3
LOSS = "sparse_categorical_crossentropy"
SMALL = [
    ("dscnn", "all layers", "all", "256KiB"),
    ("vww", "head", "last:2", "256KiB"),
    ("vww", "last block and head", "last:6", "576KiB"),
]


def agreement(models: Path, scratch: Path) -> bool:
    print(f"| Model | {' | '.join(TARGETS)} | Python, `reference` |\n" + "| --- " * (2 + len(TARGETS)) + "|")
    worst = 0.0
    for name in ("cnn", "resnet8", "dscnn"):
        model, random, folder = ot.load(models / f"{name}.tflite"), np.random.default_rng(0), scratch / name
        trainer, in_numpy = (
            ot.Trainer(
                model, loss=LOSS, optimizer=ot.optimizers.Adam(1e-4), batch_size=BATCH_SIZE, backends=each
            )
            for each in ("native", "reference")
        )
        ot.export_c(trainer, folder)
        shape = BATCH_SIZE, *model.input_types[0].shape[1:]
        batches = [
            (random.random(shape, np.float32), random.integers(0, 10, BATCH_SIZE, np.int32))
            for _ in range(STEPS)
        ]
        write_batches(folder / "batches", batches)
        wanted = np.array([trainer.step(*batch) for batch in batches])
        levels = {key: "-Os" if key == "cortex-m4" else "-O2" for key in TARGETS}
        found = [losses(x.run(x.build(folder, flags=levels[key]), "batches")) for key, x in TARGETS.items()]
        # What another order of the same sums does to the losses.
        found.append([in_numpy.step(*batch) for batch in batches])
        errors = [float(np.abs(each / wanted - 1).max()) for each in found]
        print(f"| `{name}` | {' | '.join(f'{error:.0e}' for error in errors)} |", flush=True)
        worst = max(worst, *errors)
    return worst < TOLERANCE


def sizes(models: Path, scratch: Path) -> None:
    columns = ["Model", "Trains", "Budget", "Arena", "Of it state", "Stack", "Constants"]
    columns += ["Code, `-O2`", "Code, `-Os`", "Step, `baseline`", "Step, `avx2`"]
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    probe, host, device = Path(__file__).with_name("c_probe.c"), TARGETS["gcc"], TARGETS["cortex-m4"]
    for at, (name, what, trainable, budget) in enumerate(SMALL):
        model, folder = ot.load(models / f"{name}.tflite"), scratch / str(at)
        trainer = ot.Trainer(
            model, loss=LOSS, optimizer=ot.optimizers.SGD(), batch_size=1, trainable=trainable
        )
        times: list[str] = []
        for isa in ("avx2", "baseline"):
            library = ot.export_c(trainer, folder, memory_budget=budget, isa=isa)
            times.insert(0, f"{int(host.run(host.build(folder, probe), '201').split()[1]) / 1000:.2f} ms")
        stack = int(device.run(device.build(folder, probe, "-Os")).split()[0])
        code = [_code_bytes(folder, level) for level in ("-O2", "-Os")]
        amounts = library.arena_bytes, library.state_bytes, stack, library.constant_bytes, *code
        cells = [f"`{name}`", what, budget, *(f"{amount / 1024:.1f}" for amount in amounts), *times]
        print(f"| {' | '.join(cells)} |", flush=True)


def _code_bytes(folder: Path, level: str) -> int:
    subprocess.run([*CORTEX_M.split(), level, "-c", "model_train.c"], cwd=folder, check=True)
    return int(
        subprocess.check_output(["arm-none-eabi-size", folder / "model_train.o"]).splitlines()[1].split()[0]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", type=Path, required=True)
    models = parser.parse_args().models
    with TemporaryDirectory() as scratch:
        print("Sizes in KiB, for a Cortex-M4; times on this machine.\n")
        sizes(models, Path(scratch))
        print(f"\nThe largest relative difference from Python's loss in {STEPS} steps.\n")
        return 0 if agreement(models, Path(scratch)) else 1


if __name__ == "__main__":
    raise SystemExit(main())
