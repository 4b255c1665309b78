"""The imported graph, which no pass has touched, in float64.

It shares only the importer and the reference kernels with the product: slopes are central differences, so neither
the gradient rules nor the autodiff driver take part.

Tolerances come from Monte Carlo arithmetic: the graph runs again with a random error of float32's size in each
operation, and the spread of the results shows how far rounding alone can move them.
"""

from dataclasses import replace
from itertools import count
from math import sqrt

import numpy as np

from onert_train.backends.reference.registry import compute
from onert_train.ops.composite import decompose

ROUNDING = 2.0**-22  # Four roundings of float32, since a kernel is several.
# These move or choose numbers, and round nothing.
_EXACT = {
    *(
        "Reshape",
        "Transpose",
        "Slice",
        "SliceGradient",
        "Concat",
        "Pad",
        "BroadcastTo",
        "Copy",
        "Gather",
        "Select",
    ),
    *(
        "Max",
        "Maximum",
        "Minimum",
        "MaxPool2D",
        "Clip",
        "Abs",
        "Neg",
        "Sign",
        "Floor",
        "Round",
        "Cast",
        "Dropout",
    ),
}
# Runtimes approximate these, and their slopes, to an absolute error.
_SATURATING = {"Sigmoid", "Tanh", "Erf", "Softplus", "LogSoftmax", "Sin", "Cos"}


def _widened(array):
    return np.asarray(array, np.float64 if array.dtype.kind == "f" else array.dtype)


def joined(runs):
    """Returns each output for all runs together."""
    return [np.concatenate(parts) for parts in zip(*runs, strict=True)]


class Oracle:
    def __init__(self, graph, feeds):
        """`feeds` has a list of inputs for each run of the graph."""
        self._graph, self._feeds = graph, feeds

    def results(self, weights, draw=None, slope_rounding=0.0, base=None):
        """Returns each output for all runs, and a record of the pass.

        `draw` numbers the random errors, and each odd one mirrors the one before. With the record of a pass at
        nearby weights as `base`, quantization passes the difference straight through, as training does.
        """
        evaluation = _Evaluation(weights, draw, slope_rounding, base)
        with np.errstate(all="ignore"):
            runs = [evaluation.run(self._graph, list(map(evaluation.stored, feed))) for feed in self._feeds]
        return joined(runs), evaluation.record


class _Evaluation:
    def __init__(self, weights, draw, slope_rounding, base):
        self._weights, self._slope_rounding, self._base = weights, slope_rounding, base
        self._random = None if draw is None else np.random.default_rng(draw // 2)
        # Later draws are smaller too: among many near ties, large errors seldom pick the one that small ones do.
        self._factor = (-1) ** (draw or 0) / (1 if (draw or 0) < 16 else 2 ** (draw // 2 % 7))
        # Runtimes differ in whether they flush float32's subnormal numbers.
        self._underflow = 2.0 ** (-126 if (draw or 0) // 2 % 2 else -150)
        self.record, self._positions = {}, count()

    def _noise(self, shape):
        return self._factor * self._random.standard_normal(shape)

    def stored(self, array):
        """Inputs and weights get errors too, which stand for those of the products that a kernel sums."""
        array = _widened(array)
        return array if self._random is None else array * (1 + ROUNDING * self._noise(array.shape))

    def run(self, graph, inputs):
        graph = decompose(graph)
        values = {at: _widened(x.data) for at, x in enumerate(graph.operands) if x.data is not None}
        given = {at for at in values if graph.operands[at].name in self._weights}
        values |= {at: self.stored(self._weights[graph.operands[at].name]) for at in sorted(given)}
        values.update(zip(graph.inputs, inputs, strict=True))
        for op, sources, results, *_ in graph.operations:
            arguments = [values[at] for at in sources]
            is_real = op.name == "Dequantize" and sources[0] in given
            values.update(zip(results, arguments[:1] if is_real else self._apply(op, arguments), strict=True))
        return [values[at] for at in graph.outputs]

    def _apply(self, op, arguments):
        match op.name:
            case "If":
                return self.run(op.then if arguments[0].item() else op.otherwise, arguments[1:])
            case "While":
                carried = len(op.body.outputs)
                while self.run(op.condition, arguments)[0].item():
                    arguments = [*self.run(op.body, arguments), *arguments[carried:]]
                return arguments[:carried]
            case "Deferred":
                narrow = [x.astype(np.float32) if x.dtype.kind == "f" else x for x in arguments]
                return self.run(op.specialize(narrow).graph, arguments)
            case "NonZero":
                return [np.argwhere(arguments[0])]
            case "Cast" if op.dtype.kind == "f":
                op = replace(op, dtype=np.dtype(np.float64))
        y, *others = (_widened(np.asarray(each)) for each in compute(op, arguments))
        if op.name in _EXACT or y.dtype.kind != "f":
            return [y, *others]
        position, x = next(self._positions), arguments[0]
        self.record[position] = x, y
        x0, y0 = (self._base or {}).get(position, (x, y))
        x0, y0 = (x0, y0) if (x0.shape, y0.shape) == (x.shape, y.shape) else (x, y)
        if op.name == "FakeQuantize":
            level = np.rint(x0 / arguments[1]) + arguments[2]
            return [y0 + (x - x0) * ((op.low <= level) & (level <= op.high))]
        if self._random is None:
            return [y]
        y = y + self._error(op.name, arguments, x0, y, y0)
        return [np.where(np.abs(y) < self._underflow, 0, y)]

    def _error(self, name, arguments, x0, y, y0):
        x, noise = arguments[0], self._noise(y.shape)
        if name in ("Softmax", "LogSoftmax", "CumSum", "Normalize"):
            terms = max(y.shape)
        elif name in ("MatMul", "Conv2D"):
            terms = max(arguments[1].shape)
        else:
            terms = max(x.size // max(y.size, 1), 1)
        # The errors of a long sum add up, and partly in step, where its terms are alike.
        error = y * (noise + self._noise(()) * (terms > 1)) * sqrt(terms)
        noise = self._noise(y.shape)
        if name in _SATURATING:
            error = error + noise * (1 + x - x0) * sqrt(terms)
        elif name == "Gelu":
            error = error + noise * x
        elif name == "Softmax":  # Its slope is a difference, which cancels where one class has it all.
            error = error + noise * y * (x - x0)
        return ROUNDING * np.nan_to_num(
            error, posinf=0, neginf=0
        ) + self._slope_rounding * noise * np.nan_to_num(y - y0)
