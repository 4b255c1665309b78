"""A value's indexing, products and comparisons, against NumPy."""

import numpy as np
import pytest

import onert_train as ot

X = np.random.default_rng(0).standard_normal((1, 3, 4, 5), np.float32)
PAIR, COLUMN = np.array([2, -1]), np.array([[0], [1], [2]])
KEYS = [
    (0,), (..., -1), (0, 1, 2, 3), (..., None, 1), (None, 0, ..., None), (0, slice(None, None, -1), slice(1, 9, 2)),
    (..., PAIR), (0, PAIR), (0, ..., PAIR), (slice(None), 1, PAIR), (slice(None), COLUMN, PAIR),
    (slice(None), PAIR, slice(1, 3), PAIR), (..., PAIR, None, [0, 4]), (slice(None), PAIR, ..., PAIR, 0),
    (0, X[0, :, :, 0] > 0), (..., np.array([True, False, True, False, True])),
]  # fmt: skip


def computed(function):
    b = ot.Builder()
    return ot.Session(b.finish(function(b.input(X.shape)) * 1), threads=1).run(X)[0]


@pytest.mark.parametrize("key", KEYS)
def test_indexing_follows_numpy(key):
    np.testing.assert_array_equal(computed(lambda x: x[key][None])[0], X[key], strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ X[0, 0].T,
        lambda x: X[0, 0, :, 0] @ x,
        lambda x: x @ x.transpose((0, 1, 3, 2)),
        lambda x: x[0, 0][(x[..., 0] > 0).astype("int32")],
        lambda x: (x.max(-1) <= 1).astype("float32") - (x.max(-1) >= 0.5).astype("float32"),
    ],
)
def test_formulas_follow_numpy(function):
    np.testing.assert_allclose(computed(function), function(X), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[0, 3], "outside an axis of size 3"),
        (lambda x: x[0, 0, 0, 0, 0], "at most 4 indices"),
        (lambda x: x[:, np.array([True, False])], "mask of size 2"),
        (lambda x: x[x > 0], "multiply by it"),
        (lambda x: x[:, [0], [4]], "index 4"),
    ],
)
def test_a_bad_index_is_refused(function, message):
    with pytest.raises(ot.Error, match=message):
        computed(function)
