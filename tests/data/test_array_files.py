import gzip
import io
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from onert_train.data.arrays.files import list_arrays
from onert_train.ir.errors import FileError

VALUES = np.arange(24).reshape(2, 3, 4)
IDX_CODES = {"u1": 0x08, "i1": 0x09, ">i2": 0x0B, ">i4": 0x0C, ">f4": 0x0D, ">f8": 0x0E}


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def idx(array, dtype="u1", shape=None):
    shape = shape or array.shape
    return (
        struct.pack(f">2xBB{len(shape)}I", IDX_CODES[dtype], len(shape), *shape)
        + array.astype(dtype).tobytes()
    )


def zipped(content, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        archive.writestr("x.npy", content)
    return stream.getvalue()


def npy_claiming(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header) + bytes(64)


CONTAINERS = {
    "plain": lambda content: content,
    "gzip": gzip.compress,
    "stored": zipped,
    "deflated": lambda content: zipped(content, zipfile.ZIP_DEFLATED),
}
containers = pytest.mark.parametrize("contain", CONTAINERS.values(), ids=CONTAINERS)


@pytest.fixture
def read(tmp_path):
    def read(content):
        # The name says nothing, since files are recognised by their content.
        path = tmp_path / "data.bin"
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        return next(iter(list_arrays(path).values())).read()

    return read


@containers
@pytest.mark.parametrize("dtype", ["u1", "?", "<i8", ">i2", "<f2", ">f4", "<f8"])
@pytest.mark.parametrize("order", "CF")
def test_npy_in_any_type_and_order(read, contain, dtype, order):
    array = VALUES.astype(dtype, order=order)
    np.testing.assert_array_equal(read(contain(saved(np.save, array))), array, strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version(read, version):
    np.testing.assert_array_equal(read(saved(np.lib.format.write_array, VALUES, version=version)), VALUES)


@containers
@pytest.mark.parametrize("dtype", IDX_CODES)
def test_idx_in_any_type(read, contain, dtype):
    np.testing.assert_array_equal(read(contain(idx(VALUES, dtype))), VALUES)


def test_uncompressed_arrays_outlive_their_files(read, tmp_path):
    for content in (saved(np.save, VALUES), saved(np.savez, x=VALUES, y=VALUES[0]), idx(VALUES)):
        array = read(content)
        (tmp_path / "data.bin").write_bytes(b"")
        np.testing.assert_array_equal(array, VALUES)


@containers
@pytest.mark.parametrize("content", [saved(np.save, VALUES), idx(VALUES)], ids=["npy", "idx"])
def test_every_truncation_is_refused(read, contain, content):
    whole = contain(content)
    for length in range(0, len(whole), 3):
        with pytest.raises(FileError, match=r"data\.bin"):
            read(whole[:length])


@containers
def test_damage_raises_only_file_errors_and_checksums_hold(read, contain):
    whole = contain(saved(np.save, VALUES))
    random = np.random.default_rng(0)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] ^= 1 << random.integers(8)
        try:
            array = read(bytes(damaged))
        except FileError:
            continue
        if contain is not CONTAINERS["plain"]:
            np.testing.assert_array_equal(array, VALUES)


@containers
@pytest.mark.parametrize(
    "content",
    [
        npy_claiming((1 << 28,)),
        npy_claiming((1 << 62, 1 << 62)),
        npy_claiming((-4, -4)),
        idx(VALUES, shape=(2**32 - 1,) * 3),
        b"\x93NUMPY\x02\x00\xff\xff\xff\xff{",
    ],
    ids=["gigabyte", "overflow", "negative", "idx", "header"],
)
def test_a_lying_header_allocates_nothing(read, contain, content):
    tracemalloc.start()
    try:
        with pytest.raises(FileError):
            read(contain(content))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"label,pixel\n1,2\n", "no known format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "starts with .*git-lfs"),
        (pickle.dumps([1]), "no known format"),
        (saved(np.save, np.array([{}, {}])), "pickled Python objects"),
        (saved(np.save, np.zeros(2, np.complex64)), "complex64"),
        (saved(np.save, np.zeros((0, 3))), "no samples"),
        (saved(np.save, np.float32(1)), "no samples"),
        (saved(np.save, VALUES) * 2, "several arrays"),
        (gzip.compress(idx(VALUES) + b"\0"), "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(FileError, match=message):
        read(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileError, match="No such file"):
        list_arrays(tmp_path / "absent.npz")
