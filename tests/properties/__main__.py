"""Checks a range of seeds, and prints the counts and a small reproducer for each failure."""

import argparse
import gc
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.properties.cases import PLAIN, Case
from tests.properties.checks import outcome


def shrunk(case, folder, fault):
    """Leaves out each step and setting without which the case still fails at the same stage."""
    for part in [*map(str, reversed(range(len(case.steps()[1])))), *PLAIN]:
        smaller = case._replace(without=(*case.without, part))
        if (outcome(smaller, folder)[1] or "").partition(":")[0] == fault.partition(":")[0]:
            case = smaller
    return case


def report(case, folder):
    check, fault = outcome(case, folder)
    graph, settings = check.graph, {name: x for name, x in check.settings.items() if x != PLAIN[name]}
    print(f"\nFAILED seed {case.seed}: {fault}")
    print(f"  python -m tests.properties --seeds {case.seed} --without {','.join(case.without)!r} --keep .")
    print(f"  {graph.suffix}, {'open' if graph.is_open else 'fixed'} batch, {graph.runs} run(s), {settings}")
    print(
        *(f"    {' '.join(str(node).split())}"[:200] for node in check.body.nodes),
        f"    outputs {check.body.outputs}",
        sep="\n",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seeds", default="0:100", help="A:B, or one seed. Even ones are TFLite, odd ones ONNX"
    )
    parser.add_argument("--without", help="the steps and settings to leave out, as a reproducer lists them")
    parser.add_argument("--keep", type=Path, help="a folder for the last seed's files")
    arguments = parser.parse_args()
    first, _, last = arguments.seeds.partition(":")
    counts = Counter()
    gc.freeze()  # Or each collection walks all that the runtimes imported.
    with TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        for seed in range(int(first), int(last or int(first) + 1)):
            case = Case(seed, tuple(filter(None, (arguments.without or "").split(","))))
            check, fault = outcome(case, folder)
            counts.update(check.counts, seeds=1, failures=int(bool(fault)))
            if fault:
                report(shrunk(case, folder, fault) if arguments.without is None else case, folder)
    print(*(f"{number:7}  {name}" for name, number in sorted(counts.items())), sep="\n")
    return bool(counts["failures"])


sys.exit(main())
