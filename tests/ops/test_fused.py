"""The composites that the native backend runs whole, against their own parts in float64."""

from functools import cache

import numpy as np
import pytest

from onert_train.backends.native import NativeBackend, available_isas
from onert_train.compiler.training.autodiff import pullback
from onert_train.ir import INT32, Storage, TensorType
from onert_train.ops.composite import decompose, parts
from onert_train.ops.composites.attention import Attention, RoPE
from onert_train.ops.composites.cross_entropy import LinearCrossEntropy
from onert_train.ops.value import Tracer
from tests.backends.native import fenced
from tests.ops.case import Input, Sample, given, integers, normal
from tests.ops.harness import assert_close, interpret, widened
from tests.support import run_graph


def attention(batch, heads, key_heads, time, size, *masks, keys=None, **attributes):
    op = Attention(size**-0.5, **attributes)
    shapes = [(heads, time), *[(key_heads, keys or op.past + time)] * 2]
    return Sample(op, *(normal(batch, *x, size) for x in shapes), *masks)


def ends(batch, keys):
    """Some keys are hidden from every query, so that some queries see none."""
    return Input(
        TensorType(INT32, (batch, keys)), lambda rng: np.arange(keys) + rng.integers(0, 30, (batch, keys))
    )


def key_bias(*shape):
    return Input(normal(*shape).type, lambda rng: rng.choice([0, 1.5, -1e9, -np.inf], shape))


def rope(shape, table, width, **attributes):
    return Sample(RoPE(width, **attributes), normal(*shape), normal(*table), normal(*table))


def output_layer(rows, width, classes, labels=None, scale=1.0):
    labels = labels or integers(rows, low=-classes, high=classes)
    return Sample(LinearCrossEntropy(True), normal(rows, width, scale=scale), normal(classes, width), labels)


MASKED = {"causal": True, "has_ends": True}
FUSED = [
    attention(2, 2, 2, 5, 3),
    attention(1, 6, 2, 41, 64, causal=True),
    attention(1, 2, 1, 70, 20, causal=True, past=9),
    attention(2, 3, 1, 53, 16, ends(2, 53), **MASKED),
    attention(1, 2, 1, 60, 8, ends(1, 60), integers(1, 60, low=0, high=9), **MASKED, window=3),
    attention(1, 1, 1, 110, 8, given([[110] * 110], INT32), given([range(110)], INT32), **MASKED, window=7),
    attention(2, 4, 2, 1, 8, ends(2, 31), **MASKED, past=30),
    attention(1, 1, 1, 3, 4, given([[0, 0, 0]], INT32), **MASKED),
    attention(2, 2, 2, 50, 12, key_bias(2, 1, 1, 19), keys=19),
    attention(2, 1, 1, 7, 5, normal(7), causal=True),
    attention(2, 4, 2, 29, 8, key_bias(2, 1, 29, 29)),
    attention(1, 2, 2, 50, 33, normal(2, 50, 121), keys=121, zeroes_blind=False),
    attention(2, 2, 2, 9, 4, given(np.tri(9, 9, -1) * 1e9 - 1e9), bias_replaces=True),
    attention(2, 1, 1, 3, 4, given([[[[0, 0, -3e38]]], [[[-3e38] * 3]]]), bias_replaces=True),
    rope((2, 3, 70, 40), (2, 1, 70, 20), 40),
    rope((2, 70, 3, 40), (1, 70, 1, 20), 40, interleaved=True),
    rope((1, 2, 5, 9), (5, 6), 6),
    rope((1, 2, 5, 9), (6,), 6, interleaved=True, transposed=True),
    output_layer(70, 19, 2500),
    output_layer(5, 8, 1030, scale=30),  # Overflows an unshifted exp.
    output_layer(3, 4, 5, given([-1, 5, -1], INT32)),
]
IN_PARTS = [
    attention(1, 2, 1, 5, 4, softcap=2.0, causal=True),
    attention(1, 2, 2, 5, 4, normal(5, 1)),
    rope((1, 2, 5, 4), (1,), 4),
]


def each(samples):
    return pytest.mark.parametrize("sample", samples, ids=lambda sample: str(sample).replace(" ", ""))


@cache
def by_rule(op, types):
    """The graph from `(*inputs, dy)` to the outputs and the rule's gradients."""
    tracer = Tracer()
    inputs = [tracer.declare(Storage.INPUT, x) for x in types]
    outputs = tracer.emit(op, *inputs)
    dys = [tracer.declare(Storage.INPUT, outputs[0].type), *[None] * len(outputs[1:])]
    gradients = op.gradient(*dys, *outputs, *inputs)[: op.differentiated]
    return tracer.finish(x.index for x in (*outputs, *gradients))


@cache
def by_parts(sample):
    """The arrays for `by_rule`, and what the decomposition and its derivative make of them."""
    arrays = sample.arrays()
    dy = np.random.default_rng(1).normal(size=sample.op.output_types(*sample.types)[0].shape)
    graph = decompose(parts(sample.op, tuple(map(TensorType.of, widened(arrays)))))
    backward = pullback(graph, [0], range(sample.op.differentiated))
    expected = [*interpret(graph, widened(arrays)), *interpret(backward, [*widened(arrays), dy])]
    return [*arrays, dy.astype(np.float32)], expected, graph


@pytest.mark.parametrize("isa", available_isas())
@each(FUSED)
def test_the_kernels_agree_with_the_parts(sample, isa, monkeypatch):
    monkeypatch.setenv("ONERT_TRAIN_ISA", isa)
    assert NativeBackend().refusal(sample.op, sample.types) is None
    arrays, expected, _ = by_parts(sample)
    for threads in (1, 3):
        results = run_graph(by_rule(sample.op, sample.types), arrays, ("native",), threads)
        for result, reference in zip(results, expected, strict=True):
            assert_close(result, reference, 1e-4)


@each([sample for sample in FUSED if not isinstance(sample.op, LinearCrossEntropy)])
def test_the_kernels_keep_within_their_tensors(sample):
    graph, (arrays, expected, _) = by_rule(sample.op, sample.types), by_parts(sample)
    results, _ = fenced.run(graph, dict(zip(graph.inputs, arrays, strict=True)), 2)
    assert_close(results[-1], expected[-1], 1e-4)


@each(IN_PARTS)
def test_other_cases_run_in_parts(sample):
    assert NativeBackend().refusal(sample.op, sample.types)
    arrays, expected, _ = by_parts(sample)
    results = run_graph(by_rule(sample.op, sample.types), arrays, ("native", "reference"), 1)
    for result, reference in zip(results, expected, strict=True):
        assert_close(result, reference)


@each(FUSED + IN_PARTS)
def test_the_rule_matches_finite_differences(sample):
    (*arrays, dy), _, forward = by_parts(sample)
    arrays, count, rng = widened(arrays), sample.op.differentiated, np.random.default_rng(2)
    rule = decompose(by_rule(sample.op, tuple(map(TensorType.of, arrays))))
    for at, gradient in enumerate(interpret(rule, [*arrays, dy.astype(float)])[-count:]):
        step = 1e-6 * rng.normal(size=gradient.shape)
        up, down = (
            interpret(forward, [*arrays[:at], arrays[at] + x, *arrays[at + 1 :]])[0] for x in (step, -step)
        )
        assert np.vdot(gradient, step) == pytest.approx(np.vdot(up - down, dy) / 2, rel=1e-5, abs=1e-11)
