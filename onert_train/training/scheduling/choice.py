"""Turns stored times into the scheduler's costs, and decides whether to trust what it proposes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

from onert_train.compiler.lowering.scheduler import Machine, Task, earliest_finish, predict
from onert_train.compiler.target import Target
from onert_train.formats.state.exec_time import UNSUPPORTED, ExecTimes, transfer_key
from onert_train.ir.errors import FileError
from onert_train.training.scheduling.timing import HOST, space_name
from onert_train.training.scheduling.workload import Layer, Workload

HOW_TO_MEASURE = (
    "Make the measurements with ot.measure(model, path, ...) or `onert-train profile` and `exec_time`, "
    "with the same backends and, for training, a loss and the same trainable weights."
)

# A mixed placement must take no more than this share of the best single backend's time: when both were timed,
_MEASURED_SHARE = 0.95
# and when they are sums over layers, which know nothing of fusion or replicas.
_PREDICTED_SHARE = 0.7
# onert's guess for a transfer that was never timed.
_BYTES_PER_MICROSECOND = 400
# The microseconds that a change of backend costs in calls from Python and in waking a worker.
_HANDOVER = {"linear": 20.0, "dataflow": 20.0, "parallel": 100.0}


def label(placement: Mapping[int, str]) -> str:
    """Writes a placement as onert's OP_BACKEND_MAP spells one."""
    return ";".join(f"{position}={backend}" for position, backend in sorted(placement.items()))


class Costs:
    def __init__(self, workload: Workload, times: ExecTimes, path: Path) -> None:
        self._workload, self._times, self._path = workload, times, path
        self._tasks = [Task(self._layer_times(each), each.inputs, each.results) for each in workload.layers]
        executor = workload.target.executor
        self._machine = Machine(cache(self._transfer), HOST, executor == "parallel", _HANDOVER[executor])

    @cached_property
    def singles(self) -> list[dict[int, str]]:
        """Places on each backend in turn everything that it supports, and the rest on the first that does."""
        return [
            self._placement([name if name in task.times else next(iter(task.times)) for task in self._tasks])
            for name in self._workload.backends
        ]

    @cached_property
    def proposal(self) -> dict[int, str]:
        return self._placement(earliest_finish(self._tasks, self._machine).backends)

    def choose(self) -> dict[int, str]:
        invocations = self._times.runs(self._workload.setting)
        if all(label(single) in invocations for single in self.singles):
            # The proposal that was timed: later measurements may since have led to another.
            tried = [placement for placement in map(self._parse, invocations) if placement is not None]
            return self._fastest([(each, invocations[label(each)]) for each in tried], _MEASURED_SHARE)
        candidates = [*self.singles, self.proposal]
        return self._fastest([(each, self._predict(each)) for each in candidates], _PREDICTED_SHARE)

    def _fastest(self, timed: Sequence[tuple[dict[int, str], float]], share: float) -> dict[int, str]:
        return min(timed, key=lambda each: each[1] * (share if each[0] in self.singles else 1))[0]

    def _predict(self, placement: Mapping[int, str]) -> float:
        # Backends that compete for the same cores gain nothing by running at once.
        cores = Target.parse(list(self._workload.target.backends.values())).threads
        has_room = self._workload.target.threads * len(set(placement.values())) <= cores
        machine = replace(self._machine, parallel=self._machine.parallel and has_room)
        backends = [placement.get(layer.origin.position, HOST) for layer in self._workload.layers]
        return predict(self._tasks, machine, backends)

    def _placement(self, backends: Sequence[str]) -> dict[int, str]:
        pairs = zip(self._workload.layers, backends, strict=True)
        return dict(sorted((layer.origin.position, backend) for layer, backend in pairs if layer.backends))

    def _parse(self, text: str) -> dict[int, str] | None:
        """Returns the placement with this label, unless it cannot be used."""
        named = dict(entry.partition("=")[::2] for entry in text.split(";"))
        backends = [named.get(str(layer.origin.position), HOST) for layer in self._workload.layers]
        is_supported = all(name in task.times for name, task in zip(backends, self._tasks, strict=True))
        placement = self._placement(backends)
        return placement if is_supported and label(placement) == text else None

    def _layer_times(self, layer: Layer) -> dict[str, float]:
        if not layer.backends:
            # Control flow, or a layer that backends must share: lowering places it.
            return {HOST: 0.0}
        found = {}
        for backend in layer.backends:
            time = self._times.lookup(self._workload.key(layer, backend), layer.nbytes)
            if time is None:
                kind = "training" if self._workload.is_training else "inference"
                raise FileError(
                    f"{self._path} has no {kind} time for {layer.origin} on {backend}. {HOW_TO_MEASURE}"
                )
            if time != UNSUPPORTED:
                found[backend] = time
        if not found:
            raise FileError(
                f"{self._path} marks {layer.origin} as unsupported on every backend. {HOW_TO_MEASURE}"
            )
        return found

    def _transfer(self, source: str, destination: str, nbytes: int) -> float:
        if space_name(self._workload, source) == space_name(self._workload, destination):
            return 0.0
        one_way = partial(self._one_way, 2 * nbytes)
        # In training, a gradient of the same size comes back.
        return one_way(source, destination) + (
            one_way(destination, source) if self._workload.is_training else 0
        )

    def _one_way(self, size: int, source: str, destination: str) -> float:
        time = self._times.lookup(transfer_key(source, destination), size)
        return size / _BYTES_PER_MICROSECOND if time is None else time
