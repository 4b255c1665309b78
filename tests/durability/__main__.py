"""Breaks runs in every way, resumes them, and compares each export with an unbroken run's, byte for byte.

python -m tests.durability --kills 200
"""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.durability.faults import DIED, MODES, Faults
from tests.durability.jobs import JOBS, Job, status_of


def unbroken(job):
    """The export, and how long a child takes to make it."""
    job.clear()
    assert job.run() == 0  # Here, so that the children find every module imported.
    wanted = job.export.read_bytes()
    job.clear()
    started = time.perf_counter()
    assert status_of(job.start()) == 0
    assert job.export.read_bytes() == wanted
    return wanted, time.perf_counter() - started


def require_recovery(job, wanted, what):
    assert not job.export.exists() or job.export.read_bytes() == wanted, f"a partial export after {what}"
    assert status_of(job.start()) == 0, f"no resumption after {what}"
    assert job.export.read_bytes() == wanted, f"other weights after {what}"


def kill(job, runs, number, chance):
    wanted, seconds = unbroken(job)
    stages = Counter()
    while stages.total() < runs:
        job.clear()
        statuses = []
        for _ in range(chance.choice((1, 1, 2))):
            child = job.start()
            time.sleep(chance.uniform(0, seconds))
            os.kill(child, number)
            statuses.append(status_of(child))
        assert set(statuses) <= {0, -number, 128 + number}, statuses
        if any(statuses):
            stages["after a checkpoint" if (job.out / "run.ckpt").exists() else "before any checkpoint"] += 1
            require_recovery(job, wanted, number.name)
    return stages


def inject(job, mode, stride, chance):
    wanted, _ = unbroken(job)
    job.clear()
    counter, (reader, writer) = Faults(job.out), os.pipe()
    if not (child := os.fork()):
        counter.install()
        job.run()
        os._exit(os.write(writer, b"%d" % counter.count) and 0)
    assert status_of(child) == 0
    outcomes = Counter()
    for at in range(1 + chance.randrange(stride), int(os.read(reader, 16)) + 1, stride):
        job.clear()
        status = status_of(job.start(Faults(job.out, mode, at).install))
        assert status in (0, 1, DIED), f"status {status} after {mode} at operation {at}"
        assert status or job.export.exists(), f"success without an export after {mode} at operation {at}"
        outcomes[{0: "went on", 1: "stopped with a message", DIED: "died"}[status]] += 1
        require_recovery(job, wanted, f"{mode} at operation {at}")
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--kills", type=int, default=200, help="runs for SIGKILL; a fifth as many for the others"
    )
    parser.add_argument("--stride", type=int, default=1, help="fail only every so many-th file operation")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, totals = random.Random(arguments.seed), {}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for its background jobs.
    with TemporaryDirectory() as folder:
        for at, name in enumerate(JOBS):
            job = Job(name, Path(folder, f"long {at}"), samples=200)
            for number, share in ((signal.SIGKILL, 1), (signal.SIGTERM, 5), (signal.SIGINT, 5)):
                runs = len(range(at, -(-arguments.kills // share), len(JOBS)))
                totals.setdefault(number.name, Counter()).update(kill(job, runs, number, chance))
            job = Job(name, Path(folder, f"short {at}"), epochs=3)
            for mode in MODES:
                totals.setdefault(mode, Counter()).update(inject(job, mode, arguments.stride, chance))
    for name, outcomes in totals.items():
        print(f"{name}: all {outcomes.total()} resumed to the same bytes {dict(outcomes)}")


if __name__ == "__main__":
    sys.exit(main())
