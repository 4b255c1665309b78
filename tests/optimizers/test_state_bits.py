"""Adam with 8-bit moments, against Adam with exact ones."""

import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.reference import evaluate
from onert_train.ops.low_precision import Adam8BitUpdate
from onert_train.ops.step import AdamUpdate
from onert_train.optimizers import Adam, AdamW
from tests.support import assert_close, assert_identical, classifier_data, classifier_trainer

X, Y = classifier_data(64)


def trainer_with(optimizer, **options):
    b = ot.Builder()
    x = b.dense(b.flatten(b.input([1, 6, 6, 2])), 101, activation="relu")
    return classifier_trainer(b.finish(b.dense(x, 3)), optimizer=optimizer, **options)


@pytest.mark.parametrize(
    ("kind", "backend"), [(Adam, "native"), (AdamW, "native"), (Adam, "reference"), (AdamW, "xla")]
)
def test_stays_near_exact_adam(kind, backend):
    exact, narrow = (trainer_with(kind(1e-3, state_bits=bits), backends=[backend]) for bits in (32, 8))
    start = exact.weights
    for trainer in (exact, narrow):
        trainer.step(X, Y)
    assert_close(narrow.weights, exact.weights, 1e-6)
    for trainer in (exact, narrow):
        trainer.fit(X, Y, epochs=5, progress=False)
    for name, wanted in exact.weights.items():
        assert np.linalg.norm(narrow.weights[name] - wanted) < 0.1 * np.linalg.norm(wanted - start[name])


def test_state_takes_about_a_quarter_and_starts_with_no_memory():
    exact, narrow = (trainer_with(Adam(state_bits=n)).plan.bytes_by_kind["optimizer state"] for n in (32, 8))
    assert narrow < 0.3 * exact
    starts = Adam(state_bits=8).init_all({"w": np.ones((50, 50), np.float32)})
    assert all(start.strides == (0, 0) for start in starts.values())


def test_second_moments_follow_changes_smaller_than_a_code():
    """Beside a steady large gradient, which fixes the scale, some gradients grow and some fade."""
    exact = AdamUpdate(0.9, 0.999, 1e-7)
    early, late = np.full(256, 0.1, np.float32), np.repeat(np.float32([0.3, 0.03]), 128)
    early[0] = late[0] = 1
    w, m, v = (np.zeros(256, np.float32) for _ in range(3))
    state = [w, m.astype(np.int8), v.astype(np.uint8), np.zeros((1, 2), np.float32)]
    for t in range(1, 2500):
        rest = [early if t < 1000 else late, np.float32(1e-3), np.float32(t)]
        w, m, v = evaluate(exact, [w, m, v, *rest])
        state = evaluate(Adam8BitUpdate(exact), [*state, *rest])
    ratios = state[3][0, 1] * (state[2] / 255) ** 2 / np.sqrt(v)
    assert ratios.reshape(2, -1).mean(axis=1) == pytest.approx(1, abs=0.05)
    assert (state[0] / w).reshape(2, -1).mean(axis=1) == pytest.approx(1, abs=0.05)


def test_tiny_gradients_beside_a_large_one_take_no_large_steps():
    random, op = np.random.default_rng(0), Adam8BitUpdate(AdamUpdate(0.9, 0.999, 1e-30))
    sizes = np.logspace(0, -10, 256)
    state = [
        np.zeros(256, np.float32),
        np.zeros(256, np.int8),
        np.zeros(256, np.uint8),
        np.zeros((1, 2), np.float32),
    ]
    for t in range(1, 200):
        gradient, before = (sizes * random.normal(size=256)).astype(np.float32), state[0]
        state = evaluate(op, [*state, gradient, np.float32(1), np.float32(t)])
        assert state[2].all()
        # Exact Adam's own bound: Kingma and Ba (2015), section 2.1.
        assert np.abs(state[0] - before).max() < (1 - 0.9) / np.sqrt(1 - 0.999)


@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 3}, {"backends": ["xla"]}], ids=str)
def test_resumes_bit_for_bit(options, tmp_path):
    first, second = (trainer_with(AdamW(0.01, state_bits=8, accumulate=3), **options) for _ in range(2))
    first.fit(X, Y, progress=False)
    first.save_checkpoint(tmp_path / "run")
    second.load_checkpoint(tmp_path / "run")
    for trainer in (first, second):
        trainer.fit(X, Y, epochs=2, progress=False)
    assert_identical(second.weights, first.weights)


@pytest.mark.parametrize(("saved", "loading"), [(8, 32), (32, 8)])
def test_a_checkpoint_of_the_other_width_is_refused(saved, loading, tmp_path):
    first, second = (trainer_with(Adam(state_bits=bits)) for bits in (saved, loading))
    first.step(X, Y)
    first.save_checkpoint(tmp_path / "run")
    with pytest.raises(ot.Error, match=r"state_bits=8.*weights_only"):
        second.load_checkpoint(tmp_path / "run")
    second.load_checkpoint(tmp_path / "run", weights_only=True)
    assert second.step(X, Y) == first.step(X, Y)


def test_under_the_smallest_budget():
    with pytest.raises(ot.BudgetError) as refusal:
        trainer_with(Adam(state_bits=8), memory_budget=1)
    tight, free = (
        trainer_with(Adam(state_bits=8), memory_budget=n) for n in (refusal.value.smallest_bytes, None)
    )
    for _ in range(3):
        assert tight.step(X[:8], Y[:8]) == pytest.approx(free.step(X[:8], Y[:8]), rel=1e-3)


@pytest.mark.parametrize("wrong", [16, "8", 8.0, None, True])
def test_other_widths_are_refused(wrong):
    with pytest.raises(ot.Error, match="state_bits must be 8 or 32"):
        Adam(state_bits=wrong)
