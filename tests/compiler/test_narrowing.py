"""16-bit saved activations shrink the plan, leave the forward pass exact, and move gradients only by rounding."""

from math import inf

import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.reference import evaluate
from onert_train.compiler.memory import half_precision as narrowing
from onert_train.ops.elementwise import Clip, Sigmoid
from onert_train.ops.low_precision import FORMATS, From16Bits, To16Bits
from onert_train.ops.maths import Maximum
from onert_train.ops.reduction import Max
from tests.compiler.test_budget import deep_data, deep_model, moves, smallest_budget
from tests.random_models import RandomModel
from tests.support import assert_close, assert_identical, classifier_data, classifier_trainer

ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11}


def is_narrowed(trainer):
    return any("wait for the backward pass" in choice for choice in trainer.plan.choices)


def assert_only_rounded(exact, narrow, x, y, tolerance):
    assert_close(narrow.gradients(x, y), exact.gradients(x, y), tolerance)
    assert narrow.step(x, y) == exact.step(x, y)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 2}, {"backends": ["reference"]}], ids=str)
def test_less_memory_for_the_same_loss_and_nearly_the_same_gradients(format, options):
    model, (x, y) = deep_model(), deep_data(8)
    exact, narrow = (classifier_trainer(model, saved_activations=f, **options) for f in ("float32", format))
    before, after = (each.plan.bytes_by_kind["activations and scratch"] for each in (exact, narrow))
    assert after < 0.8 * before
    assert format in narrow.plan.choices[0]
    assert (exact.plan.choices, exact.plan.lanes) == ((), narrow.plan.lanes)
    assert any(
        (a != b).any() for a, b in zip(*(t.gradients(x, y).values() for t in (exact, narrow)), strict=True)
    )
    assert_only_rounded(exact, narrow, x, y, ROUNDING[format])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("low", "high"), [(0.0, inf), (0.0, 6.0), (-1.0, 1.0), (-inf, inf)])
def test_no_number_crosses_a_bound(format, low, high):
    steps = np.arange(-70_000, 70_000, 7, dtype=np.int32)
    x = np.concatenate([(np.float32(bound).view(np.int32) + steps).view(np.float32) for bound in (low, high)])
    (back,) = evaluate(From16Bits(format), evaluate(To16Bits(format, low, high), [x]))
    np.testing.assert_array_equal((back > low) & (back < high), (x > low) & (x < high))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("high", [6.0, 6.01], ids=["relu6", "a bound that the format lacks"])
def test_masks_do_not_flip(format, high):
    """Biases alone are trained, so the masks are all that the backward pass takes from the activations."""
    b = ot.Builder()
    x = b.input([1, 2048])
    for _ in range(8):
        x = (x + b.weight(np.zeros(2048))).apply(Clip(0.0, high))
    model = b.finish(x.mean([1], keepdims=True))
    x = np.resize(np.float32([1e-30, 1e-9, high - 1e-5, high, high + 1e-5, 0, -1e-9, 3]), (1, 2048))
    exact, narrow = (
        classifier_trainer(model, loss="mse", batch_size=1, saved_activations=f) for f in ("float32", format)
    )
    assert is_narrowed(narrow) == (high == 6)
    assert_identical(narrow.gradients(x, [[0.0]]), exact.gradients(x, [[0.0]]))


@pytest.mark.parametrize(
    "layer",
    [
        lambda b, x: x + x.apply(Max((3,))),
        lambda b, x: x.apply(Maximum(), x.lift(0.1)),
        lambda b, x: x * x.apply(Sigmoid()),
        lambda b, x: (x.reshape([1, -1]) * x.reshape([1, -1])).reshape(x.shape) + x,
    ],
    ids=["max", "maximum", "swish", "views"],
)
def test_readers_that_compare_get_exact_values(layer):
    model, (x, y) = deep_model(lambda b, x: layer(b, b.conv2d(x, 8, 1) * 0.5)), deep_data(4)
    exact, narrow = (classifier_trainer(model, saved_activations=f) for f in ("float32", "bfloat16"))
    assert is_narrowed(narrow)
    assert_only_rounded(exact, narrow, x, y, ROUNDING["bfloat16"])


def test_what_a_softmaxs_gradients_have_in_common_cancels():
    b, random = ot.Builder(), np.random.default_rng(0)
    x = b.input([1, 64, 32])
    for _ in range(4):
        x = 10 * b.softmax(x + b.weight(random.normal(size=32)))
    model, x = b.finish(x), random.normal(size=(1, 64, 32)).astype("f")
    exact, narrow = (
        classifier_trainer(model, loss="mse", batch_size=1, saved_activations=f)
        for f in ("float32", "bfloat16")
    )
    assert is_narrowed(narrow)
    assert_only_rounded(exact, narrow, x, x + 1000, ROUNDING["bfloat16"])


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed, monkeypatch):
    monkeypatch.setattr(narrowing, "_LEAST_ELEMENTS", 1)
    case, samples = RandomModel(300 + seed, layers=14), [1, 2, 5, 8][seed % 4]
    options = {"loss": "mse", "batch_size": samples, "threads": 1 + seed % 3}
    exact, narrow = (
        classifier_trainer(case.model, saved_activations=f, **options) for f in ("float32", "float16")
    )
    assert narrow.plan.peak_bytes <= exact.plan.peak_bytes
    assert_only_rounded(exact, narrow, *case.data(samples), 4 * ROUNDING["float16"])


def test_a_budget_needs_less_recomputation():
    model, (x, y) = deep_model(), deep_data(4)

    def make(format="bfloat16", **budget):
        options = {"optimizer": ot.optimizers.SGD(1), "batch_size": 1, "threads": 1}
        return classifier_trainer(model, saved_activations=format, **options, **budget)

    free, smallest = make().plan.peak_bytes, smallest_budget(make)
    assert "computed again" in " ".join(make("float32", memory_budget=free).plan.choices)
    assert smallest <= smallest_budget(lambda **budget: make("float32", **budget))
    for budget in np.linspace(smallest, free, 3).astype(int):
        trainer, exact = make(memory_budget=budget), make("float32")
        assert trainer.plan.peak_bytes <= budget
        (losses, moved), (wanted_losses, wanted) = (
            moves(each, x[:1], y[:1], steps=1) for each in (trainer, exact)
        )
        assert losses == wanted_losses
        assert_close(moved, wanted, 0.02)
    assert is_narrowed(trainer) and "computed again" not in " ".join(trainer.plan.choices)


def test_with_early_updates():
    b = ot.Builder()
    x = b.input([1, 8, 8, 32])
    for _ in range(12):
        x = b.conv2d(x, 32, 3, activation="relu")
    model, x = (
        b.finish(b.dense(x.mean([1, 2]), 3)),
        np.random.default_rng(0).random((1, 8, 8, 32), np.float32),
    )

    def make(**options):
        return classifier_trainer(model, optimizer=ot.optimizers.SGD(0.1), batch_size=1, **options)

    exact = make()
    budget = (
        exact.plan.peak_bytes
        - exact.plan.bytes_by_kind["gradients"] // 2
        - exact.plan.bytes_by_kind["packed weights"]
    )
    narrow, start = make(saved_activations="bfloat16", memory_budget=budget), exact.weights
    assert is_narrowed(narrow)
    assert "as soon as its gradient" in " ".join(narrow.plan.choices)
    assert narrow.step(x, [1]) == exact.step(x, [1])
    moves = [{name: t.weights[name] - start[name] for name in start} for t in (narrow, exact)]
    assert_close(*moves, ROUNDING["bfloat16"])


@pytest.mark.parametrize(
    "options",
    [
        {"executor": "dataflow"},
        {"executor": "parallel", "sequence_limit": 2},
        {"placement": {3: "reference"}},
        {"placement": {3: "xla:nchw"}},
    ],
    ids=str,
)
def test_other_executors_and_mixed_backends(options):
    exact, narrow = (
        classifier_trainer(deep_model(), saved_activations=f, **options) for f in ("float32", "bfloat16")
    )
    assert narrow.plan.peak_bytes <= exact.plan.peak_bytes
    assert_only_rounded(exact, narrow, *deep_data(4), ROUNDING["bfloat16"])


def test_nothing_is_rounded_where_nothing_is_gained():
    exact, asked = (classifier_trainer(saved_activations=f, batch_size=1) for f in ("float32", "bfloat16"))
    assert "stay in float32" in asked.plan.choices[0]
    assert_identical(asked.gradients(*classifier_data(3)), exact.gradients(*classifier_data(3)))


@pytest.mark.parametrize("wrong", ["bf16", 16, None, np.float16])
def test_an_unknown_format_is_refused(wrong):
    with pytest.raises(ot.Error, match="'float32', 'bfloat16' or 'float16'"):
        classifier_trainer(saved_activations=wrong)
