"""Compiles the NEON kernels, and reports what llvm-mca expects of each function's main loop on Arm cores."""

from __future__ import annotations

import argparse
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from onert_train.backends import native

SOURCE = Path(native.__file__).with_name("csrc") / "isa_neon.c"
# Those of setup.py that bear on the code.
FLAGS = "-std=c11 -O2 -fPIC -fvisibility=hidden -ffp-contract=fast -fno-math-errno"
MAIN_LOOPS = (
    "^multiply_(block|planes|step|quads|pairs)|score_keys|transform_band|slide_row|^(depthwise|adam)_kernel"
)
ITERATIONS = 100


class Core(NamedTuple):
    model: Sequence[str]
    pipes: int  # Operations on four floats in a cycle.


# LLVM's `cortex-a76` is its model of the Cortex-A57. The Neoverse N1 has the A76's pipelines, and both
# decode four instructions in a cycle.
CORES = {"A76": Core(("-mcpu=neoverse-n1", "-dispatch=4"), 2), "A53": Core(("-mcpu=cortex-a53",), 1)}

ARITHMETIC = r"(f\w+|[su]dot|[su]m(ull|lal)2?|[su]adalp)\s+v\d+\.(4s|8h)"
COUNTED = {
    "Instructions": r"",
    "Vector arithmetic": ARITHMETIC,
    "Of it FMA": r"fml[as]\s+v",
    "Scalar arithmetic": r"f(?!mov)\w+\s+s\d",
    "Vectors to or from the stack": r"(ld|st)\w+\s+q.*\[sp",
}


class Loop(NamedTuple):
    function: str
    instructions: Sequence[str]

    def count(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, line)) for line in self.instructions)

    def cycles(self, core: Core, mca: str) -> float:
        """Simulates an iteration in which every load hits the L1 cache and only the last branch is taken."""
        command = [
            mca,
            "-mtriple=aarch64",
            *core.model,
            "-mattr=+dotprod",
            f"-iterations={ITERATIONS}",
        ]
        report = subprocess.check_output(command, input="\n".join(self.instructions), text=True)
        return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / ITERATIONS


def loops(assembly: str) -> Iterator[Loop]:
    """Finds the innermost loops: code from a label to a branch back to it, with no jump, call or loop between."""
    function, body, labels = "", list[str](), dict[str, int]()
    for text in assembly.splitlines():
        line = text.split("//")[0].strip()
        if line.startswith(".L") and line.endswith(":"):
            labels[line[:-1]] = len(body)
        elif line.endswith(":"):
            function, body, labels = line[:-1].split(".")[0], [], {}
        elif line and line[0] not in ".#":
            body.append(line)
            name, target = line.split()[0], line.split()[-1]
            if target in labels:
                yield Loop(function, body[labels[target] :])
            if target in labels or name in ("b", "bl", "blr", "br", "ret"):
                labels = {}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "functions", nargs="?", default=MAIN_LOOPS, help="a regular expression for their names"
    )
    parser.add_argument(
        "--compiler", default="aarch64-linux-gnu-gcc", help="or 'clang --target=aarch64-linux-gnu'"
    )
    parser.add_argument("--assembly", type=Path, help="read this output of a compiler instead")
    parser.add_argument(
        "--mca", default="llvm-mca", help="a recent one; LLVM 14 has no model of the Neoverse N1"
    )
    parser.add_argument(
        "--loops", type=int, default=1, help="of each function, those with the most arithmetic"
    )
    parser.add_argument("--show", action="store_true", help="print their instructions too")
    options = parser.parse_args(arguments)
    command = [*options.compiler.split(), *FLAGS.split(), "-S", "-o", "-", str(SOURCE)]
    assembly = (
        options.assembly.read_text() if options.assembly else subprocess.check_output(command, text=True)
    )
    found = [loop for loop in loops(assembly) if re.search(options.functions, loop.function)]
    # Of two with the same arithmetic, the longer one handles a row's ragged end.
    found.sort(key=lambda loop: (-loop.count(ARITHMETIC), len(loop.instructions)))
    header = ["Function", *COUNTED, *(f"{name}: cycles, share of peak" for name in CORES)]
    print("|", " | ".join(header), "|\n|" + " --- |" * len(header))
    for function in sorted({loop.function for loop in found}):
        for loop in [each for each in found if each.function == function][: options.loops]:
            cells = [f"`{function}`", *(str(loop.count(pattern)) for pattern in COUNTED.values())]
            for core in CORES.values():
                cycles = loop.cycles(core, options.mca)
                cells.append(f"{cycles:.1f}, {loop.count(ARITHMETIC) / core.pipes / cycles:.0%}")
            print("|", " | ".join(cells), "|")
            if options.show:
                print(*loop.instructions, sep="\n")


if __name__ == "__main__":
    main()
