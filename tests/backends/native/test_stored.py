"""Matmuls and lookups on stored weights, against NumPy on what the `gguf` package decodes."""

import numpy as np
import pytest

from onert_train.backends.native import stored
from onert_train.backends.native.commands import LOWERINGS
from onert_train.ir import Storage, TensorType
from onert_train.ir.errors import DataError
from onert_train.ops.elementwise import BiasAdd, Clip
from onert_train.ops.indexing import Gather
from onert_train.ops.matmul import MatMul
from onert_train.ops.quantization import Dequantize
from onert_train.ops.value import Tracer
from tests.ops.case import Sample, given, integers, normal
from tests.ops.rows.stored import blocks, decoded, of_each_type
from tests.support import run_graph

pytestmark = pytest.mark.usefixtures("isa")


class Case:
    """A graph that reads one stored weight, and what it should give."""

    def __init__(self, sample):
        self.tracer, self.random, arrays = Tracer(), np.random.default_rng(0), sample.arrays()
        (self.weight,) = self.tracer.emit(sample.op, *map(self.tracer.constant, arrays))
        is_affine = isinstance(sample.op, Dequantize)
        real = (arrays[0] - arrays[2]) * arrays[1] if is_affine else decoded(sample.op, *arrays)
        self.real = real.astype(np.float64)
        self.inputs, self.outputs, self.expected = [], [], []

    def input(self, array):
        self.inputs.append(array)
        return self.tracer.declare(Storage.INPUT, TensorType.of(array))

    def multiply(self, count, transposed, post_ops=False):
        real = self.real.T if transposed else self.real
        x = self.random.standard_normal((count, len(real)), np.float32)
        y, expected = self.input(x).apply(MatMul(False, transposed), self.weight), x @ real
        if post_ops:
            bias, addend = (self.random.standard_normal(y.shape[at:], np.float32) for at in (1, 0))
            y = (y.apply(BiasAdd(), self.input(bias)) + self.input(addend)).apply(Clip(-9, 7))
            expected = np.clip(expected + bias + addend, -9, 7)
        self.outputs.append(y.index)
        self.expected.append(expected)

    def gather(self, indices):
        self.outputs.append(self.weight.apply(Gather(0), self.input(indices)).index)
        self.expected.append(self.real.take(indices, 0, mode="wrap"))

    def check(self, threads):
        results = run_graph(self.tracer.finish(self.outputs), self.inputs, threads=threads)
        for result, expected in zip(results, self.expected, strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4 * np.abs(self.real).max())


@pytest.fixture(autouse=True)
def never_decode_whole(monkeypatch):
    monkeypatch.setitem(LOWERINGS, stored.Decode, None)
    monkeypatch.setitem(LOWERINGS, Dequantize, None)


def test_every_storage_type():
    for sample in of_each_type(21):
        case = Case(sample)
        for count, transposed in ((3, True), (9, True), (3, False)):
            case.multiply(count, transposed)
        case.gather(np.array([[20, 0], [-2, 7]], np.int32))
        case.check(threads=2)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_weight_of_several_spans_with_post_ops(monkeypatch, threads):
    monkeypatch.setattr(stored, "SPAN_BYTES", 1)
    case = Case(blocks("Q5_0", 263, 96))
    for count in (1, 8, 11, 13):
        for transposed in (True, False):
            case.multiply(count, transposed, post_ops=count < 13)
    case.gather(np.array([262, 0, 128, 127], np.int64))
    case.check(threads)


def test_several_blocks_of_rows_and_of_depth():
    for rows, columns, count in ((5, 7, 401), (270, 35, 10), (6, 530, 10)):
        case = Case(blocks("F16", rows, columns))
        case.multiply(count, True, post_ops=True)
        case.multiply(count, False, post_ops=True)
        case.check(threads=1)


def test_frozen_int8_and_float16_kernels_are_read_in_the_same_way(monkeypatch):
    monkeypatch.setattr(stored, "CACHED_SIZE", 1)
    samples = [Sample(Dequantize(), normal(9, 37, dtype="float16"), given(1), given(0))]
    for dtype, shape in (("int8", ()), ("uint8", (9, 1)), ("int8", (1, 37))):
        data = integers(9, 37, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max, dtype=dtype)
        samples.append(Sample(Dequantize(), data, normal(*shape), integers(*shape, dtype="float32")))
    for case in map(Case, samples):
        case.multiply(10, True)
        case.multiply(10, False)
        case.check(threads=1)


def test_an_index_out_of_range_is_reported():
    case = Case(blocks("Q8_0", 5, 32))
    case.gather(np.array([1, 5], np.int32))
    with pytest.raises(DataError, match="index 5 in a table of 5"):
        case.check(threads=1)
