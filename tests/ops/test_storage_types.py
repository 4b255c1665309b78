"""The table of storage types, against the `gguf` package."""

import gguf
import numpy as np
import pytest

from onert_train.ops.storage_types import STORAGE_TYPES
from tests.ops.rows.stored import affine, gguf_values

GGUF_TYPES = [name for name, each in STORAGE_TYPES.items() if not each.is_affine]


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_any_bytes_decode_exactly_as_in_gguf(name):
    storage = STORAGE_TYPES[name]
    assert (storage.block_size, storage.block_bytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    data = np.random.default_rng(0).integers(0, 256, (100, 3 * storage.block_bytes), np.uint8)
    np.testing.assert_array_equal(storage.decode(data), gguf_values(name, data))


@pytest.mark.parametrize("name", [name for name in GGUF_TYPES if STORAGE_TYPES[name].encode_blocks])
def test_encoding_loses_no_more_than_in_gguf(name):
    values = np.random.default_rng(0).standard_normal((5, 256), np.float32)
    values *= np.float32([[0], [1e-9], [1e-4], [1], [1e3]])
    theirs = gguf.quants.quantize(values, gguf.GGMLQuantizationType[name]).view(np.uint8)
    ours, theirs = (
        np.linalg.norm(gguf_values(name, x) - values, axis=1)
        for x in (STORAGE_TYPES[name].encode(values), theirs)
    )
    assert (ours <= 1.001 * theirs).all()


@pytest.mark.parametrize("name", ["I8", "U8", "I4", "U4"])
def test_integers_are_packed_as_they_are_read(name):
    storage, data = STORAGE_TYPES[name], np.arange(256, dtype=np.uint8).reshape(4, 64)
    np.testing.assert_array_equal(storage.encode(storage.decode(data)), data)


def test_a_range_of_rows_takes_its_own_scales():
    sample = affine("U4", 19, 21, (4, 8), zero_point="uint8")
    arrays = sample.arrays()
    np.testing.assert_array_equal(sample.op.rows(*arrays, start=6, stop=13), sample.op.rows(*arrays)[6:13])
