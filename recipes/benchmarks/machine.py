"""Names the processor, and measures what it can do at best."""

from __future__ import annotations

import os
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import numpy as np

from .network import BenchmarkError

# Twelve independent chains hide the latency of the multiply-add. It prints GFLOP/s.
ARITHMETIC = r"""
#include <stdio.h>
#include <time.h>
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float vector __attribute__((vector_size(4 * LANES)));
volatile float seed = 0.5f;
int main(void) {
  double best = 0;
  for (int trial = 0; trial < 40; trial++) {
    vector sums[12], factor = seed - (vector){0};
    for (int i = 0; i < 12; i++) sums[i] = seed * factor + (float)i;
    clock_t start = clock();
    for (int turn = 0; turn < 2000000; turn++) {
      _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + factor;
    }
    for (int i = 0; i < 12; i++) for (int j = 0; j < LANES; j++) seed += 0 * sums[i][j];
    double speed = 2e-3 * 2 * 12 * LANES * CLOCKS_PER_SEC / (double)(clock() - start);
    if (speed > best) best = speed;
  }
  printf("%f\n", best);
}
"""


class Peaks(NamedTuple):
    """Of one core."""

    gflops: float
    cache_gbs: float
    memory_gbs: float


def shortest(action: Callable[[], object], times: int) -> float:
    best = float("inf")
    for _ in range(times):
        start = perf_counter()
        action()
        best = min(best, perf_counter() - start)
    return best


def bandwidth(mebibytes: int, times: int) -> float:
    """Returns the GB/s, read plus written, of adding one array to another when the two have this size together."""
    total, x = np.ones((2, mebibytes << 17), np.float32)
    return 3e-9 * x.nbytes / shortest(lambda: np.add(total, x, out=total), times)


def peak_gflops(cores: int = 1) -> float:
    """Returns the speed of multiply-adds in registers, on so many cores at once."""
    with TemporaryDirectory() as scratch:
        program = Path(scratch) / "arithmetic"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-x", "c", "-", "-o", str(program)]
        try:
            subprocess.run([os.environ.get("CC", "cc"), *flags], input=ARITHMETIC, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchmarkError(f"measuring the peak needs gcc or clang, as cc or $CC: {error}") from None
        runs = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(cores)]
        return sum(float(run.communicate()[0]) for run in runs)


def measure_peaks() -> Peaks:
    return Peaks(peak_gflops(), bandwidth(4, 200), bandwidth(256, 5))


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
