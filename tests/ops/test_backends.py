"""Every backend and instruction set against the reference kernels, for each operation and its gradient."""

import tracemalloc

import numpy as np
import pytest

from onert_train.backends.native import available_isas
from onert_train.backends.reference import ReferenceBackend, evaluate
from onert_train.ir import BOOL, FLOAT32, INT32, INT64, Storage, TensorType
from onert_train.ir.errors import NonFiniteError
from onert_train.ops.comparison import Comparison, Logical, Select
from onert_train.ops.elementwise import Cast, Elementwise, Mul, Sub
from onert_train.ops.indexing import ArgMax, Gather, ScatterAdd
from onert_train.ops.labels import AgainstLabels, OneHot
from onert_train.ops.movement import Copy, Movement
from onert_train.ops.normalization import DropoutMask
from onert_train.ops.step import CheckFinite
from onert_train.ops.value import Tracer
from tests.ops.harness import assert_close, gradient_graph, interpret, upstream_gradient
from tests.ops.table import each_sample, has_gradient
from tests.support import run_graph

# Three divides few sizes, so the threads get unequal shares.
THREADS = (1, 3)
ON_MASKS_AND_INDICES = (
    Comparison,
    Logical,
    Select,
    Cast,
    Sub,
    Mul,
    Movement,
    Gather,
    ScatterAdd,
    ArgMax,
    DropoutMask,
)


@pytest.fixture(params=["reference", "xla", *(f"native-{isa}" for isa in available_isas())])
def backend(request, monkeypatch):
    name, _, isa = request.param.partition("-")
    if isa:
        monkeypatch.setenv("ONERT_TRAIN_ISA", isa)
    return name


def thread_counts(backend):
    return THREADS if backend == "native" else (1,)


def native_must_run(sample):
    """Tensors that are not empty: of float32, or of the types of masks and indices where those are usual."""
    inputs = INT32 if isinstance(sample.op, OneHot) else FLOAT32
    outputs = sample.op.output_types(*sample.types)
    typed = all(x.dtype == inputs for x in sample.types) and all(y.dtype == FLOAT32 for y in outputs)
    if isinstance(sample.op, (*ON_MASKS_AND_INDICES, AgainstLabels)):
        typed = {x.dtype for x in (*sample.types, *outputs)} <= {BOOL, INT32, INT64, FLOAT32}
    return typed and all(x.size for x in (*sample.types, *outputs))


def backends_for(backend, sample):
    """`backend` alone, so that a refusal fails the test, unless the sample allows for one."""
    may_refuse = backend in sample.refused_by or (backend == "native" and not native_must_run(sample))
    return (backend, "reference") if may_refuse else (backend,)


def assert_all_close(actual, expected):
    for result, reference in zip(actual, expected, strict=True):
        assert result.dtype == reference.dtype
        assert_close(result, reference)


def check_forward(backend, sample, constants):
    """What the operation overwrites are variables. The inputs at `constants` are fixed in the graph."""
    op, arrays, tracer = sample.op, sample.arrays(), Tracer()
    operands, inputs = [], []
    for at, (type, array) in enumerate(zip(sample.types, arrays, strict=True)):
        if at < op.overwrites:
            operands.append(tracer.declare(Storage.VARIABLE, type, f"variable{at}"))
        elif at in constants:
            operands.append(tracer.constant(array))
        else:
            operands.append(tracer.declare(Storage.INPUT, type))
            inputs.append(array)
    graph = tracer.finish(y.index for y in tracer.emit(op, *operands)[op.overwrites :])
    expected = evaluate(op, sample.arrays())
    for threads in thread_counts(backend):
        variables = {f"variable{at}": arrays[at].copy() for at in range(op.overwrites)}
        outputs = run_graph(graph, inputs, backends_for(backend, sample), threads, variables)
        assert_all_close([*variables.values(), *outputs], expected)
    assert [x.tobytes() for x in arrays] == [x.tobytes() for x in sample.arrays()], "an input was changed"


@each_sample()
def test_operation(backend, row, sample):
    check_forward(backend, sample, constants=())


@each_sample(lambda sample: len(sample.inputs) - sample.op.overwrites > 1)
def test_operation_with_a_constant_operand(backend, row, sample):
    """Backends prepare constants ahead of time, on another path."""
    check_forward(backend, sample, constants={len(sample.inputs) - 1})


@each_sample(has_gradient)
def test_gradient(backend, row, sample):
    graph, _ = gradient_graph(sample.op, sample.types)
    arrays = [*sample.arrays(), upstream_gradient(sample)]
    expected = interpret(graph, arrays)
    for threads in thread_counts(backend):
        assert_all_close(run_graph(graph, arrays, backends_for(backend, sample), threads), expected)


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("position", [0, 35_000, -1])
@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_the_finite_check_finds_a_single_fault(backend, fault, position, threads):
    x, tracer = np.ones(70_001, FLOAT32), Tracer()
    x[position] = fault
    variable = tracer.declare(Storage.VARIABLE, TensorType.of(x), "x")
    tracer.emit(CheckFinite(), variable)
    with pytest.raises(NonFiniteError):
        run_graph(tracer.finish([]), [], (backend,), threads, {"x": x})


@each_sample()
def test_a_reference_kernel_keeps_within_the_memory_that_it_declares(row, sample):
    arrays, tracer = sample.arrays(), Tracer()
    outputs = tracer.emit(sample.op, *(tracer.declare(Storage.INPUT, type) for type in sample.types))
    graph = tracer.finish(y.index for y in outputs)
    evaluate(sample.op, arrays)  # The first call may import something.
    tracemalloc.start()
    evaluate(sample.op, arrays)
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert allocated <= ReferenceBackend().allocated_bytes(graph, graph.operations[0])


@each_sample(lambda sample: isinstance(sample.op, Elementwise))
def test_an_elementwise_operation_may_be_written_over_any_of_its_inputs(row, sample):
    arrays = sample.arrays()
    for spent in range(len(arrays)):
        tracer = Tracer()
        inputs = [tracer.declare(Storage.INPUT, type) for type in sample.types]
        inputs[spent] = inputs[spent].apply(Copy())
        graph = tracer.finish([tracer.emit(sample.op, *inputs)[0].apply(Copy()).index])
        assert_all_close(run_graph(graph, arrays, ("native", "reference")), evaluate(sample.op, arrays))
