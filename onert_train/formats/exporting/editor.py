"""A model file that is being restructured, in terms that all formats share. The result is read like any file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from enum import Enum, auto
from itertools import count
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from onert_train.formats.importing.tracing import FileTracer
from onert_train.ir import INT32, Array, DType, Graph
from onert_train.ir.errors import OptionError
from onert_train.ir.quantization import Quantization
from onert_train.model.model import Model
from onert_train.ops.composite import outlined

Key = TypeVar("Key", int, str)  # What the format calls a tensor by.

Step: TypeAlias = Literal["gather", "expand", "sum", "mean", "add", "mul", "div"]  # Of pooling.

KERNEL, BIAS = "head/kernel", "head/bias"
# Added to the count of a mask's ones: it changes no whole number, and spares an empty mask 0 / 0.
_COUNT_GUARD = np.array(1e-9, np.float32)


class Role(Enum):
    LAYER = auto()  # Takes an input, a kernel and maybe a bias.
    SIZED_LAYER = auto()  # Takes the shape of its result, a kernel, an input and maybe a bias.
    MATMUL = auto()  # Takes an input and a kernel.
    ADD = auto()
    SIGMOID = auto()
    SOFTMAX = auto()
    RESHAPE = auto()  # Its second input is the shape.
    RESIZE = auto()  # Its fourth input, if any, is the shape.
    JOIN = auto()  # Puts its inputs end to end.
    RELAY = auto()  # Hands on its first input's elements.
    OTHER = auto()


class FileOperator(NamedTuple):
    """One of the main graph's operators. It knows its tensors as operands of the editor's graph."""

    position: int
    role: Role
    inputs: tuple[int | None, ...]
    output: int | None
    feeders: tuple[int | None, ...]  # For each input that the model's inputs affect: the node that gives it.
    is_constant: tuple[bool, ...]  # For each input: whether it is the same for all data and at all shapes.


class Pooling(NamedTuple):
    """What makes a vector of each sample's features."""

    axes: tuple[int, ...]
    takes_first: bool = False  # Along its one axis, in place of the mean.
    mask: int | None = None  # The position of the model's input that weights the mean.
    channel: int = -1  # The axis that the mask lacks.


class FileEditor(ABC, Generic[Key]):
    """`graph` and `nodes` describe the file as it was, whatever has been changed since."""

    def __init__(
        self,
        tracer: FileTracer,
        graph: Graph,
        inputs: Sequence[Key],
        layers: Iterable[tuple[Role, Sequence[Key], Sequence[Key]]],
    ) -> None:
        self.graph, self._tracer = outlined(graph), tracer
        operands = dict(tracer.scope)
        self._keys: dict[int, Key] = {operands[key]: key for key in inputs}
        varying: dict[Key, int | None] = dict.fromkeys(inputs)
        self.nodes: list[FileOperator] = []
        for position, (role, reads, writes) in enumerate(layers):
            given, output = tuple(map(operands.get, reads)), operands.get(writes[0]) if writes else None
            is_constant = tuple([key not in varying for key in reads])
            self.nodes.append(
                FileOperator(position, role, given, output, tuple(map(varying.get, reads)), is_constant)
            )
            varying.update(dict.fromkeys(() if all(is_constant) else writes, position))
            self._keys.update({operands[key]: key for key in writes if key in operands})

    def known(self, operand: int) -> Array | None:
        """Returns the operand's content, if it needs no data."""
        return self._tracer.known(self._tracer.value(operand))

    def _key(self, operand: int) -> Key:
        if operand not in self._keys:
            raise OptionError(
                "the chosen output is a step inside an operator. Give the tensor's name instead"
            )
        return self._keys[operand]

    def bias_dtype(self, activations: DType) -> DType:
        """Returns the integer type of a layer's bias, given that of its input."""
        return INT32

    @abstractmethod
    def set_input(
        self, node: int, slot: int, array: Array, quantization: Quantization | None = None, name: str = ""
    ) -> str:
        """Gives the node a constant of its own, from real values. Returns the name that it got."""

    @abstractmethod
    def resize(self, node: int, axis: int, size: int) -> None:
        """Changes what the file declares of the node's result."""

    @abstractmethod
    def set_parts(self, node: int, axis: int, parts: Sequence[range]) -> None:
        """Makes a slice or a split take these parts of the axis, one for each of its results."""

    @abstractmethod
    def set_range(self, node: int, low: Array, high: Array) -> None:
        """Changes the range of the node's result, if that is quantized."""

    @abstractmethod
    def use_softmax(self, node: int) -> None:
        """Makes a sigmoid a softmax along the last axis."""

    @abstractmethod
    def use_sigmoid(self, node: int) -> None:
        """Makes a softmax a sigmoid."""

    def append_head(self, features: int, pooling: Pooling, kernel: Array, bias: Array) -> list[str]:
        """Makes a dense layer on the pooled operand the only output. Returns the names of its weights."""
        x, axes, emit = self._cut_at(features), pooling.axes, self._emit
        if pooling.takes_first:
            x = emit("gather", [x, np.zeros((), INT32)], axes)
        elif pooling.mask is not None:
            mask = emit("expand", [self._as_float(self.graph.inputs[pooling.mask])], (pooling.channel,))
            total, ones = emit("sum", [emit("mul", [x, mask])], axes), emit("sum", [mask], axes)
            x = emit("div", [total, emit("add", [ones, _COUNT_GUARD])])
        elif axes:
            x = emit("mean", [x], axes)
        return self._end_with_dense(x, features, kernel, bias)

    @abstractmethod
    def _cut_at(self, operand: int) -> Key:
        """Drops what serves only the old outputs, and returns the operand as float32."""

    @abstractmethod
    def _as_float(self, operand: int) -> Key: ...

    @abstractmethod
    def _emit(self, step: Step, inputs: Sequence[Key | Array], axes: tuple[int, ...] = ()) -> Key:
        """Appends an operator. "expand" adds the axes, and any other removes them."""

    @abstractmethod
    def _end_with_dense(self, x: Key, features: int, kernel: Array, bias: Array) -> list[str]: ...

    @abstractmethod
    def finish(self) -> Model:
        """Returns the new file, without the old head. An export makes its metadata true."""


def free_name(stem: str, taken: Container[str]) -> str:
    return next(name for name in (f"{stem}_{n}" if n else stem for n in count()) if name not in taken)
