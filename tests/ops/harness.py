"""Turns a sample into graphs and expected values, and compares arrays."""

from functools import cache

import jax
import numpy as np

from onert_train.backends.reference import evaluate
from onert_train.ir import FLOAT32, FLOAT64, Storage, TensorType
from onert_train.ops.value import Tracer
from tests.ops.table import has_gradient

TOLERANCE = {FLOAT32: 2e-5, FLOAT64: 1e-10}


def assert_close(actual, expected, tolerance=None):
    """`expected` may have more precision than `actual`, whose type sets the tolerance."""
    assert actual.shape == expected.shape
    if actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = tolerance or TOLERANCE.get(actual.dtype) or np.finfo(actual.dtype).eps
    with np.errstate(over="ignore"):
        expected = expected.astype(actual.dtype)
    if actual.tobytes() == expected.tobytes():
        return
    # A sum's error follows the size of its terms. The median, so that one huge result excuses no others.
    finite = np.abs(expected[np.isfinite(expected)])
    typical = max(1.0, float(np.median(finite))) if finite.size else 1.0
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * typical)


def widened(arrays):
    return [x.astype(FLOAT64) if x.dtype == FLOAT32 else x for x in arrays]


def upstream_gradient(sample):
    """The `dy` that every gradient test of this sample uses."""
    (y,) = sample.op.output_types(*sample.types)
    return np.asarray(np.random.default_rng(1).normal(size=y.shape), FLOAT32).astype(y.dtype)


def gradient_graph(op, types):
    """The graph from `(*inputs, dy)` to what the gradient rule gives, and the input that each output is for."""
    tracer = Tracer()
    inputs = [tracer.declare(Storage.INPUT, x) for x in types]
    (y,) = tracer.emit(op, *inputs)
    gradients = op.gradient(tracer.declare(Storage.INPUT, y.type), y, *inputs)
    assert len(gradients) == len(inputs)
    positions = [at for at, gradient in enumerate(gradients) if gradient is not None]
    return tracer.finish(gradients[at].index for at in positions), positions


def interpret(graph, arrays):
    """Runs a graph on the reference kernels alone, with no compiler in between."""
    values = {index: operand.data for index, operand in enumerate(graph.operands)}
    values.update(zip(graph.inputs, arrays, strict=True))
    for operation in graph.operations:
        results = evaluate(operation.op, [values[operand] for operand in operation.inputs])
        values.update(zip(operation.outputs, results, strict=True))
    return [values[operand] for operand in graph.outputs]


def rule_gradients(op, arrays, dy):
    """The gradient of each input by the operation's rule, in that input's own shape."""
    types = [TensorType.of(x) for x in arrays]
    graph, positions = gradient_graph(op, types)
    gradients = [np.zeros_like(x) for x in arrays]
    results = interpret(graph, [*arrays, dy.astype(op.output_types(*types)[0].dtype)])
    for at, gradient in zip(positions, results, strict=True):
        assert gradient.dtype == arrays[at].dtype
        gradients[at] = _unbroadcast(gradient, arrays[at].shape)
    return gradients


def _unbroadcast(gradient, shape):
    extra = gradient.ndim - len(shape)
    stretched = [extra + axis for axis, size in enumerate(shape) if size == 1]
    return np.reshape(gradient.sum((*range(extra), *stretched)), shape)


@cache
def _oracle(oracle, sample):
    def outputs_and_gradients(*arrays):
        if not has_gradient(sample):
            return oracle(sample.op, *arrays), ()
        y, pull_back = jax.vjp(lambda *inputs: oracle(sample.op, *inputs), *arrays)
        return y, pull_back(upstream_gradient(sample).astype(y.dtype))

    arrays = widened(sample.arrays())
    # Compiling is most of what the table costs, hence one unoptimized program for each sample.
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(outputs_and_gradients).lower(*arrays).compile({"xla_backend_optimization_level": 0})
        return [[np.asarray(x) for x in jax.tree.leaves(part)] for part in program(*arrays)]


def oracle_outputs(row, sample):
    """In float64."""
    return _oracle(row.oracle, sample)[0]


def oracle_gradients(row, sample):
    """In float64, for `upstream_gradient(sample)`."""
    return _oracle(row.oracle, sample)[1]
