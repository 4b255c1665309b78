"""Runs seeded mixes of model, task, options and memory limit, and measures each one's peak from outside.

python -m tests.memory_sweep --seeds 0:100

A mix's limit is the least that `plan` allows, or somewhat more. Every third mix also checks the peak that `plan`
predicts, alternately under the limit and without one. Another third gives its export to `evaluate` or `predict`.
"""

import argparse
import os
import random
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from tests.memory_sweep.jobs import JOBS

# A child's peak starts at its parent's size, so a bare Python stands between this process and the command.
MEASURE = """import resource, subprocess, sys
code = subprocess.run(sys.argv[1:]).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(code)"""
EXTRAS = (
    "--report run.html",
    "--checkpoint run.ckpt",
    "--checkpoint run.ckpt --resume",
    "--state-bits 8",
    "--saved-activations bfloat16",
    "--non-finite skip",
    "--clip-norm 1",
    "--no-cache",
    "--trace trace.json",
)
TOLERANCE = 0.1


def command(folder, words):
    """Returns what the command printed, and its peak in MiB."""
    run = subprocess.run(
        [sys.executable, "-c", MEASURE, sys.executable, "-m", "onert_train", *words],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    *lines, peak = run.stdout.splitlines()
    return "\n".join([*lines, run.stderr, f"status {run.returncode}"]), float(peak)


def found(pattern, text):
    if not (match := re.search(pattern, text)):
        raise RuntimeError(text[-600:])
    return match


def mix(chance, job):
    flags = [job.flags, chance.choice(job.variants), *chance.sample(EXTRAS, chance.randrange(3))]
    flags += [f"--batch-size {chance.choice(job.batch_sizes)} --threads {chance.choice((1, 1, 2, 8))}"]
    if not job.is_light or chance.random() < 0.5:
        flags += ["--learning-rate 1e-4 --patience 2"]
    flags += [f"--epochs {1 + job.is_light} --force --export tuned{job.model.suffix}"]
    return [str(job.model), *" ".join(flags).split()]


def check(seed, chance, job, words, folder):
    """Returns the peak's ratio to the limit, the prediction's to the peak if there is one, and a description."""
    least = least_for(folder, ["plan", *words])
    limit = round(least * chance.choice((1, 1, 1, chance.uniform(1, 1.2), chance.uniform(1, 2))))
    limited = [*words, "--memory-limit", f"{limit}MiB"]
    peak = finished(folder, limited)
    if "--resume" in words:
        peak = max(peak, finished(folder, [*limited, "--epochs", "3"]))
    share, text = peak / limit, f"least {least}, limit {limit}, peak {peak:.1f}"
    if seed % 3 == 1:
        using = re.sub(r" --(new-head|validation-split \S+)", "", job.flags).split()
        using = [
            *(["evaluate"] if seed % 2 else ["predict", "--out", "rows.csv"]),
            f"tuned{job.model.suffix}",
            *using,
        ]
        using += ["--task", "embed"] * ("embed" in words)
        peak = finished(folder, [*using, "--memory-limit", f"{(least := least_for(folder, using))}MiB"])
        share, text = max(share, peak / least), f"{text}; {using[0]} {peak:.1f} of {least}"
    if seed % 3:
        return share, None, text
    if seed % 2:
        peak = finished(mkdtemp(dir=folder), words)
    shown = found(
        r"Peak +about ([\d.]+) (.)iB", command(folder, ["plan", *(words if seed % 2 else limited)])[0]
    )
    predicted = float(shown[1]) * (1024 if shown[2] == "G" else 1)
    return (
        share,
        predicted / peak,
        f"{text}; predicted {predicted:g}" + f" of {peak:.1f} unlimited" * (seed % 2),
    )


def least_for(folder, words):
    return int(found(r"would do is \D+(\d+)MiB", command(folder, [*words, "--memory-limit", "1MiB"])[0])[1])


def finished(folder, words):
    text, peak = command(folder, words)
    found("status 0$", text)
    if "took more than" in text:  # It also counts a child beside itself.
        return max(peak, float(found(r"Peak +([\d.]+) MiB", text)[1]))
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", default="0:100", metavar="A:B")
    parser.add_argument("--jobs", type=lambda text: text.split(","), default=list(JOBS), metavar="NAME,...")
    arguments, shares, ratios, failures = parser.parse_args(), [], [], 0
    with TemporaryDirectory() as root:
        made = cache(lambda name: JOBS[name](Path(mkdtemp(dir=root))))
        for seed in range(*map(int, arguments.seeds.split(":"))):
            chance, name = random.Random(seed), arguments.jobs[seed % len(arguments.jobs)]
            words = mix(chance, made(name))
            with TemporaryDirectory() as folder:
                try:
                    share, ratio, text = check(seed, chance, made(name), words, folder)
                    shares, ratios = [*shares, share], ratios + [ratio] * (ratio is not None)
                    is_good = share <= 1 and abs((ratio or 1) - 1) <= TOLERANCE
                except RuntimeError as error:
                    is_good, text = False, str(error)
            failures += not is_good
            print(f"{seed} {name}: {text}" + f"\n  FAILED: {' '.join(words[3:])}" * (not is_good), flush=True)
    print(f"{failures} failed. Peak over limit: at most {max(shares, default=0):.3f}.", end=" ")
    print(f"Prediction over peak: {min(ratios, default=1):.3f} to {max(ratios, default=1):.3f}.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
