import numpy as np
import pytest

import onert_train as ot
from onert_train.compiler.passes.simplify import simplify
from onert_train.ops.maths import Erf, PRelu
from onert_train.ops.reduction import Max
from tests.ops.harness import interpret

RANDOM = np.random.default_rng(0)


def keras_layer_norm(x, gamma, beta):
    mean = x.mean(-1, keepdims=True)
    factor = 1 / (((x - mean) * (x - mean)).mean(-1, keepdims=True) + 1e-3).sqrt() * gamma
    return x * factor + (beta - mean * factor)


def pytorch_layer_norm(x, gamma, beta):
    centred = x - x.mean(-1, keepdims=True)
    return centred / ((centred**2).mean(-1, keepdims=True) + 1e-12).sqrt() * gamma + beta


def rms_norm(x, gamma, beta):
    return gamma * (x * ((x * x).sum(-1) / 6 + 1e-6).reshape([1, 6, 1]) ** -0.5)


def softmax(x, gamma, beta):
    powers = (x - x.reduce(Max, -1, True)).exp()
    return powers / powers.sum(-1, keepdims=True)


def gelu(x, gamma, beta):
    return x * ((x / 2**0.5).apply(Erf()) + 1) * 0.5


def tanh_gelu(x, gamma, beta):
    return 0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh())


def variance_from_squares(x, gamma, beta):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) * (((x * x).mean(-1, keepdims=True) - mean * mean + 1e-5) ** -0.5 * gamma) + beta


def scaled_rows(x, gamma, beta):
    """The vector meets one number for each row, so it scales rows and not columns."""
    return x * (gamma / ((x * x).mean(-1) + 1e-3).sqrt()).reshape([1, 6, 1])


def across_rows(x, gamma, beta):
    centred = x - x.mean(1, keepdims=True)
    return centred / ((centred * centred).mean(1, keepdims=True) + 1e-3).sqrt()


def epsilon_outside(x, gamma, beta):
    centred = x - x.mean(-1, keepdims=True)
    return centred / ((centred * centred).mean(-1, keepdims=True).sqrt() + 1e-5)


def transposed_statistic(x, gamma, beta):
    """The rows' statistics broadcast along the wrong axis, which only a square tensor allows."""
    return x / ((x * x).mean(-1) + 1e-3).sqrt()


def shared_inside(x, gamma, beta):
    gate = (x / 2**0.5).apply(Erf())
    return x * (gate + 1) * 0.5 + gate


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        (keras_layer_norm, ["Normalize", "Mul", "Add"]),
        (pytorch_layer_norm, ["Normalize", "Mul", "Add"]),
        (rms_norm, ["Normalize", "Mul"]),
        (softmax, ["Softmax"]),
        (gelu, ["Gelu"]),
        (tanh_gelu, ["Gelu"]),
        (lambda x, gamma, beta: 1 / (1 + (-x).exp()), ["Sigmoid"]),
        (lambda x, gamma, beta: x * ((x / 1.415).apply(Erf()) + 1) * 0.5, None),
        (variance_from_squares, ["Normalize", "Mul", "Add"]),
        (lambda x, gamma, beta: x.exp() / x.exp().sum(-1, keepdims=True), ["Softmax"]),
        (lambda x, gamma, beta: x.exp() / (1 + x.exp()), ["Sigmoid"]),
        (lambda x, gamma, beta: 0.5 * x + 0.5 * x * (0.70710678 * x).apply(Erf()), ["Gelu"]),
        (lambda x, gamma, beta: x / 2 * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh()), ["Gelu"]),
        (lambda x, gamma, beta: gelu(x + 1e3 - 1e3, gamma, beta), ["Add", "Sub", "Gelu"]),
        (lambda x, gamma, beta: 0.5 * x * (1 - (-x * 0.70710678).apply(Erf())), ["Gelu"]),
        (lambda x, gamma, beta: x.sigmoid() * x, ["Silu"]),
        (lambda x, gamma, beta: x * (1.702 * x).sigmoid(), ["Silu"]),
        (lambda x, gamma, beta: x / (1 + (-x).exp()), ["Silu"]),
        (lambda x, gamma, beta: x * (gamma * x).sigmoid(), None),
        (lambda x, gamma, beta: x * (x * (1 / 6) + 0.5).clip(0, 1), ["HardSwish"]),
        (lambda x, gamma, beta: x * (x + 3).clip(0, 6) / 6, ["HardSwish"]),
        (lambda x, gamma, beta: x * (x * 0.2 + 0.5).clip(0, 1), None),
        (lambda x, gamma, beta: x * (x + 3).clip(0) / 6, None),
        (lambda x, gamma, beta: x.apply(PRelu(), 0.2), ["LeakyRelu"]),
        (lambda x, gamma, beta: x.apply(PRelu(), gamma), None),
        (scaled_rows, None),
        (across_rows, None),
        (epsilon_outside, None),
        (transposed_statistic, None),
        (shared_inside, None),
    ],
)
def test_formulas_are_fused_and_their_near_misses_are_not(formula, wanted):
    b = ot.Builder()
    model = b.finish(formula(b.input([1, 6, 6]), b.weight(RANDOM.random(6)), b.weight(RANDOM.random(6))))
    simplified = simplify(model.graph)
    names = [[operation.op.name for operation in graph.operations] for graph in (simplified, model.graph)]
    assert names[0] == (wanted or names[1])
    x = RANDOM.standard_normal((1, 6, 6), np.float32)
    np.testing.assert_allclose(interpret(simplified, [x]), interpret(model.graph, [x]), atol=1e-5)


@pytest.mark.parametrize(
    ("formula", "level"),
    [
        (lambda x: x.exp() / (1 + x.exp().sum(-1, keepdims=True)), -12),
        (lambda x: x.exp() / (x.exp().sum(-1, keepdims=True) + 1e-7), -40),
        (lambda x: (gelu(x, None, None) / 1e4).tanh() * 1e4, 1e5),
        (lambda x: x / ((x * x).mean(-1, keepdims=True).sqrt() + 1e-12), 1e-7),
        (lambda x: 1 / (1 + (-x).exp()) + 1e-9, -40),
    ],
)
def test_a_formula_that_differs_only_far_from_zero_is_kept(formula, level):
    b = ot.Builder()
    graph = b.finish(formula(b.input([1, 2048]))).graph
    x = level * RANDOM.uniform(0.9, 1.1, (1, 2048)).astype(np.float32)
    np.testing.assert_allclose(interpret(simplify(graph), [x]), interpret(graph, [x]), rtol=1e-4)


def test_cross_entropy_finds_the_logits_behind_a_decomposed_and_transposed_softmax():
    b = ot.Builder()
    logits = b.dense(b.input([1, 2, 1]), 3, kernel=np.array([[120.0], [0.0], [0.0]]), bias=False)
    model = b.finish(softmax(logits, None, None).transpose([0, 2, 1]).transpose([0, 2, 1]))
    trainer = ot.Trainer(model, loss="sparse_categorical_crossentropy", optimizer=ot.optimizers.SGD())
    assert trainer.step(np.ones((1, 2, 1)), [[1, 2]]) == pytest.approx(120)
