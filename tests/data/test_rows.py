import os

import numpy as np
import pytest

from onert_train.data.arrays import files as array_files
from onert_train.data.rows import FileRows
from onert_train.files.pages import mapping_of
from onert_train.ir.errors import FileError

VALUES = np.arange(60, dtype=">i2").reshape(5, 3, 4)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "SMALL_BYTES", 0)

    def read(save, array):
        with (tmp_path / "x").open("wb") as file:
            save(file, array)
        return next(iter(array_files.list_arrays(tmp_path / "x").values())).read()

    return read


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_large_arrays_stay_in_files(read, save, order):
    rows = read(save, VALUES.copy(order))
    assert isinstance(rows, FileRows) if order == "C" else mapping_of(rows) is not None
    for index in slice(None), slice(-2, None), slice(3, 3), slice(None, None, -2), np.array([4, 0, 0, -1]):
        np.testing.assert_array_equal(rows[index], VALUES[index], strict=True)
    with pytest.raises(IndexError):
        rows[np.array([5])]


def test_a_file_that_is_written_again(read, tmp_path):
    rows = read(np.savez, VALUES)
    read(np.savez, -VALUES)
    os.utime(tmp_path / "x", (1, 1))  # The clock may not have moved since the first writing.
    with pytest.raises(FileError, match="written again"):
        rows[:]


def test_a_file_that_shrinks(read, tmp_path):
    rows = read(np.save, VALUES)
    (tmp_path / "x").write_bytes(b"")
    with pytest.raises(FileError, match="became shorter"):
        rows[:]
