"""LoRA on a GGUF language model beside PEFT in float32: `python -m recipes.benchmarks.language MODEL.gguf`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import onert_train as ot

from .contest import measure_in_turns
from .frameworks import FRAMEWORKS, OURS, Framework
from .job import Job, Measurement
from .machine import processor
from .network import BenchmarkError
from .report import figure, losses_agree, table
from .runners.lora_onert_train import adapted
from .workloads import LANGUAGE_LIMIT_MIB, LORA_ALPHA, LORA_RANK, LORA_STARTS

_TOKENS, _SPEEDUP = 256, 1.5
PEFT, LIMITED = "PEFT", f"{OURS}, limit of {LANGUAGE_LIMIT_MIB} MiB"
_TRAINERS = (
    FRAMEWORKS[OURS]._replace(runner="language_onert_train"),
    FRAMEWORKS[OURS]._replace(name=LIMITED, runner="language_limited"),
    Framework(PEFT, "peft", "language_peft", converts=True),
)


def prepare(job: Job) -> None:
    """Saves each adapter's A under its weight's name, and one sequence of which every token is scored."""
    model = adapted(job)
    starts = {
        weight.name.removesuffix(".weight/lora_A"): np.asarray(model.graph.operands[weight.operand].data)
        for weight in ot.list_weights(model)
        if weight.name.endswith("/lora_A")
    }
    np.savez(job.folder / LORA_STARTS, allow_pickle=False, **starts)
    vocabulary = model.graph.types(model.graph.outputs)[0].shape[-1]
    text = np.random.default_rng(0).integers(vocabulary, size=(1, _TOKENS + 1), dtype=np.int32)
    positions = np.arange(_TOKENS, dtype=np.int32)[None]
    job.save_arrays(text[:, :-1], positions, np.full_like(positions, _TOKENS), text[:, 1:])


def markdown(measured: Mapping[str, Measurement]) -> str:
    rows = [
        {
            "Trainer": name,
            "Process peak, MiB": figure(each.peak_mib),
            "Step, ms": figure(each.step_ms),
            "Speed": f"{measured[PEFT].step_ms / each.step_ms:.2f}x",
            "First step after, s": figure(each.first_step_s),
            "Losses": ", ".join(f"{loss:.4f}" for loss in each.losses),
        }
        for name, each in measured.items()
    ]
    return table(rows)


def faults(measured: Mapping[str, Measurement]) -> list[str]:
    ours, limited, peer = measured[OURS], measured[LIMITED], measured[PEFT]
    checks = {
        "the losses differ from PEFT's": all(losses_agree(x.losses, peer.losses) for x in (ours, limited)),
        f"the step is not {_SPEEDUP} times as fast as PEFT's": _SPEEDUP * ours.step_ms <= peer.step_ms,
        "under the limit, the step is slower than PEFT's": limited.step_ms <= peer.step_ms,
        "the peak is above the limit": limited.peak_mib <= LANGUAGE_LIMIT_MIB,
    }
    return [fault for fault, holds in checks.items() if not holds]


def compare(model: Path, threads: int, seconds: float) -> list[str]:
    """Prints the figures, and returns the faults."""
    with TemporaryDirectory() as scratch:
        job = Job(str(model.absolute()), scratch, None, threads, seconds, batch=1)
        prepare(job)
        measured = measure_in_turns(_TRAINERS, job)
    print(
        f"{processor()}, {threads} thread(s). {job.name}, {_TOKENS} tokens, rank {LORA_RANK}, alpha {LORA_ALPHA}.\n"
    )
    print(markdown(measured))
    return faults(measured)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m recipes.benchmarks.language", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="the targets are for SmolLM2-135M at Q4_K_M")
    add("--threads", type=int, default=2, help="default: %(default)s")
    add("--seconds", type=float, default=3, help="of timed steps in each, at least (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.threads < 1 or not options.seconds >= 0:
        parser.error("--threads must be at least 1, and --seconds at least 0")
    if not all(map(find_spec, ("torch", "transformers", "peft", "gguf"))):
        parser.error("this needs PyTorch, transformers, PEFT and gguf: pip install '.[bench]'")
    try:
        found = compare(options.model, options.threads, options.seconds)
    except (BenchmarkError, ot.Error) as error:
        found = [str(error)]
    for message in found:
        print(f"error: {message}", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    raise SystemExit(main())
