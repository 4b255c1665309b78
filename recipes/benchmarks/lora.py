"""LoRA on MiniLM beside the same adapter in PyTorch: `python -m recipes.benchmarks.lora`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import numpy as np

import onert_train as ot

from .contest import measure_in_turns
from .frameworks import EAGER, FRAMEWORKS, OURS
from .job import Job, Measurement
from .machine import processor
from .network import BenchmarkError
from .report import figure, losses_agree, table
from .runners.lora_onert_train import adapted, trainer_for
from .workloads import LORA_ALPHA, LORA_RANK, LORA_STARTS, PUBLISHED

_STEPS, _MEMORY_SHARE, _TOLERANCE = 5, 0.4, 1e-4


def save_starts(job: Job) -> None:
    """Saves each adapter's A under its layer's name in PyTorch, which ONNX spells with slashes."""
    model = adapted(job)
    starts = {
        weight.layers[0].name.removesuffix("/MatMul").strip("/").replace("/", "."): np.asarray(
            model.graph.operands[weight.operand].data
        )
        for weight in ot.list_weights(model)
        if weight.name.endswith("/lora_A")
    }
    np.savez(job.folder / LORA_STARTS, allow_pickle=False, **starts)


def merged_differences(job: Job) -> tuple[float, float]:
    """Returns how far ONNX Runtime's outputs, merged and before training, lie from ours after training."""
    import onnxruntime

    (*x, y), trainer = job.load_arrays(), trainer_for(job)
    for _ in range(_STEPS):
        trainer.step(x, y)
    trainer.export(merged := job.folder / "merged.onnx")
    ours = trainer.predict(x)

    def difference(path: str) -> float:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        feed = {each.name: array for each, array in zip(session.get_inputs(), x, strict=True)}
        return float(np.abs(session.run(None, feed)[0] - ours).max())

    return difference(str(merged)), difference(job.model)


def markdown(measured: Mapping[str, Measurement]) -> str:
    peer = measured["pytorch"]
    rows = [
        {
            "Trainer": name,
            "Process peak, MiB": f"{figure(each.peak_mib)} ({each.peak_mib / peer.peak_mib:.0%})",
            "Step, ms": f"{figure(each.step_ms)} ({each.step_ms / peer.step_ms:.2f}x)",
            "Losses": ", ".join(f"{loss:.6f}" for loss in each.losses),
        }
        for name, each in measured.items()
    ]
    return table(rows)


def faults(measured: Mapping[str, Measurement], difference: float) -> list[str]:
    ours, peer = measured[OURS], measured["pytorch"]
    checks = {
        "the losses differ from PyTorch's": losses_agree(ours.losses, peer.losses),
        f"the peak is above {_MEMORY_SHARE:.0%} of PyTorch's": ours.peak_mib <= _MEMORY_SHARE * peer.peak_mib,
        "ONNX Runtime gives other outputs for the merged model": difference <= _TOLERANCE,
    }
    return [fault for fault, holds in checks.items() if not holds]


def compare(threads: int, seconds: float) -> list[str]:
    """Prints the figures, and returns the faults."""
    workload, pytorch = PUBLISHED["minilm"], FRAMEWORKS["pytorch"]
    with TemporaryDirectory() as scratch:
        model = f"{scratch}/minilm.onnx"
        job = Job(model, scratch, None, threads, seconds, workload.batch, workload.loss, _STEPS)
        EAGER.convert(job)
        save_starts(job)
        pair = FRAMEWORKS[OURS]._replace(runner="lora_onert_train"), pytorch._replace(runner="lora_pytorch")
        measured = measure_in_turns(pair, job)
        merged, original = merged_differences(job)
    print(
        f"{processor()}, {threads} thread(s). MiniLM, batch {workload.batch}, rank {LORA_RANK}, alpha {LORA_ALPHA}.\n"
    )
    print(f"{markdown(measured)}\n")
    print(
        f"After {_STEPS} steps, ONNX Runtime's outputs differ from ours by at most {merged:.1e} for the merged "
        f"model, and by {original:.1e} for the original."
    )
    return faults(measured, merged)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m recipes.benchmarks.lora", description=__doc__)
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument(
        "--seconds", type=float, default=6, help="of timed steps in each (default: %(default)s)"
    )
    options = parser.parse_args(arguments)
    if options.threads < 1 or not options.seconds >= 0:
        parser.error("--threads must be at least 1, and --seconds at least 0")
    if not all(map(find_spec, ("torch", "transformers", "onnxruntime"))):
        parser.error("this needs PyTorch, transformers and ONNX Runtime: pip install '.[bench,onnx]'")
    try:
        found = compare(options.threads, options.seconds)
    except BenchmarkError as error:
        found = [str(error)]
    for message in found:
        print(f"error: {message}", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    raise SystemExit(main())
