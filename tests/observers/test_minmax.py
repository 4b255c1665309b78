import struct
import sys

import h5py
import numpy as np
import pytest

import onert_train as ot
from onert_train.observers import MinMax
from tests.observers.models import RUNTIMES, X, Y, branching, layer_outputs, trainer


def expected(x):
    return [(array.min(), array.max()) for array in layer_outputs(x)]


def assert_ranges(ranges, x):
    assert ranges.inputs == {0: (x.min(), x.max())}
    assert list(ranges.layers) == list(range(6))
    np.testing.assert_allclose(list(ranges.layers.values()), expected(x), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def recorded():
    ranges = MinMax()
    session = ot.Session(branching(), observers=[ranges])
    session.run([X[:2]])
    session.run([X[2:]])
    return ranges


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_ranges_in_inference_and_training(runtime):
    ranges = MinMax()
    ot.Session(branching(), observers=[ranges], **RUNTIMES[runtime]).run([X])
    # A short batch, so that the padding is seen too.
    trainer(ranges, **RUNTIMES[runtime]).step(X[:3], Y[:3])
    inference, training = ranges.runs
    assert_ranges(inference, X)
    assert_ranges(training, X[:3])


def test_ranges_cover_every_slice_and_every_run(recorded):
    assert_ranges(recorded.overall, X)
    ranges, x = MinMax(), np.concatenate([X, 3 * X, X])
    trainer(ranges).step(x, np.concatenate([Y] * 3))
    assert_ranges(*ranges.runs, x)


def test_a_nan_is_not_hidden():
    ranges, x = MinMax(), X.copy()
    x[1, 0, 0, 0] = np.nan
    session = ot.Session(branching(), observers=[ranges])
    session.run([x])
    session.run([X])
    assert np.isnan([ranges.overall.inputs[0], ranges.overall.layers[1]]).all()


def test_the_binary_file(recorded, tmp_path):
    recorded.save(tmp_path / "minmax.bin")
    data = (tmp_path / "minmax.bin").read_bytes()
    assert data[:12] == b"DMMO" + struct.pack("<2I", 1, 2)
    runs = np.frombuffer(data[12:], [("counts", "<u4", 2), ("records", "3<u4, 2<f4", 7)])
    for run, x in zip(runs, (X[:2], X[2:]), strict=True):
        assert run["counts"].tolist() == [6, 1]
        assert run["records"]["f0"].tolist() == [[0, 0, index] for index in (0, 1, 2, 3, 4, 5, 0)]
        np.testing.assert_allclose(run["records"]["f1"], [*expected(x), (x.min(), x.max())], atol=1e-4)


def test_the_hdf5_file(recorded, tmp_path):
    recorded.save(tmp_path / "ranges.h5")
    with h5py.File(tmp_path / "ranges.h5") as file:
        assert list(file["value"]) == ["run_0", "run_1"]
        run = file["value/run_1/model_0/subg_0"]
        assert run["op_0"].dtype == ">f4"
        np.testing.assert_allclose([run[f"op_{index}"] for index in range(6)], expected(X[2:]), atol=1e-4)
        assert run["input_0"][:].tolist() == [X[2:].min(), X[2:].max()]
        names = file["name/model_0/subg_0"].attrs
        assert (names["input_0"], names["op_5"]) == ("image", "head")


def test_without_h5py_the_old_file_is_kept(recorded, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "ranges.h5").write_text("old")
    with pytest.raises(ot.Error, match=r"onert-train\[hdf5\]"):
        recorded.save(tmp_path / "ranges.h5")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
