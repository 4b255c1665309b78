"""onert's exec_time.json: backend, operator, "0" or "1" (quantized), then pairs of bytes and microseconds.

onert skips the backends that it does not know, but can parse no other shape. So whatever we add, the version
included, is a further "backend" of that same shape. docs/file-formats.md describes them.
"""

from __future__ import annotations

import json
from bisect import bisect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onert_train.files.atomic import replacing
from onert_train.files.snapshots import map_file
from onert_train.ir.errors import FileError

UNSUPPORTED = 2**31 - 1
VERSION = 1

_OURS = "onert_train"
# onert's names for the TFLite operators that it does not simply spell in camel case, and for ONNX's.
_OPERATORS = {
    "AVERAGE_POOL_2D": "AvgPool2D",
    "CONCATENATION": "Concat",
    "MEAN": "ReduceMean",
    "SUM": "ReduceSUM",
    "PADV2": "Pad",
    "RELU": "ReLU",
    "RELU6": "ReLU",
    "RELU_N1_TO_1": "ReLU",
    "AveragePool": "AvgPool2D",
    "Conv": "Conv2D",
    "Gemm": "FullyConnected",
    "MaxPool": "MaxPool2D",
    "Relu": "ReLU",
    "Sigmoid": "Logistic",
}


class Key(NamedTuple):
    backend: str
    operator: str  # For a transfer, the destination.
    quantized: bool = False


def operator_name(kind: str) -> str:
    """Returns onert's name for a kind of layer: Conv2D for CONV_2D."""
    return _OPERATORS.get(kind) or (kind.title().replace("_", "") if kind.isupper() else kind)


def layer_key(backend: str, operator: str, quantized: bool, training: bool) -> Key:
    return Key(_spelled(backend) + ("/training" if training else ""), operator, quantized)


def transfer_key(source: str, destination: str) -> Key:
    return Key(_spelled(source), _spelled(destination))


def _spelled(backend: str) -> str:
    return "cpu" if backend == "native" else backend


class ExecTimes:
    """Microseconds by key and size. Entries that mean nothing to us are kept as they are."""

    def __init__(self) -> None:
        self._times: dict[Key, dict[int, int]] = {}

    def record(self, key: Key, nbytes: int, microseconds: float) -> None:
        """Averages the time with the stored one. A change in what is supported replaces it."""
        new = UNSUPPORTED if microseconds == UNSUPPORTED else _whole(microseconds)
        times = self._times.setdefault(key, {})
        old = times.get(nbytes, new)
        times[nbytes] = new if UNSUPPORTED in (old, new) else (old + new) // 2

    def lookup(self, key: Key, nbytes: int) -> float | None:
        """Interpolates the time between the two nearest sizes. Returns `UNSUPPORTED`, or None if never measured."""
        times = self._times.get(key, {})
        if not times or nbytes in times:
            return times.get(nbytes)
        sizes = sorted(size for size, time in times.items() if time != UNSUPPORTED)
        if len(sizes) < 2:
            return times[sizes[0]] if sizes else UNSUPPORTED
        at = min(max(bisect(sizes, nbytes), 1), len(sizes) - 1)
        low, high = sizes[at - 1 : at + 1]
        time = times[low] + (times[high] - times[low]) * (nbytes - low) / (high - low)
        # Noise can make the line fall, but more work is never faster.
        return min(max(time, times[high] if nbytes > high else 1), UNSUPPORTED - 1)

    def runs(self, setting: str) -> dict[str, int]:
        """Returns the whole model's time under each placement that was tried in this setting."""
        section = f"{_OURS}/{setting}"
        return {
            key.operator: times[0]
            for key, times in self._times.items()
            if key.backend == section and 0 in times
        }

    def replace_runs(self, setting: str, runs: Mapping[str, float]) -> None:
        """Replaces them without averaging: only times that were taken side by side can be compared."""
        section = f"{_OURS}/{setting}"
        self._times = {key: times for key, times in self._times.items() if key.backend != section}
        self._times.update({Key(section, placement): {0: _whole(time)} for placement, time in runs.items()})

    def write(self, path: Path) -> None:
        tree: dict[str, dict[str, dict[str, Any]]] = {}
        for key, times in (self._times | {_VERSION_KEY: {0: VERSION}}).items():
            by_type = tree.setdefault(key.backend, {}).setdefault(key.operator, {})
            by_type[str(int(key.quantized))] = sorted(times.items())
        sections = [
            f"  {json.dumps(backend)}: {{\n"
            + ",\n".join(f"    {json.dumps(name)}: {json.dumps(each)}" for name, each in operators.items())
            + "\n  }"
            for backend, operators in sorted(tree.items())
        ]
        with replacing(path) as file:
            file.write(("{\n" + ",\n".join(sections) + "\n}\n").encode())

    @staticmethod
    def read(path: Path) -> ExecTimes:
        found = ExecTimes()
        try:
            tree = json.loads(map_file(path).tobytes())
            for backend, operators in _items(tree, "the top level"):
                for operator, by_type in _items(operators, repr(backend)):
                    where = f"{operator!r} of {backend!r}"
                    for flag, pairs in _items(by_type, where):
                        if flag not in ("0", "1") or not (type(pairs) is list and all(map(_is_pair, pairs))):
                            raise ValueError(f'{where} must map "0" or "1" to pairs of whole numbers')
                        found._times[Key(backend, operator, flag == "1")] = dict(pairs)
        except (ValueError, RecursionError) as error:
            raise FileError(
                f"{path} is damaged, or is no exec_time.json: {error}. "
                "Name another file, or delete it and measure again."
            ) from None
        # onert's own files have no version.
        version = found._times.get(_VERSION_KEY, {}).get(0, 1)
        if version > VERSION:
            raise FileError(
                f"{path} is of version {version}, but this onert_train reads up to version {VERSION}. "
                "Upgrade it, or measure into another file."
            )
        return found


_VERSION_KEY = Key(_OURS, "version")


def _whole(microseconds: float) -> int:
    return min(max(round(microseconds), 1), UNSUPPORTED - 1)


def _items(node: object, where: str) -> list[tuple[str, Any]]:
    if not isinstance(node, dict):
        raise ValueError(f"{where} must be an object")
    return list(node.items())


def _is_pair(pair: object) -> bool:
    return type(pair) is list and len(pair) == 2 and all(type(n) is int and 0 <= n < 2**63 for n in pair)
