"""onert's configuration keys, as the runtime arguments of one session."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from onert_train.backends.registry import load_backend
from onert_train.compiler.target import RuntimeArguments
from onert_train.formats.state.exec_time import operator_name
from onert_train.ir.errors import OptionError
from onert_train.model.model import Model

# A package may be a download, so it does not choose where files are written.
_PATH_KEYS = ("WORKSPACE_DIR", "TRACE_FILEPATH", "MINMAX_FILEPATH")
_FALSE = ("", "0", "OFF", "FALSE", "N", "NO")
_ONERT_BACKENDS = ("cpu", "train", "ruy", "xnnpack", "acl_cl", "acl_neon", "gpu_cl", "trix", "ggml", "bcq")
# The operators of onert that stand for several kinds of layer, or are not named after theirs.
_FAMILIES = {
    "BinaryArithmetic": "ADD SUB MUL DIV",
    "BatchMatMul": "BATCH_MATMUL",
    "ArgMinMax": "ARG_MAX ARG_MIN",
    "Comparison": "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL",
    "ElementwiseActivation": "ELU GELU LEAKY_RELU LOGISTIC RELU RELU6 RELU_N1_TO_1 TANH",
    "ElementwiseBinary": "FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM",
    "ElementwiseUnary": "ABS CAST COS DEQUANTIZE EXP FLOOR LOG LOGICAL_NOT NEG QUANTIZE ROUND RSQRT SIN SQRT SQUARE",
    "LSTM": "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM",
    "Pool2D": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "PReLU": "PRELU",
    "Reduce": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
}
_FAMILY_OF = {kind: family for family, kinds in _FAMILIES.items() for kind in kinds.split()}


class Config:
    """The environment over a package's config, as they are when the session is made."""

    def __init__(self, package: Mapping[str, str], backends: str | None = None) -> None:
        for key in filter(package.get, _PATH_KEYS):
            warnings.warn(
                f"{key} in the package's config is ignored. Set it in the environment", stacklevel=2
            )
        self._environment = {key: value for key, value in os.environ.items() if value}
        self._values = {key: value for key, value in package.items() if key not in _PATH_KEYS}
        self._values |= self._environment
        if not isinstance(backends, str | None):
            raise OptionError(f"backends must be a text such as 'cpu;xla', but is {backends!r}")
        if backends:
            self._values["BACKENDS"] = backends

    def text(self, key: str) -> str:
        return self._values.get(key, "")

    def is_on(self, key: str) -> bool:
        return self.text(key).upper() not in _FALSE

    def is_from_package(self, key: str) -> bool:
        return key not in self._environment

    @property
    def workspace(self) -> Path:
        return Path(self.text("WORKSPACE_DIR"))

    def runtime(self, model: Model) -> RuntimeArguments:
        return {
            "backends": self._backends(),
            "placement": self._placement(model),
            "executor": self._choice("EXECUTOR", "Linear", "Dataflow", "Parallel"),
            "planner": self._choice("CPU_MEMORY_PLANNER", "WIC", "FirstFit", "Bump"),
            "threads": self._count("NUM_THREADS"),
            "sequence_limit": self._count("OP_SEQ_MAX_NODE"),
        }

    def _choice(self, key: str, default: str, *others: str) -> str:
        chosen = (self.text(key) or default).lower()
        if chosen not in map(str.lower, (default, *others)):
            raise OptionError(f"{key} is {self.text(key)!r}; choose from {default}, {', '.join(others)}")
        return chosen

    def _count(self, key: str) -> int | None:
        """Reads a whole number, or None for onert's "default" and "unlimited", which are -1 and 0."""
        if not re.fullmatch(r"(-1|[0-9]{1,9})?", text := self.text(key)):
            raise OptionError(f"{key} is {text!r}; give a whole number, or -1 for the default")
        return max(int(text or 0), 0) or None

    def _backend(self, key: str, name: str) -> str:
        if name in _ONERT_BACKENDS:
            return "native"
        if name == "xla" and self._choice("ACL_LAYOUT", "NHWC", "NCHW", "none") == "nchw":
            name = "xla:nchw"
        with _naming(key):
            load_backend(name)
        return name

    def _backends(self) -> list[str]:
        loaded, errors = [], []
        for name in _items(self.text("BACKENDS")) or ["cpu"]:
            try:
                loaded.append(self._backend("BACKENDS", name))
            except OptionError as error:
                errors.append(error)
        if not loaded:
            raise errors[0]
        for skipped in errors:
            warnings.warn(f"{skipped}. It is skipped", stacklevel=2)
        first = [self._backend("OP_BACKEND_ALLOPS", name) for name in _items(self.text("OP_BACKEND_ALLOPS"))]
        return list(dict.fromkeys([*first, *loaded, "reference"]))

    def _placement(self, model: Model) -> dict[int, str]:
        placement = {}
        for layer in model.layers:
            for operator in filter(None, (_FAMILY_OF.get(layer.kind), operator_name(layer.kind))):
                if name := self.text(key := f"OP_BACKEND_{operator}"):
                    placement[layer.position] = self._backend(key, name)
        for item in _items(self.text("OP_BACKEND_MAP")):
            if not (pair := re.fullmatch(r"([0-9]{1,9})\s*=\s*(\S+)", item)):
                raise OptionError(f"OP_BACKEND_MAP holds {item!r}; write it as 0=cpu;1=xla")
            if int(pair[1]) < len(model.layers):
                placement[int(pair[1])] = self._backend("OP_BACKEND_MAP", pair[2])
        return placement


def _items(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(";"))))


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise OptionError(f"{key}: {error}") from None
