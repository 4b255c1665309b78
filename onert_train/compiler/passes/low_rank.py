"""Adds a product of two thin matrices beside a layer's kernel: LoRA (Hu et al., 2021)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from onert_train.ir import Array, Graph, Operation, Shape
from onert_train.ir.errors import UnsupportedError
from onert_train.ops.base import inverse
from onert_train.ops.composite import decompose
from onert_train.ops.composites.recurrent import Recurrent
from onert_train.ops.convolution import Conv2D
from onert_train.ops.elementwise import Cast
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Reshape, Transpose
from onert_train.ops.quantization import Dequantize, FakeQuantize
from onert_train.ops.rewriting import (
    Match,
    Rewriter,
    Rule,
    rewrite,
    walk_back,
    walk_forward,
)
from onert_train.ops.stored import Decode, stored_weights
from onert_train.ops.value import Tracer, Value
from onert_train.ops.window import Window

Moves: TypeAlias = tuple[Reshape | Transpose, ...]

_TRANSPOSE = Transpose((1, 0))
_POINT = Window((1, 1))


def factor_names(kernel: str) -> tuple[str, str]:
    """Returns the names of A, which is [rank, inputs], and B, which is [outputs, rank]."""
    return f"{kernel}/lora_A", f"{kernel}/lora_B"


class Layout(NamedTuple):
    """Makes a matrix of [outputs, inputs] from a kernel as its file has it."""

    stored: Shape
    moves: Moves

    @property
    def shape(self) -> Shape:
        return tuple(self._moved(np.broadcast_to(np.False_, self.stored)).shape)

    def positions(self) -> Array:
        """Returns, for each element of the matrix, its place in the stored kernel."""
        return self._moved(np.arange(prod(self.stored)).reshape(self.stored))

    def equals(self, other: Layout) -> bool:
        return self == other or np.array_equal(self.positions(), other.positions())

    def added(self, kernel: Array, matrix: Array) -> Array:
        return np.add(kernel, self.as_stored(matrix), dtype=kernel.dtype)

    def as_stored(self, matrix: Array) -> Array:
        """Undoes the moves."""
        for count, move in reversed(list(enumerate(self.moves))):
            before = self._replace(moves=self.moves[:count]).shape
            matrix = (
                matrix.reshape(before) if isinstance(move, Reshape) else matrix.transpose(inverse(move.order))
            )
        return matrix

    def _moved(self, array: Array) -> Array:
        for move in self.moves:
            array = array.reshape(move.shape) if isinstance(move, Reshape) else array.transpose(move.order)
        return array


class _Site(NamedTuple):
    at: int  # The position of the operation that applies the kernel,
    result: int  # its result,
    side: int  # and which of its inputs the kernel is.
    layout: Layout


class Kernels:
    """Finds out where a graph applies its constants as matrices. Raises `UnsupportedError` where one is not."""

    def __init__(self, graph: Graph) -> None:
        graph = decompose(graph, lambda _, operation: isinstance(operation.op, Recurrent))
        self._graph, self._activations = graph, graph.downstream(graph.inputs)
        self._stored = stored_weights(graph)
        self._constants = {
            x.name: at for at, x in enumerate(graph.operands) if x.data is not None and graph.users[at]
        }

    def layout(self, name: str) -> Layout:
        """Returns the layout in which the first layer that uses the kernel sees it."""
        if not (sites := self._sites(name)):
            raise UnsupportedError(f"no layer of the main graph applies {name!r}")
        self.uses(name, sites[0].layout)
        return sites[0].layout

    def uses(self, name: str, layout: Layout) -> list[tuple[_Site, bool]]:
        """Lists each use, and whether it applies the transpose of that matrix, as a tied decoder does."""
        found, transposed = [], layout._replace(moves=(*layout.moves, _TRANSPOSE))
        for site in self._sites(name):
            is_transposed = not site.layout.equals(layout)
            if is_transposed and not site.layout.equals(transposed):
                raise UnsupportedError(f"the layers that share {name!r} read it as different matrices")
            found.append((site, is_transposed))
        return found

    def _sites(self, name: str) -> list[_Site]:
        if (constant := self._constants.get(name)) is None:
            return []
        # Merging changes the kernel for all of its readers, so each of them must take the adapter.
        graph, sites = self._graph, []
        shape = (self._stored.get(constant) or graph.operands[constant].type).shape
        if any(walk_back(graph, y, self._keeps_values)[0] == constant for y in graph.outputs):
            raise UnsupportedError(f"{name!r} is an output of the model")
        for at, x, passed in walk_forward(graph, constant, self._keeps_values):
            operation = graph.operations[at]
            if not (last := self._as_matrix(operation, side := operation.inputs.index(x))):
                raise UnsupportedError(
                    f"{operation.origin} does not apply {name!r} as the whole matrix of a dense layer, a matrix "
                    "product or a 1x1 convolution without groups"
                )
            moves = (each.op for each in passed if isinstance(each.op, Reshape | Transpose))
            sites.append(_Site(at, operation.outputs[0], side, Layout(shape, (*moves, *last))))
        return sorted(sites, key=lambda site: site.at)

    def _keeps_values(self, operation: Operation) -> bool:
        return isinstance(operation.op, Reshape | Transpose) or (
            isinstance(operation.op, Decode | Dequantize | FakeQuantize | Cast)
            and self._graph.operands[operation.outputs[0]].type.is_float
            and self._activations.isdisjoint(operation.inputs)
        )

    def _as_matrix(self, operation: Operation, side: int) -> Moves:
        """Returns the moves from this input to [outputs, inputs], if it enters a plain matmul with an activation."""
        op, kernel = operation.op, self._graph.operands[operation.inputs[side]].type
        if not kernel.is_float or self._activations.isdisjoint(operation.inputs):
            return ()
        if type(op) is Conv2D and side == 1 and op.groups == 1 and op.window.size == _POINT.size:
            return (Reshape((kernel.shape[0], kernel.shape[3])),)
        if isinstance(op, Recurrent) and side == 1:
            return (Reshape(kernel.shape),)
        if type(op) is MatMul and prod(kernel.shape[:-2]) == 1:
            is_transposed = not op.transpose_b if side else op.transpose_a
            return (Reshape(kernel.shape[-2:]), *([_TRANSPOSE] if is_transposed else []))
        return ()


def with_adapters(
    graph: Graph, layouts: Mapping[str, Layout], factors: Mapping[str, Array], scale: float
) -> Graph:
    """Makes each layer that applies one of these kernels add `scale` B (A x) to its result, which keeps its index."""
    # A composite that reads an adapted kernel gives way to its parts, unless it is recurrent.
    adapted = graph.downstream(at for at, x in enumerate(graph.operands) if x.name in layouts)
    adapted -= graph.downstream(graph.inputs)
    tracer = Tracer(
        decompose(graph, lambda _, x: isinstance(x.op, Recurrent) or adapted.isdisjoint(x.inputs))
    )
    pairs = {name: [tracer.constant(factors[x], x).index for x in factor_names(name)] for name in layouts}
    for factor in chain(*pairs.values()):
        tracer.operands[factor] = tracer.operands[factor]._replace(role="learned")
    graph = replace(graph, operands=tuple(tracer.operands), operations=tuple(tracer.operations))
    kernels = Kernels(graph)
    uses = {
        site.result: (name, site.side, transposed)
        for name in layouts
        for site, transposed in kernels.uses(name, layouts[name])
    }

    def adapt(rewriter: Rewriter, match: Match) -> Value | list[Value] | None:
        operation = match.operation
        if (use := uses.get(operation.outputs[0])) is None:
            return None
        name, side, is_transposed = use
        inputs, (a, b) = rewriter.values(operation.inputs), rewriter.values(pairs[name])
        if is_transposed:
            a, b = b.transpose(_TRANSPOSE.order), a.transpose(_TRANSPOSE.order)
        x = inputs[1 - side]
        if isinstance(operation.op, Recurrent):
            # Every step reads the kernel, so changing it once costs least.
            kernel = inputs[1] + (b @ a * scale).astype(x.dtype)
            return list(rewriter.emit(operation.op, x, kernel, *inputs[2:]))
        change = _low_rank_term(operation, side, x, a.astype(x.dtype), b.astype(x.dtype), scale)
        return change.reshape(rewriter.shape(operation.outputs[0])) + rewriter.emit(operation.op, *inputs)[0]

    return rewrite(graph, [Rule((MatMul, Conv2D, Recurrent), adapt)])


def _low_rank_term(operation: Operation, side: int, x: Value, a: Value, b: Value, scale: float) -> Value:
    def scaled(thin: Value) -> Value:
        return thin if scale == 1 else thin * scale

    op = operation.op
    if not isinstance(op, MatMul):
        a, b = (each.reshape((each.shape[0], 1, 1, each.shape[1])) for each in (a, b))
        return scaled(x.apply(op, a)).apply(Conv2D(_POINT), b)
    if side:
        return scaled(x.apply(MatMul(op.transpose_a, True), a)).apply(MatMul(False, True), b)
    return b.apply(MatMul(), scaled(a.apply(MatMul(False, op.transpose_b), x)))
