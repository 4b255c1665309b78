"""A small model with a branch, and the ways to run it."""

import numpy as np

import onert_train as ot

RUNTIMES = {
    "linear": {},
    "dataflow": {"executor": "dataflow", "placement": {1: "reference"}},
    "parallel": {"executor": "parallel", "placement": {1: "reference", 5: "xla"}},
    "nchw": {"backends": ["xla:nchw"]},
}

_random = np.random.default_rng(0)
X, Y = _random.standard_normal((4, 4, 4, 2), np.float32), _random.standard_normal((4, 3), np.float32)
LEFT, RIGHT = _random.standard_normal((2, 5, 1, 1, 2), np.float32)
BIAS, HEAD = _random.standard_normal(5, np.float32), _random.standard_normal((3, 20), np.float32)


def branching(name="left"):
    b = ot.Builder()
    x = b.input([1, 4, 4, 2], name="image")
    left = b.conv2d(
        x, 5, 1, kernel=b.weight(LEFT, f"{name}/k"), bias=b.weight(BIAS, "b"), activation="relu", name=name
    )
    right = b.conv2d(x, 5, 1, kernel=b.weight(RIGHT, "right/k"), bias=False, name="right")
    rows = b.flatten(b.max_pool(left + right))
    return b.finish(b.dense(rows, 3, kernel=b.weight(HEAD, "head/k"), bias=False, name="head"))


def layer_outputs(x):
    """What each of its six layers gives, in NumPy."""
    left, right = np.maximum(x @ LEFT[:, 0, 0].T + BIAS, 0), x @ RIGHT[:, 0, 0].T
    pooled = (left + right).reshape(-1, 2, 2, 2, 2, 5).max((2, 4))
    return [left, right, left + right, pooled, pooled, pooled.reshape(-1, 20) @ HEAD.T]


def trainer(*observers, model=None, **runtime):
    optimizer = ot.optimizers.SGD(0.01)
    return ot.Trainer(
        model or branching(), loss="mse", optimizer=optimizer, batch_size=4, observers=observers, **runtime
    )
