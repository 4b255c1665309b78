"""Runs a graph on the native backend with every tensor fenced in, and compares it with the reference."""

import ctypes
import mmap

import numpy as np

from onert_train.backends.contract import PartialGraph, Team
from onert_train.backends.memory import Memory, Place, Variables
from onert_train.backends.native import NativeBackend
from onert_train.backends.reference import evaluate
from onert_train.ir import FLOAT32, Graph, Operand, Storage, TensorType, verify
from onert_train.ops.value import Tracer

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
SENTINEL = 0xFF  # Four of them are a NaN.


def fenced(nbytes):
    """The sentinels before a buffer, and the buffer, which ends where an unreadable page begins."""
    end = (nbytes // mmap.PAGESIZE + 2) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert _mprotect(pages.ctypes.data + end, mmap.PAGESIZE, 0) == 0
    pages[:end] = SENTINEL
    return pages[: end - nbytes], pages[end - nbytes : end]


class Case:
    """A graph under construction, with a value for each input."""

    def __init__(self, seed):
        self.random, self.tracer, self.arrays = np.random.default_rng(seed), Tracer(), {}

    def integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def given(self, array, dtype=FLOAT32):
        array = np.asarray(array, dtype)
        value = self.tracer.declare(Storage.INPUT, TensorType.of(array))
        self.arrays[value.index] = array
        return value

    def normal(self, *shape):
        return self.given(self.random.normal(size=shape))

    def check(self, *outputs, tolerance=2e-5):
        """Returns the operations that ran."""
        graph = self.tracer.finish(y.index for y in outputs)
        values = {
            index: x.astype(np.float64) if x.dtype == FLOAT32 else x for index, x in self.arrays.items()
        }
        for operation in graph.operations:
            results = evaluate(operation.op, [values[x] for x in operation.inputs])
            values.update(zip(operation.outputs, results, strict=True))
        for threads in (1, 2, 3):
            results, operations = run(graph, self.arrays, threads)
            for result, y in zip(results, graph.outputs, strict=True):
                if result.dtype != FLOAT32:
                    np.testing.assert_array_equal(result, values[y], strict=True)
                    continue
                scale = np.abs(values[y][np.isfinite(values[y])]).max(initial=1)
                np.testing.assert_allclose(result, values[y], rtol=tolerance, atol=tolerance * scale)
        return operations


def _lower(graph, context):
    placed = graph.with_operations(each._replace(backend="native") for each in graph.operations)
    part = PartialGraph(placed, "native")
    context.optimize(part)
    graph = part.finish()
    verify(graph)
    operands, operations = list(graph.operands), []
    for operation in graph.operations:
        if nbytes := context.scratch_bytes(graph, operation):
            operands.append(Operand(TensorType(np.dtype(np.uint8), (nbytes,))))
            operation = operation._replace(scratch=len(operands) - 1)
        operations.append(operation)
    return Graph(tuple(operands), tuple(operations), graph.inputs, graph.outputs)


def run(graph, arrays, threads):
    context = NativeBackend().context(Team(threads))
    graph = _lower(graph, context)
    places = {index: Place(index, 0) for index in range(len(graph.operands))}
    for operation in graph.operations:
        for at in range(operation.op.overwrites or operation.op.is_view):
            places[operation.outputs[at]] = places[operation.inputs[at]]
    memory, margins = Memory(graph, places, len(places), Variables({})), []
    for region in {place.region for place in places.values()}:
        margin, buffer = fenced(graph.operands[region].type.nbytes)
        margins.append(margin)
        memory.bind(region, buffer)
    constants = {at: x.data for at, x in enumerate(graph.operands) if x.data is not None}
    for index, array in (constants | arrays).items():
        memory.array(index)[...] = array
    operations = [each for each in graph.operations if not each.op.is_view]
    context.generate(graph, operations, memory)(range(1))
    assert all((margin == SENTINEL).all() for margin in margins)
    return [memory.array(y) for y in graph.outputs], operations
