"""The backend, its memory space and its context."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from onert_train.backends.contract import Backend, BackendContext, Kernel, Team
from onert_train.backends.memory import Memory, Space
from onert_train.backends.xla import kernels
from onert_train.backends.xla.faults import find_fault, raise_first
from onert_train.ir import Array, Graph, Op, Operation, Storage, TensorType
from onert_train.ir.errors import OptionError
from onert_train.ops.step import CheckFinite


class Device(Space):
    name = "xla"

    def upload(self, array: Array) -> Any:
        # On a CPU, JAX may adopt the array instead of copying it, so it is given a copy to adopt.
        with jax.enable_x64(True):
            return jax.device_put(np.array(array))

    def download(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def wait(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            tensor.block_until_ready()


DEVICE = Device()


class JittedSequence:
    """Only what is needed outside the sequence is ever stored; XLA plans the rest."""

    def __init__(self, graph: Graph, sequence: Sequence[Operation], memory: Memory) -> None:
        self._graph, self._sequence, self._memory = graph, sequence, memory
        defined = [output for operation in sequence for output in operation.outputs]
        uses = dict.fromkeys(defined, 0)
        for operation in sequence:
            for operand in operation.inputs:
                uses[operand] = uses.get(operand, 0) + 1
        # The variable or accumulator that each result of an overwrite is the new value of.
        self._stores = {
            output: root
            for operation in sequence
            for output in operation.outputs[: operation.op.overwrites]
            if graph.operands[root := _overwritten(graph, output)].storage is not Storage.COMPUTED
        }
        self._exported = {output for output in defined if uses[output] < len(graph.users[output])}
        self._outputs = [output for output in defined if output in self._exported or output in self._stores]
        self._inputs = list(uses)[len(defined) :]
        replaced = set(self._stores.values())
        donated = [
            at
            for at, operand in enumerate(self._inputs)
            if operand in replaced and graph.operands[operand].storage is Storage.VARIABLE
        ]
        self._call = jax.jit(self._trace, donate_argnums=donated)

    def _trace(self, *inputs: Any) -> tuple[list[Any], Any]:
        values, faults = dict(zip(self._inputs, inputs, strict=True)), []
        # GPUs would otherwise round the factors of a float32 matmul to 10 bits.
        with jax.default_matmul_precision("highest"):
            for operation in self._sequence:
                op, arguments = operation.op, [values[operand] for operand in operation.inputs]
                if (fault := find_fault(op, arguments)) is not None:
                    faults.append(fault)
                if not isinstance(op, CheckFinite):
                    results = kernels.compute(op, arguments, self._graph.types(operation.outputs))
                    values.update(zip(operation.outputs, results, strict=True))
        return [values[operand] for operand in self._outputs], jax.numpy.stack(faults) if faults else None

    def _read(self, operand: int) -> Any:
        type, storage, name = self._graph.operands[operand][:3]
        if storage is Storage.VARIABLE:
            return self._memory.variables.read(name, DEVICE)
        if storage is Storage.ACCUMULATOR and operand not in self._memory.loose:
            return DEVICE.upload(np.zeros(type.shape, type.dtype))
        return self._memory.loose[operand]

    def __call__(self, micro_batches: range) -> None:
        # Without this JAX would silently cut int64 and float64 tensors to 32 bits.
        with jax.enable_x64(True):
            results, faults = self._call(*map(self._read, self._inputs))
        for operand, tensor in zip(self._outputs, results, strict=True):
            if operand in self._exported:
                self._memory.loose[operand] = tensor
            if (root := self._stores.get(operand)) is not None:
                if self._graph.operands[root].storage is Storage.VARIABLE:
                    self._memory.variables.write(self._graph.operands[root].name, DEVICE, tensor)
                else:
                    self._memory.loose[root] = tensor
        if faults is not None:
            raise_first(np.asarray(faults))

    def wait(self) -> None:
        variables, operands = self._memory.variables, self._graph.operands
        DEVICE.wait(self._memory.loose[operand] for operand in self._exported)
        for root in self._stores.values():
            is_variable = operands[root].storage is Storage.VARIABLE
            DEVICE.wait(
                [variables.read(operands[root].name, DEVICE) if is_variable else self._memory.loose[root]]
            )


def _overwritten(graph: Graph, operand: int) -> int:
    while (operation := graph.definition(operand)) is not None:
        position = operation.outputs.index(operand)
        if position >= operation.op.overwrites:
            break
        operand = operation.inputs[position]
    return operand


class XlaContext(BackendContext):
    def generate(self, graph: Graph, sequence: Sequence[Operation], memory: Memory) -> Kernel:
        return JittedSequence(graph, sequence, memory)

    def wait(self, kernel: Kernel) -> None:
        assert isinstance(kernel, JittedSequence)
        kernel.wait()


class XlaBackend(Backend):
    name = "xla"
    space = DEVICE

    def __init__(self, option: str = "") -> None:
        if option.lower() not in ("", "nhwc", "nchw"):
            raise OptionError(f"xla takes the layout 'nhwc' or 'nchw' as its option, not {option!r}")
        self.channels_first = option.lower() == "nchw"

    def refusal(self, op: Op, inputs: tuple[TensorType, ...]) -> str | None:
        return None if isinstance(op, CheckFinite) or kernels.has_kernel(op) else "has no kernel for it"

    def context(self, team: Team) -> BackendContext:
        return XlaContext(team)
