"""Compare a model's outputs here with those of LiteRT, onert or ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import onert_train as ot
from onert_train.cli.commands.stock import Runtime, open_runtime
from onert_train.cli.commands.trial import (
    open_without_data,
    require_static,
)
from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say, table
from onert_train.data.batching import Samples
from onert_train.data.dataset import load_inputs
from onert_train.data.matching import sized_for
from onert_train.ir import Array, TensorType
from onert_train.ir.errors import DataError, OptionError, UnsupportedError
from onert_train.ir.text import count, shortened
from onert_train.ops.quantization import Dequantize, FakeQuantize
from onert_train.ops.stored import Decode
from onert_train.ops.subgraphs import flattened
from onert_train.runtime.specializations import Specialization
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import names_in

# Runtimes may compute float16 weights in float16, and round quantized values their own way.
_TOLERANCES = {"float": 1e-3, "float16": 2e-2, "quantized": 0.15}
_SMALLEST_SIZE = 1e-3  # Of an output, in root mean square: rounding errors are large beside a smaller one.


FLAGS = Flags(
    "onert-train verify MODEL [--data FILE] [options]",
    [
        *names_in("model"),
        "data",
        "scale",
        "offset",
        "runs",
        "tolerance",
        "input_shape",
        "backends",
        "seed",
        "memory_limit",
    ],
    help={
        "data": "inputs, as for training (default: random)",
        "scale": "multiply the inputs by this, such as 1/255 (default: 1)",
        "runs": "invocations to compare (default: 8)",
        "memory_limit": "is refused, as the other runtime's memory has no bound",
    },
)


def run(job: Job) -> int:
    if job.options.memory_limit:
        raise OptionError(
            "`memory_limit` cannot be kept: `verify` loads another runtime, whose memory is not ours to plan. "
            "Leave it out."
        )
    job.options = job.options.with_defaults({"runs": 8})
    model = open_without_data(job)
    session = ot.Session(model, backends=job.options.backends)
    with TemporaryDirectory() as folder:
        with _blaming("the stock runtime cannot open the file"):
            stock = open_runtime(job.options.model, model, job.options.signature, Path(folder))
        job.fact("Against", stock.name)
        runs = _stored_runs(model, job) if job.options.data else _random_runs(model, stock, job)
        ours, theirs = [], []
        for inputs in runs:
            ours.append(session.run(inputs))
            with _blaming(f"{stock.name} cannot run the file"):
                theirs.append(stock.run(inputs))
    kind = _kind(model)
    tolerance = job.options.tolerance or _TOLERANCES[kind]
    job.fact("Inputs", f"{count(len(runs), 'run')} on {job.options.data or 'random numbers'}")
    job.fact("Tolerance", f"{tolerance:g}", "" if job.options.tolerance else f"for a {kind} file")
    by_output = zip(model.graph.outputs, zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)
    rows = [
        (
            shortened(model.graph.operands[output].name),
            str(TensorType.of(mine[0])),
            *_compare(mine, other, tolerance),
        )
        for output, mine, other in by_output
    ]
    say()
    table(("Output", "Type", "Relative error", "Largest difference", "Result"), rows, right=(2, 3))
    say()
    failed = sum(row[-1] != "agrees" for row in rows)
    say(f"{failed} of {count(len(rows), 'output')} disagree." if failed else "All outputs agree.")
    if (
        not job.options.data
        and any(all(np.array_equal(y, ys[0]) for y in ys) for ys in zip(*theirs, strict=True))
        and len(runs) > 1
    ):
        job.caution(
            "An output was the same for all random inputs, which proves little. Give real ones with --data."
        )
    return int(failed > 0)


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (ot.Error, MemoryError):
        raise
    except Exception as error:  # Each runtime has exceptions of its own.
        raise UnsupportedError(f"{what}, so there is nothing to compare with: {error}") from None


def _kind(model: ot.Model) -> str:
    graph = flattened(model.graph)
    readers = (x for x in graph.operations if isinstance(x.op, Decode | Dequantize | FakeQuantize))
    if any(graph.operands[x.inputs[0]].type.dtype != np.float16 for x in readers):
        return "quantized"
    return "float16" if any(x.type.dtype == np.float16 for x in graph.operands) else "float"


def _random_runs(model: ot.Model, stock: Runtime, job: Job) -> list[list[Array]]:
    """Draws floats from 0 to 1, or over a quantized input's range. Integers are 0 or 1, which suits any table."""
    require_static(model)
    types, random = model.graph.types(model.graph.inputs), np.random.default_rng(job.options.seed)

    def sample(type: TensorType, limits: tuple[float, float] | None) -> Array:
        if not type.is_float:
            return np.asarray(random.integers(0, 2, type.shape), type.dtype)
        low, high = limits or (0, 1)
        values = random.uniform(low, high, type.shape)
        return np.asarray(values * (job.options.scale or 1) + (job.options.offset or 0), type.dtype)

    return [
        list(map(sample, types, stock.input_ranges or [None] * len(types))) for _ in range(job.options.runs)
    ]


def _stored_runs(model: ot.Model, job: Job) -> list[list[Array]]:
    x = load_inputs(job.options.data, model, scale=job.options.scale or 1.0, offset=job.options.offset or 0.0)
    specialization = Specialization.of(sized_for(model, [each.shape for each in x]).graph)
    graph, size = specialization.graph, specialization.model_batch_size
    samples = Samples((specialization.tensor_specs("input", graph.inputs), x))
    if samples.count < size:
        raise DataError(f"the model takes {size} samples at once, but {job.options.data} has {samples.count}")
    return [
        [column[:].reshape(type.shape) for column, type in zip(batch, graph.types(graph.inputs), strict=True)]
        for batch, _ in islice(samples.batches(size), min(job.options.runs, samples.count // size))
    ]


def _compare(ours: Sequence[Array], theirs: Sequence[Array], tolerance: float) -> tuple[str, str, str]:
    """Measures the relative error of the norm or, for integers, the share that differ."""
    for mine, other in zip(ours, theirs, strict=True):
        if np.atleast_1d(mine).shape != np.atleast_1d(other).shape:
            return "-", "-", f"DIFFERS: expected the shape {list(other.shape)}"
    got, wanted = (np.concatenate([np.ravel(y) for y in side], dtype=np.float64) for side in (ours, theirs))
    differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    differences = np.abs(got[differs] - wanted[differs])
    if ours[0].dtype.kind == "f":
        size = max(
            float(np.linalg.norm(wanted[np.isfinite(wanted)])), _SMALLEST_SIZE * max(wanted.size, 1) ** 0.5
        )
        error = float(np.linalg.norm(differences)) / size
    else:
        error = differences.size / max(wanted.size, 1)
    return f"{error:.1e}", f"{differences.max(initial=0):.1e}", "agrees" if error <= tolerance else "DIFFERS"
