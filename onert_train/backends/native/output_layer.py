"""Lowers an output layer with its cross-entropy to one pass over the weight, in chunks of the classes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from onert_train.backends.native.commands import CACHE_LINE, SCRATCH, Command, Site, integers, lowers
from onert_train.backends.native.stored import Matrix, multiply_stored, stored_inputs
from onert_train.ir import Op, Operation, TensorType
from onert_train.ir.types import round_up
from onert_train.ops.composites.cross_entropy import LinearCrossEntropy
from onert_train.ops.rewriting import Match, Rewriter
from onert_train.ops.stored import Decode

# The classes in a chunk: a multiple of every tile's width, and few enough for its logits to stay in the cache.
CHUNK = 768
_STATE_SIZE = 5  # Of a `struct running_softmax`.


@dataclass(frozen=True)
class StoredCrossEntropy(Op):
    """(x, labels, *the inputs of `decode`): `loss` on the decoded weight."""

    loss: LinearCrossEntropy
    decode: Decode

    @property
    def name(self) -> str:
        return self.loss.name

    def infer(self, x: TensorType, labels: TensorType, *stored: TensorType) -> tuple[TensorType, ...]:
        return self.loss.output_types(x, self.decode.infer(*stored), labels)

    def streamed(self, inputs: Sequence[int]) -> Sequence[int]:
        return inputs[2:]

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return inputs[0].size * inputs[2].shape[0] * (1 + self.loss.trains)


def fuse_loss_decoding(rewriter: Rewriter, match: Match) -> Operation | None:
    op, (x, weight, labels) = match.operation.op, match.operation.inputs
    assert isinstance(op, LinearCrossEntropy)
    if (found := stored_inputs(rewriter.graph, weight)) is None:
        return None
    return match.operation._replace(op=StoredCrossEntropy(op, found[0]), inputs=(x, labels, *found[1]))


def _layout(rows: int, width: int, trains: bool) -> list[int]:
    """Returns where the states, the hidden rows, the mixed rows and the logits begin in the scratch, and its end."""
    sizes = (1, rows * _STATE_SIZE, rows * width, rows * width * trains, rows * CHUNK)
    return list(accumulate(round_up(size, CACHE_LINE) for size in sizes))


def _scratch_size(op: LinearCrossEntropy | StoredCrossEntropy, inputs: Sequence[TensorType], _: int) -> int:
    rows, width = inputs[0].shape
    return _layout(rows, width, (op.loss if isinstance(op, StoredCrossEntropy) else op).trains)[-1]


SCRATCH.update(dict.fromkeys((LinearCrossEntropy, StoredCrossEntropy), _scratch_size))


@lowers(LinearCrossEntropy)
def on_floats(op: LinearCrossEntropy, site: Site) -> Iterator[Command]:
    classes, width = site.shapes[1]
    weight = Matrix.of(Decode("F32", width), site.inputs[1:2], site.dtypes[1:2], classes)
    return _commands(site, site.inputs[2], weight, op.trains)


@lowers(StoredCrossEntropy)
def on_stored(op: StoredCrossEntropy, site: Site) -> Iterator[Command]:
    weight = Matrix.of(op.decode, site.inputs[2:], site.dtypes[2:], *site.shapes[2])
    return _commands(site, site.inputs[1], weight, op.loss.trains)


def _commands(site: Site, labels: int, weight: Matrix, trains: bool) -> Iterator[Command]:
    assert site.scratch is not None
    (rows, width), work = site.shapes[0], (site.scratch, 0)
    states, hidden, mixed, logits, _ = _layout(rows, width, trains)
    common = integers(rows, width, weight.rows, states, hidden, mixed * trains, logits)
    yield Command("take_scored_rows", [work, (site.inputs[0], 0), (labels, 0)], common, rows * width)
    for first in range(0, weight.rows, CHUNK):
        chunk, scores = range(first, min(first + CHUNK, weight.rows)), (site.scratch, logits)
        yield from multiply_stored(
            weight, (site.scratch, hidden), scores, rows, transposed=True, rows=chunk, live=work
        )
        yield Command("softmax_chunk", [work], common + integers(first, len(chunk)), 4 * rows * len(chunk))
        if trains:
            total = (site.scratch, mixed)
            yield from multiply_stored(
                weight, scores, total, rows, transposed=False, rows=chunk, accumulates=True, live=work
            )
    outputs = [*((x, 0) for x in site.outputs), None][:3]
    yield Command("put_scored_rows", [*outputs, work, (labels, 0)], common, rows * width, writes=3)
