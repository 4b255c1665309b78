"""Measures a model on several backends, and places its layers by those measurements."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from onert_train.adapt.selectors import Trainable
from onert_train.backends.contract import Backend
from onert_train.compiler.target import Target
from onert_train.formats.state.exec_time import UNSUPPORTED, ExecTimes, Key
from onert_train.ir.errors import FileError
from onert_train.losses import Loss
from onert_train.model.model import Model, as_path
from onert_train.training.scheduling.choice import HOW_TO_MEASURE, Costs, label
from onert_train.training.scheduling.timing import time_layers, time_side_by_side, time_transfers
from onert_train.training.scheduling.workload import Workload

__all__ = ["measure", "schedule"]


def measure(
    model: Model,
    path: str | os.PathLike[str] = "exec_time.json",
    *,
    backends: str | Sequence[str | Backend] | None,
    loss: str | Loss | Sequence[str | Loss] | None = None,
    trainable: Trainable = "all",
    batch_size: int = 1,
    executor: str = "linear",
    threads: int | None = None,
) -> None:
    """Times inference or, given a loss, a training step on random data, and merges the times into `path`.

    It times each layer on each backend, each transfer, and the placements among which `schedule` chooses.
    """
    file = as_path(path)
    workload = Workload(model, Target.parse(backends, executor, threads), loss, trainable, batch_size)
    _stored(file)  # A file that cannot be added to is refused before the wait.

    found: dict[tuple[Key, int], list[float]] = defaultdict(list)
    for backend in workload.backends:
        layer_times = time_layers(workload, backend)
        for layer in workload.layers:
            time = layer_times.get(layer.origin.position, 0.0) if backend in layer.backends else UNSUPPORTED
            found[workload.key(layer, backend), layer.nbytes].append(time)
    for key, nbytes, time in time_transfers(workload):
        found[key, nbytes].append(time)
    times = _stored(file)
    for (key, nbytes), alike in found.items():
        times.record(key, nbytes, fmean([time for time in alike if time != UNSUPPORTED] or alike))
    times.write(file)

    costs = Costs(workload, times, file)
    placements = {label(each): each for each in (*costs.singles, costs.proposal)}
    invocations = time_side_by_side([workload.runner(each, executor) for each in placements.values()])
    times = _stored(file)
    times.replace_runs(workload.setting, dict(zip(placements, invocations, strict=True)))
    times.write(file)


def schedule(
    model: Model,
    path: str | os.PathLike[str] = "exec_time.json",
    *,
    backends: str | Sequence[str | Backend] | None,
    loss: str | Loss | Sequence[str | Loss] | None = None,
    trainable: Trainable = "all",
    batch_size: int = 1,
    executor: str = "linear",
    threads: int | None = None,
) -> dict[int | str, str]:
    """Chooses a backend for each layer, by the times in `path`: the `placement` for these same settings."""
    file = as_path(path)
    workload = Workload(model, Target.parse(backends, executor, threads), loss, trainable, batch_size)
    if not os.path.lexists(file):
        raise FileError(f"{file} does not exist. {HOW_TO_MEASURE}")
    return workload.with_loss(Costs(workload, ExecTimes.read(file), file).choose())


def _stored(file: Path) -> ExecTimes:
    return ExecTimes.read(file) if os.path.exists(file) else ExecTimes()  # noqa: PTH110 (it never raises)
