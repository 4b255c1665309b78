"""Fuses the decoding of stored weights into the matmuls and lookups that read them, and lowers those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from onert_train.backends.memory import STREAMED_BYTES
from onert_train.backends.native.commands import Command, Site, Tensor, integers, lowers, reals
from onert_train.backends.native.fused import UNFUSED
from onert_train.backends.native.gemm import CACHED_SIZE, MULTIPLY_ADDS_PER_MOVE
from onert_train.backends.native.scalars import ELEMENTS
from onert_train.ir import FLOAT32, Array, DType, Graph, Op, Operation, TensorType
from onert_train.ir.types import ceil_div
from onert_train.ops.indexing import Gather
from onert_train.ops.matmul import MatMul
from onert_train.ops.quantization import Dequantize
from onert_train.ops.rewriting import Match, Rewriter
from onert_train.ops.storage_types import STORAGE_TYPES
from onert_train.ops.stored import Decode

# The storage type of scales and zero points, by their element type.
PARAMETER_TYPES = {
    FLOAT32: "F32",
    np.dtype("float16"): "F16",
    np.dtype("int8"): "I8",
    np.dtype("uint8"): "U8",
}
# One command reads about this many bytes of a weight at most, in a multiple of so many rows.
SPAN_BYTES, SPAN_ROWS = 2**21, 128

_NUMBERS = {name: number for number, name in enumerate(STORAGE_TYPES)}
_NO_POST_OPS = reals(*UNFUSED, *UNFUSED)


@dataclass(frozen=True)
class OnStored(Op):
    """(x, *the inputs of `decode`): `reader`, on x and the decoded weight."""

    reader: MatMul | Gather
    decode: Decode

    @property
    def name(self) -> str:
        return self.reader.name

    def streamed(self, inputs: Sequence[int]) -> Sequence[int]:
        return inputs[1:]


class StoredMatMul(OnStored):
    def infer(self, x: TensorType, *stored: TensorType) -> TensorType:
        return self.reader.infer(x, self.decode.infer(*stored))

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return self.reader.multiply_adds(inputs, output)


class StoredGather(OnStored):
    def infer(self, indices: TensorType, *stored: TensorType) -> TensorType:
        return self.reader.infer(self.decode.infer(*stored), indices)


def stored_inputs(graph: Graph, weight: int) -> tuple[Decode, tuple[int, ...]] | None:
    """Returns the operation that decodes this operand on this backend, and its inputs."""
    maker = graph.definition(weight)
    while maker and maker.op.is_view and graph.types(maker.inputs[:1]) == graph.types(maker.outputs):
        maker = graph.definition(maker.inputs[0])
    if maker is None or maker.backend != "native":
        return None
    if isinstance(maker.op, Dequantize):
        return _as_decode(graph, maker.inputs)
    return (maker.op, maker.inputs) if isinstance(maker.op, Decode) else None


def _as_decode(graph: Graph, inputs: tuple[int, ...]) -> tuple[Decode, tuple[int, ...]] | None:
    """Restates the Dequantize of a frozen 8-bit or float16 matrix whose floats would not stay in the cache."""
    data, scale, zero_point = (graph.operands[x].data for x in inputs)
    if data is None or scale is None or zero_point is None or data.ndim != 2 or data.size < CACHED_SIZE:
        return None
    storage, (rows, columns) = PARAMETER_TYPES.get(data.dtype), data.shape
    if storage == "F16" and (scale == 1).all() and not zero_point.any():
        return Decode(storage, columns), inputs[:1]
    if storage in ("I8", "U8") and scale.ndim in (0, 2):
        height, width = scale.shape or (1, 1)
        return Decode(storage, columns, (rows // height, columns // width)), inputs
    return None


def with_decoding(graph: Graph, operation: Operation) -> Operation:
    """Returns the operation that reads a stored weight itself, or else this one."""
    op, inputs = operation.op, operation.inputs
    if type(op) is MatMul and not op.transpose_a and (found := stored_inputs(graph, inputs[1])):
        return operation._replace(op=StoredMatMul(op, found[0]), inputs=(inputs[0], *found[1]))
    if type(op) is Gather and op.axis == 0 and (found := stored_inputs(graph, inputs[0])):
        return operation._replace(op=StoredGather(op, found[0]), inputs=(inputs[1], *found[1]))
    if type(op) is Gather and op.axis == 0 and _is_large_table(table := graph.operands[inputs[0]].data):
        assert table is not None
        return operation._replace(op=StoredGather(op, Decode("F32", table.shape[1])), inputs=inputs[::-1])
    return operation


def _is_large_table(data: Array | None) -> bool:
    """Tells whether a frozen float32 table is worth reading as a stored weight, whose pages a step can evict."""
    return data is not None and data.dtype == FLOAT32 and data.ndim == 2 and data.nbytes > STREAMED_BYTES


def fuse_decoding(rewriter: Rewriter, match: Match) -> Operation | None:
    fused = with_decoding(rewriter.graph, match.operation)
    return None if fused is match.operation else fused


class Matrix(NamedTuple):
    """A stored weight as the kernels take it."""

    decode: Decode
    operands: Sequence[int]  # The inputs of `decode`.
    dtypes: Sequence[DType]
    rows: int
    row_bytes: int

    @staticmethod
    def of(
        decode: Decode, operands: Sequence[int], dtypes: Sequence[DType], rows: int, length: int = 0
    ) -> Matrix:
        """Describes a weight. `length`, the elements in a stored row, is needed only if they include padding."""
        row_bytes = length * dtypes[0].itemsize or STORAGE_TYPES[decode.storage].row_bytes(decode.columns)
        return Matrix(decode, operands, dtypes, rows, row_bytes)

    def commands(
        self,
        kernel: str,
        tensors: Sequence[Tensor | None],
        count: int,
        work_per_row: int,
        *,
        rows: range | None = None,
        post_ops: bytes = _NO_POST_OPS,
        live: Tensor | None = None,
        index_element: int = 0,
    ) -> Iterator[Command]:
        """Yields a command for each span of `rows`. `tensors` are those of post_ops.h, but for the weight."""
        op, rows = self.decode, range(self.rows) if rows is None else rows
        data, scales, zero_points = [*((x, 0) for x in self.operands), None, None][:3]
        out, x, *extras = [*tensors, None, None, None, None][:6]
        types = [*(_NUMBERS[PARAMETER_TYPES[dtype]] for dtype in self.dtypes[1:]), 0, 0][:2]
        layout = integers(_NUMBERS[op.storage], self.rows, op.columns, self.row_bytes, *op.group)
        layout += integers(ceil_div(op.columns, op.group[1]), *types, op.zero_point)
        most = max(SPAN_BYTES // self.row_bytes // SPAN_ROWS, 1) * SPAN_ROWS
        step = ceil_div(len(rows), ceil_div(len(rows), most) * SPAN_ROWS) * SPAN_ROWS
        for first in rows[::step]:
            end = min(first + step, rows.stop)
            yield Command(
                kernel,
                [out, x, data, *extras, scales, zero_points, live],
                post_ops + layout + integers(rows.start, rows.stop, first, end, count, index_element),
                work_per_row * (end - first),
                span=(first / self.rows, end / self.rows),
            )

    def multiply(
        self,
        tensors: Sequence[Tensor | None],
        count: int,
        transposed: bool,
        *,
        rows: range | None = None,
        post_ops: bytes = _NO_POST_OPS,
        live: Tensor | None = None,
    ) -> Iterator[Command]:
        kernel = "stored_matmul_transposed" if transposed else "stored_matmul"
        work = self.decode.columns * (1 + count // MULTIPLY_ADDS_PER_MOVE)
        return self.commands(kernel, tensors, count, work, rows=rows, post_ops=post_ops, live=live)


def multiply_stored(
    matrix: Matrix,
    x: Tensor,
    out: Tensor,
    count: int,
    *,
    transposed: bool,
    rows: range | None = None,
    accumulates: bool = False,
    live: Tensor | None = None,
) -> Iterator[Command]:
    """Multiplies `count` dense rows by some `rows` of a weight. `live` is an int32 that may lower the count."""
    tensors = [out, x, None, out if accumulates else None]
    return matrix.multiply(tensors, count, transposed, rows=rows, live=live)


def _matrix(decode: Decode, site: Site, at: int) -> Matrix:
    return Matrix.of(decode, site.inputs[at:], site.dtypes[at:], *site.shapes[at])


@lowers(StoredMatMul)
def multiply(op: StoredMatMul, site: Site) -> Iterator[Command]:
    assert isinstance(op.reader, MatMul)
    out, x, _, *extras = site.with_post_ops((site.inputs[0], 0))
    count, transposed = prod(site.out_shape[:-1]), op.reader.transpose_b
    return _matrix(op.decode, site, 1).multiply([out, x, *extras], count, transposed, post_ops=site.post_ops)


@lowers(StoredGather)
def gather(op: StoredGather, site: Site) -> Iterator[Command]:
    matrix, tensors = _matrix(op.decode, site, 1), [(site.out, 0), (site.inputs[0], 0)]
    work, element = prod(site.out_shape) // matrix.rows, ELEMENTS.index(site.dtype)
    return matrix.commands("stored_gather", tensors, prod(site.shapes[0]), work, index_element=element)


@lowers(Decode)
def decode(op: Decode, site: Site) -> Iterator[Command]:
    return _matrix(op, site, 0).commands("decode", [(site.out, 0), None], 0, op.columns)
