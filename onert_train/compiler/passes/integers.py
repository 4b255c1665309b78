"""Replaces the simulation of frozen 8-bit layers by integer operations, which round as the file's runtime does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from math import frexp, prod
from typing import NamedTuple, TypeAlias

import numpy as np

from onert_train.backends.reference import evaluate
from onert_train.ir import FLOAT32, FLOAT64, INT32, Array, Graph, Op, Operation, Origin, Shape, TensorType
from onert_train.ops import integer
from onert_train.ops.convolution import Conv2D, DepthwiseConv2D
from onert_train.ops.elementwise import Add, BiasAdd, Clip, Sub
from onert_train.ops.integer import INT8, UINT8, Levels
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Pad, Reshape, Transpose
from onert_train.ops.pooling import AveragePool2D, MaxPool2D
from onert_train.ops.quantization import Dequantize, FakeQuantize, Quantize
from onert_train.ops.reduction import Mean
from onert_train.ops.rewriting import Match, Rewriter, Rule, rewrite, walk_back
from onert_train.ops.value import Value
from onert_train.ops.window import Window

# Tells whether a layer may run as this operation, on inputs of these types.
Accepts: TypeAlias = Callable[[Origin, Op, tuple[TensorType, ...]], bool]

# LiteRT rounds ties in these operators away from zero or up. ONNX Runtime rounds all to even.
_LITERT_KINDS = ("AVERAGE_POOL_2D", "ADD", "SUB")
_MULTIPLIER_BITS = 21  # As in XNNPACK.
_POINT = Window((1, 1))


class _Grid(NamedTuple):
    """The values of an activation that is stored as uint8."""

    scale: np.float32
    zero_point: int


class _Activation(NamedTuple):
    operand: int
    grid: _Grid
    shape: Shape  # As the integer operation takes it.


class _Filter(NamedTuple):
    """A constant that is stored in 8 bits."""

    stored: int
    moves: Sequence[Op]  # What turns it into the layer's operand.
    scale: Array  # Broadcasts against that.
    zero_point: int


class _Layer(NamedTuple):
    op: Op
    activations: Sequence[_Activation]
    filter: _Filter | None = None
    constants: Sequence[Array] = ()


def run_in_integers(
    graph: Graph, trained: Collection[int], accepts: Accepts, *, is_watched: bool, refuses_nan: bool
) -> Graph:
    """Rewrites each layer between 8-bit roundings whose weights and ranges are constant, if no gradient passes.

    The real values of its result stay defined, by a Dequantize that is dropped if only integer layers follow.
    If the graph `is_watched`, each layer quantizes those values again, which gives the same integers.
    """
    if not any(isinstance(each.op, FakeQuantize) for each in graph.operations):
        return graph
    frozen = graph.downstream(graph.inputs) - graph.downstream(trained)
    rules = [Rule(FakeQuantize, _Layers(graph, accepts, is_watched, Quantize(UINT8, refuses_nan)).replace)]
    result = rewrite(graph, rules, scope=lambda each: frozen.issuperset(each.outputs))
    return graph if result is graph else result.pruned()


class _Layers:
    def __init__(self, graph: Graph, accepts: Accepts, is_watched: bool, quantize: Quantize) -> None:
        self._quantize = quantize
        self._graph, self._accepts, self._is_watched = graph, accepts, is_watched
        self._stored: dict[int, Value] = {}  # The integers of the activations so far.
        self._results: dict[tuple[int, _Grid], Value | None] = {}

    def replace(self, rewriter: Rewriter, match: Match) -> Value | None:
        rounding = match.operation
        if (grid := self._grid_of(rounding)) is None:
            return None
        # ONNX may round one result for each of its readers.
        if (key := (rounding.inputs[0], grid)) not in self._results:
            self._results[key] = self._emit_layer(rewriter, *key)
        if (stored := self._results[key]) is None:
            return None
        self._stored[rounding.outputs[0]], rewriter.origin = stored, rounding.origin
        return stored.apply(Dequantize(), *_parameters(rewriter, grid))

    def _emit_layer(self, rewriter: Rewriter, real: int, grid: _Grid) -> Value | None:
        """Emits the layer whose result is `real`, rounded to the grid."""
        result, after = walk_back(self._graph, real, lambda x: isinstance(x.op, Clip | Reshape))
        last = self._graph.definition(result)
        if last is None or (layer := self._layer(last, grid, _levels(grid, after))) is None:
            return None
        types = [TensorType(UINT8, x.shape) for x in layer.activations]
        if layer.filter:
            types.append(self._graph.operands[layer.filter.stored].type)
            for move in layer.filter.moves:
                (types[-1],) = move.output_types(types[-1])
        if not self._accepts(last.origin, layer.op, (*types, *map(TensorType.of, layer.constants))):
            return None
        rewriter.origin = last.origin
        inputs = [self._integers(rewriter, x.operand, x.grid).reshape(x.shape) for x in layer.activations]
        if layer.filter:
            inputs.append(rewriter.value(layer.filter.stored))
            for move in layer.filter.moves:
                inputs[-1] = inputs[-1].apply(move)
        (stored,) = rewriter.emit(layer.op, *inputs, *map(rewriter.constant, layer.constants))
        return stored.reshape(self._shape(real))

    def _layer(self, last: Operation, grid: _Grid, levels: Levels) -> _Layer | None:
        if isinstance(last.op, Add):
            for total, bias in (last.inputs, last.inputs[::-1]):
                product = self._graph.definition(self._graph.viewed(total))
                (shape, own), channels = (x.shape for x in self._graph.types((total, bias))), 0
                if product and shape == self._shape(last.outputs[0]):
                    channels = prod(self._shape(product.outputs[0])[-1:])
                is_bias = shape[-1:] == own[-1:] == (prod(own),) == (channels,)
                if product and is_bias and (found := self._product(product, bias, grid, levels)):
                    return found
        if type(last.op) in (Add, BiasAdd, Sub):
            return self._sum(last, grid, levels)
        if isinstance(last.op, MaxPool2D | AveragePool2D | Mean):
            return self._pool(last, grid, levels)
        return self._product(last, None, grid, levels)

    def _product(self, layer: Operation, bias: int | None, grid: _Grid, levels: Levels) -> _Layer | None:
        op = layer.op
        if not isinstance(op, Conv2D | DepthwiseConv2D | MatMul):
            return None
        x, w = self._activation(layer.inputs[0]), self._filter(layer.inputs[1])
        shape = self._shape(layer.inputs[1])
        if isinstance(op, MatMul):
            if x is None or w is None or op.transpose_a or len(shape) != 2:
                return None
            if not op.transpose_b:
                w, shape = w._replace(moves=(*w.moves, Transpose((1, 0))), scale=w.scale.T), shape[::-1]
            shape, window = (shape[0], 1, 1, shape[1]), _POINT
            w = w._replace(moves=(*w.moves, Reshape(shape)), scale=w.scale[:, None, None])
            x = x._replace(shape=(prod(x.shape[:-1]), 1, 1, shape[3]))
        else:
            x, window = self._without_padding(layer.inputs[0], op.window) or (x, op.window)
        channels = shape[axis := 3 if isinstance(op, DepthwiseConv2D) else 0]
        if x is None or w is None or w.scale.size != w.scale.shape[axis] or not prod(shape):
            return None
        steps = np.broadcast_to(x.grid.scale * w.scale.reshape(-1), channels)
        with np.errstate(all="ignore"):
            scales, biases = steps / grid.scale, self._integer_bias(bias, steps)
        # Kernels may take the zero points off last, and so hold twice as much on the way.
        largest = 2 * prod(shape) // channels * 255 * 255
        if biases is None or not np.isfinite(scales).all() or not np.abs(biases).max() + largest < 2**31:
            return None
        fields = window, x.grid.zero_point, w.zero_point, levels
        new = (
            integer.IntegerDepthwiseConv2D(*fields)
            if isinstance(op, DepthwiseConv2D)
            else integer.IntegerConv2D(*fields, op.groups if isinstance(op, Conv2D) else 1)
        )
        return _Layer(new, [x], w, [biases.astype(INT32), scales])

    def _integer_bias(self, bias: int | None, steps: Array) -> Array | None:
        """Returns the bias in steps of the sum, if it is a constant that is stored in them."""
        if bias is None:
            return np.zeros(steps.shape)
        source, passed = walk_back(self._graph, bias, lambda x: isinstance(x.op, Reshape | Dequantize))
        real = self._graph.operands[source].data
        for operation in passed:
            others = self._constants(operation.inputs[1:])
            real = None if real is None or others is None else evaluate(operation.op, [real, *others])[0]
        if real is None:
            return None
        exact = np.where(real.reshape(-1) == 0, 0, real.reshape(-1).astype(FLOAT64) / steps)
        return np.rint(exact) if np.allclose(exact, np.rint(exact), rtol=1e-5, atol=1e-2) else None

    def _sum(self, layer: Operation, grid: _Grid, levels: Levels) -> _Layer | None:
        a, b = map(self._activation, layer.inputs)
        if a is None or b is None or a.shape != b.shape:
            return None
        first, second = (float(x.grid.scale / grid.scale) for x in (a, b))
        if not 2**-10 <= max(first, second) < 2**8:
            return None
        shift = _MULTIPLIER_BITS - frexp(max(first, second))[1]
        multipliers = round(first * 2**shift), round(second * 2**shift) * (-1 if type(layer.op) is Sub else 1)
        zeros, ties_up = (a.grid.zero_point, b.grid.zero_point), layer.origin.kind in _LITERT_KINDS
        return _Layer(integer.IntegerAdd(zeros, multipliers, shift, levels, ties_up), [a, b])

    def _pool(self, layer: Operation, grid: _Grid, levels: Levels) -> _Layer | None:
        op, x = layer.op, self._activation(layer.inputs[0])
        if x is None or not prod(x.shape) > 0:
            return None
        if isinstance(op, Mean):
            axes = sorted(op.axes)
            if not axes or axes[0] == 0 or axes[-1] - axes[0] >= len(axes):
                return None
            before, count, after = map(prod, np.split(x.shape, (axes[0], axes[-1] + 1)))
            x, window = x._replace(shape=(int(before), 1, int(count), int(after))), Window((1, int(count)))
        else:
            assert isinstance(op, MaxPool2D | AveragePool2D)
            window = op.window
        if isinstance(op, MaxPool2D):
            return _Layer(integer.IntegerMaxPool2D(window, levels), [x]) if x.grid == grid else None
        if prod(window.size) * 255 >= 2**31:
            return None
        if layer.origin.kind in _LITERT_KINDS and x.grid == grid:
            # It averages the stored numbers themselves, so that their zero decides the ties.
            zero = -self._rounding(layer.inputs[0])[1]
            return _Layer(
                integer.IntegerAveragePool2D(window, levels._replace(zero_point=zero), zero, 1, True), [x]
            )
        if isinstance(op, AveragePool2D) and x.grid.scale == grid.scale and x.shape[1:3] != window.size:
            return None  # ONNX Runtime sums these in floats, whose errors decide the many ties.
        scale = float(x.grid.scale / grid.scale)
        return _Layer(integer.IntegerAveragePool2D(window, levels, x.grid.zero_point, scale), [x])

    def _shape(self, operand: int) -> Shape:
        return self._graph.operands[operand].type.shape

    def _constants(self, operands: Sequence[int]) -> list[Array] | None:
        found = [data for x in operands if (data := self._graph.operands[x].data) is not None]
        return found if len(found) == len(operands) else None

    def _grid_of(self, rounding: Operation | None) -> _Grid | None:
        if rounding is None or not isinstance(op := rounding.op, FakeQuantize):
            return None
        parameters, result = (
            self._constants(rounding.inputs[1:]),
            self._graph.operands[rounding.outputs[0]].type,
        )
        if parameters is None or op.high - op.low != 255 or result.dtype != FLOAT32 or result.is_dynamic:
            return None
        scale, zero_point = parameters
        if scale.size != 1 or not 1e-30 < scale.item() < 1e30 or not op.low <= zero_point.item() <= op.high:
            return None
        return _Grid(np.float32(scale.item()), int(zero_point.item()) - op.low)

    def _rounding(self, operand: int) -> tuple[_Grid | None, int]:
        """Returns the grid that an operand's values lie on, and the lowest integer of the file's type for it."""
        source, _ = walk_back(self._graph, operand, _keeps_grid)
        rounding = self._graph.definition(source)
        low = rounding.op.low if rounding and isinstance(rounding.op, FakeQuantize) else 0
        return self._grid_of(rounding), low

    def _activation(self, operand: int) -> _Activation | None:
        grid, _ = self._rounding(operand)
        return grid and _Activation(operand, grid, self._shape(operand))

    def _without_padding(self, operand: int, window: Window) -> tuple[_Activation, Window] | None:
        """Moves a border of zeros into the window, if a Pad made one and at most rounded it again."""
        rounding = self._graph.definition(operand)
        grid = self._grid_of(rounding)
        pad = self._graph.definition(rounding.inputs[0]) if rounding and grid else rounding
        if (
            pad is None
            or not isinstance(pad.op, Pad)
            or pad.op.fill
            or any(pad.op.widths[0] + pad.op.widths[3])
        ):
            return None
        if self._is_watched or (x := self._activation(pad.inputs[0])) is None or grid not in (None, x.grid):
            return None
        rows, columns = (
            (a + c, b + d) for (a, b), (c, d) in zip(window.padding, pad.op.widths[1:3], strict=True)
        )
        return x, window._replace(padding=(rows, columns))

    def _filter(self, operand: int) -> _Filter | None:
        source, moves = walk_back(self._graph, operand, lambda x: isinstance(x.op, Reshape | Transpose))
        maker = self._graph.definition(source)
        if (
            maker is None
            or not isinstance(maker.op, Dequantize)
            or not (found := self._constants(maker.inputs))
        ):
            return None
        stored, scale, zero_point = found
        if (
            stored.dtype not in (INT8, UINT8)
            or scale.dtype != FLOAT32
            or scale.size != max(scale.shape, default=1)
        ):
            return None
        zero, limits = zero_point.flat[0], np.iinfo(stored.dtype)
        if (zero_point != zero).any() or not limits.min <= zero <= limits.max:
            return None
        scale = scale.reshape((1,) * (stored.ndim - scale.ndim) + scale.shape)
        for move in moves:
            before, after = self._shape(move.inputs[0]), self._shape(move.outputs[0])
            if isinstance(move.op, Transpose):
                scale = scale.transpose(move.op.order)
                continue
            inner = prod(before[int(np.argmax(scale.shape)) + 1 :])
            sizes = [
                n if n == scale.size and prod(after[at + 1 :]) == inner else 1 for at, n in enumerate(after)
            ]
            if prod(sizes) != scale.size:
                return None
            scale = scale.reshape(sizes)
        return _Filter(maker.inputs[0], [move.op for move in moves], scale, int(zero))

    def _integers(self, rewriter: Rewriter, operand: int, grid: _Grid) -> Value:
        """Returns an activation as uint8: from the integer layer that made it, or else quantized here."""
        if self._is_watched:
            return rewriter.value(operand).apply(self._quantize, *_parameters(rewriter, grid))
        source, _ = walk_back(
            self._graph,
            operand,
            lambda x: x.outputs[0] not in self._stored and (x.op.is_view or self._grid_of(x) == grid),
        )
        # What lies behind a rounding to this grid may be stored in another.
        if source in self._stored and self._rounding(source)[0] == grid:
            return self._stored[source]
        if operand not in self._stored:
            self._stored[operand] = rewriter.value(source).apply(self._quantize, *_parameters(rewriter, grid))
        return self._stored[operand]


def _keeps_grid(operation: Operation) -> bool:
    op = operation.op
    return isinstance(op, Reshape | Transpose) or (isinstance(op, Pad) and not op.fill)


def _parameters(rewriter: Rewriter, grid: _Grid) -> list[Value]:
    return [rewriter.constant(np.array(each, FLOAT32)) for each in grid]


def _levels(grid: _Grid, after: Sequence[Operation]) -> Levels:
    """Returns the levels that are left after the clips among these operations."""
    ends = np.array([-np.inf, np.inf], FLOAT32)
    for operation in after:
        if isinstance(operation.op, Clip):
            ends = ends.clip(operation.op.low, operation.op.high)
    with np.errstate(over="ignore"):
        low, high = np.clip(np.rint(ends / grid.scale) + grid.zero_point, 0, 255)
    return Levels(grid.zero_point, int(low), int(high))
