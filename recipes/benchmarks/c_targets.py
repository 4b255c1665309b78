"""Builds an exported C library for several processors, and runs its programs."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onert_train.ir import Array

FLAGS = (
    "-std=c11 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -Wall -Wextra -Wpedantic -Wvla -Werror"
)
CORTEX_M = "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
_IN_BOARD_MEMORY = (
    "--specs=rdimon.specs -Drename=_rename -Wl,--section-start=.vectors=0,-Ttext-segment=0x21000000"
)
# Semihosting gives the program its arguments and the host's files.
BOARD = "qemu-system-arm -M mps2-an386 -nographic -monitor none -serial none -nic none -semihosting -kernel"


class Target(NamedTuple):
    compiler: str
    emulator: str = ""
    linked: Sequence[str | Path] = ()

    @property
    def can_build(self) -> bool:
        return shutil.which(self.compiler.split()[0]) is not None

    @property
    def can_run(self) -> bool:
        return self.can_build and (not self.emulator or shutil.which(self.emulator.split()[0]) is not None)

    def build(self, folder: Path, main: Path | None = None, flags: str = "-O2") -> Path:
        """Builds a program. Any warning is an error."""
        program = folder / "program"
        sources = [main or folder / "example.c", *(x for x in folder.glob("*.c") if x.name != "example.c")]
        options = f"{self.compiler} {FLAGS} {flags}".split()
        _run([*options, "-I", folder, *sources, *self.linked, "-lm", "-o", program])
        return program

    def run(self, program: Path, *words: str) -> str:
        arguments = ("-append", " ".join(words)) if self.emulator == BOARD else words
        return _run([*self.emulator.split(), program, *arguments], program.parent)


TARGETS = {
    "gcc": Target("gcc"),
    "clang": Target("clang"),
    "aarch64": Target("aarch64-linux-gnu-gcc -static", "qemu-aarch64"),
    "cortex-m4": Target(CORTEX_M, BOARD, (Path(__file__).with_name("cortex_m.c"), *_IN_BOARD_MEMORY.split())),
}


def _run(command: Sequence[str | Path], folder: Path | None = None) -> str:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, cwd=folder)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}:\n{done.stderr[-4000:]}")
    return done.stdout


def write_batches(path: Path, batches: Sequence[Sequence[Array]]) -> None:
    path.write_bytes(b"".join(array.tobytes() for batch in batches for array in batch))


def losses(printed: str) -> list[float]:
    return list(map(float, re.findall(r"loss (\S+)", printed)))
