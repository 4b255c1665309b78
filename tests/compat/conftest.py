import numpy as np
import pytest

import onert_train as ot


@pytest.fixture(scope="session")
def model_bytes(tmp_path_factory):
    """CONV_2D, DEPTHWISE_CONV_2D, MAX_POOL_2D, RESHAPE, two FULLY_CONNECTED and SOFTMAX."""
    b, path = ot.Builder(1), tmp_path_factory.mktemp("model") / "m.circle"
    x = b.depthwise_conv2d(b.conv2d(b.input([1, 6, 6, 2]), 3, 3, activation="relu"), 3)
    x = b.dense(b.flatten(b.max_pool(x)), 8, activation="relu")
    b.finish(b.dense(x, 3, activation="softmax")).write(path)
    return path.read_bytes()


@pytest.fixture(autouse=True)
def data(model_bytes, tmp_path, monkeypatch):
    """Works in a folder with m.circle, and 11 samples as x and y in .npy and .bin files."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.circle").write_bytes(model_bytes)
    random = np.random.default_rng(0)
    x, y = random.random((11, 6, 6, 2), np.float32), np.eye(3, dtype=np.float32)[random.integers(0, 3, 11)]
    for name, array in (("x", x), ("y", y)):
        np.save(f"{name}.npy", array)
        array.tofile(f"{name}.bin")
    return x, y
