"""What `rewrite` promises to every rule."""

import numpy as np
import pytest

from onert_train.ir import FLOAT32, Storage, TensorType, verify
from onert_train.ops.elementwise import Add, Exp, Mul, Neg, Sub
from onert_train.ops.rewriting import Pattern, Rule, rewrite
from onert_train.ops.step import Assign
from onert_train.ops.value import Tracer
from tests.support import run_graph

TYPE = TensorType(FLOAT32, (3,))
SUBTRACT = Rule(
    Pattern(Add, "a", Pattern(Neg, "b")),
    lambda rewriter, match: rewriter.value(match.operands["a"]) - rewriter.value(match.operands["b"]),
)


def traced(function):
    tracer = Tracer()
    return tracer.finish(y.index for y in function(*(tracer.declare(Storage.INPUT, TYPE) for _ in "ab")))


def kinds(graph):
    verify(graph)
    return [type(each.op) for each in graph.pruned().operations]


@pytest.mark.parametrize("function", [lambda a, b: [(a + -b).exp()], lambda a, b: [(-b + a).exp()]])
def test_a_pattern_matches_a_sum_in_either_order(function):
    graph, (a, b) = rewrite(traced(function), [SUBTRACT]), np.float32([[1, 2, 3], [3, 1, 2]])
    assert kinds(graph) == [Sub, Exp]
    np.testing.assert_allclose(run_graph(graph, [a, b])[0], np.exp(a - b), rtol=1e-6)


@pytest.mark.parametrize("function", [lambda a, b: [a + (n := -b), n], lambda a, b: [(a + (n := -b)) * n]])
def test_a_value_that_is_needed_elsewhere_is_not_fused_away(function):
    graph = traced(function)
    assert rewrite(graph, [SUBTRACT]) is graph


def test_a_name_that_stands_twice_is_one_operand():
    square = Rule(Pattern(Mul, "x", "x"), lambda rewriter, match: -rewriter.value(match.operands["x"]))
    assert kinds(rewrite(traced(lambda a, b: [a * a, a * b]), [square])) == [Neg, Mul]


def test_a_read_does_not_move_past_an_overwrite():
    tracer = Tracer()
    a, weight = tracer.declare(Storage.INPUT, TYPE), tracer.declare(Storage.VARIABLE, TYPE, "weight")
    negated = -weight
    weight.apply(Assign(), a)
    graph = tracer.finish([(a + negated).index])
    assert rewrite(graph, [SUBTRACT]) is graph


def test_readers_skip_an_operation_that_became_its_input():
    drop = Rule(Neg, lambda rewriter, match: rewriter.value(match.operation.inputs[0]))
    graph = rewrite(traced(lambda a, b: [-a.exp() * b]), [drop])
    assert kinds(graph) == [Exp, Mul]
