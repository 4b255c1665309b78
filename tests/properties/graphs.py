"""What the generators of both formats share: a graph that grows by one builder at a time.

The stock runtime runs each operator as it is added. Builders therefore see real shapes and values without any
shape rules of their own, and one that the runtime refuses, or that overflows, is taken back.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import prod
from typing import NamedTuple

import numpy as np

MOST_ELEMENTS = 10_000  # In one sample of one tensor.
LARGEST = 1e6  # Its square, times a few slopes, still fits float32.


class Unfit(Exception):
    """The builder does not suit the tensors that it drew."""


class Refused(Exception):
    """The stock runtime does not run the file."""


def require(condition):
    if not condition:
        raise Unfit


class Builders(dict):
    """By operator, a function of the graph that returns a new float tensor."""

    def register(self, kinds):
        """Takes a function of the graph and the operator's name."""
        return lambda function: self.update({kind: partial(function, kind=kind) for kind in kinds.split()})


def _binary(kind, swapped=False):
    return lambda a, b: a.graph.call(kind, *((b, a) if swapped else (a, b)))


@dataclass(eq=False)
class Tensor:
    graph: "RandomGraph"
    name: str
    runs: list  # Its value in each run of the file.
    is_constant: bool = False
    fields: dict = field(default_factory=dict)  # What else its format says of it.

    shape = property(lambda self: self.runs[0].shape)
    dtype = property(lambda self: self.runs[0].dtype)
    rank = property(lambda self: len(self.shape))
    width = property(lambda self: prod(self.shape[1:]))
    peak = property(lambda self: max(float(np.abs(run).max(initial=0)) for run in self.runs))

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(x, True) for x in ("Add", "Sub", "Mul", "Div"))

    def __neg__(self):
        return self.graph.call("Neg", self)

    def __repr__(self):
        if self.is_constant and self.runs[0].size <= 8 and self.name[0] == "c":
            return str(self.runs[0].tolist())
        return f"{self.name}{'' if self.dtype == np.float32 else f':{self.dtype}'}{list(self.shape)}"


class Node(NamedTuple):
    kind: str
    inputs: list  # None for an absent one.
    outputs: list
    attributes: dict

    def __repr__(self):
        arguments = [*map(repr, self.inputs), *(f"{key}={x}" for key, x in self.attributes.items())]
        return f"{', '.join(map(repr, self.outputs))} = {self.kind}({', '.join(arguments)})"


class Body(NamedTuple):
    nodes: list
    inputs: list
    outputs: list

    def walk(self):
        """Yields the nodes, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for each in node.attributes.values():
                yield from each.walk() if isinstance(each, Body) else ()

    def free(self):
        """Lists the tensors that it reads and does not define."""
        read, defined = [], set(self.inputs)
        for node in self.nodes:
            inner = [x for each in node.attributes.values() if isinstance(each, Body) for x in each.free()]
            read += [*node.inputs, *inner]
            defined.update(node.outputs)
        return [x for x in dict.fromkeys([*read, *self.outputs]) if x and x not in defined]


class RandomGraph:
    """Axis 0 of each tensor in `pool` is the batch.

    A format adds `serialized` and `run`, and the operators that patterns use: `call`, `reduce`, `reshape`,
    `transpose`, `slice`, `concat`, `broadcast`, `where`, `dense` and `softmax`.
    """

    def __init__(self, random):
        self.random, self._names = random, count()
        self.nodes, self.pool, self.dynamic_outputs, self.refusals = [], [], [], []
        self.is_open = self.chance(0.4)
        self.batch = self.choose(2, 3, 4, 5) if self.is_open else self.choose(1, 1, 1, 2)
        self.runs = 1 if self.is_open else self.choose(1, 2, 3, 4)
        self.inputs = [self._input() for _ in range(self.choose(1, 1, 2))]

    def _input(self):
        wide, few = self.choose(64, 257, 1000, 1024, 2048, 3001), self.integer
        shape = self.choose(
            (few(2, 40),),
            (wide,),
            (few(1, 3), wide),
            (few(2, 6), few(2, 18)),
            (few(3, 8), few(3, 8), few(1, 9)),
            (few(6, 12), few(6, 12), self.choose(8, 16, 19)),
        )
        centre, spread = self.choose(
            *[(0, 1)] * 5, (-12, 1), (40, 3), (1000, 30), (0, 100), (0, 1e-3), (0, 2e4)
        )
        runs = [centre + self.normal(self.batch, *shape) * spread for _ in range(self.runs)]
        return self.tensor(runs, prefix="x")

    def grow(self, builder, random):
        """Adds the builder's result to the pool, trying a few draws. Returns whether one fitted."""
        self.random = random
        for _ in range(8):
            before = self.nodes[:], self.dynamic_outputs[:]
            try:
                y = builder(self)
                require(y.rank >= 2 and y.shape[0] == self.batch and 0 < y.width <= MOST_ELEMENTS)
                require(y.dtype == np.float32 and y.peak <= LARGEST and y not in self.pool)
            except (Unfit, Refused) as error:
                self.refusals += [str(error)] if isinstance(error, Refused) else []
                self.nodes, self.dynamic_outputs = before
            else:
                self.pool.append(y)
                return True
        return False

    def finished(self):
        """Returns the main graph. Whatever nothing reads is an output, and so is now and then a tensor that is read."""
        read = {x for node in Body(self.nodes, [], []).walk() for x in node.inputs}
        outputs = [x for x in self.pool if x not in read or self.chance(0.1)]
        return Body(self.nodes, self.inputs, outputs + self.dynamic_outputs)

    def tensor(self, runs, prefix="t", is_constant=False, **fields):
        return Tensor(self, f"{prefix}{next(self._names)}", runs, is_constant, fields)

    def constant(self, value, dtype=None, **fields):
        """Python's floats become float32, and its integers the format's type for indices."""
        if value is None or isinstance(value, Tensor):
            return value
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic):
            dtype = dtype or {"f": np.float32, "i": self.index_type}.get(array.dtype.kind)
        return self.tensor([array.astype(dtype or array.dtype)] * self.runs, "c", True, **fields)

    def add_node(self, kind, inputs, outputs, attributes):
        """Runs the operator, which fills in its outputs."""
        node = Node(kind, [self.constant(x) for x in inputs], outputs, attributes)
        fed = [x for x in Body([node], [], []).free() if not x.is_constant]
        feeds = [[x.runs[run] for x in fed] for run in range(self.runs)]
        results = self.run(self.serialized(Body([node], fed, outputs)), feeds)
        for at, output in enumerate(outputs):
            output.runs = [result[at] for result in results]
            require(output.runs[0].size <= 8 * MOST_ELEMENTS * self.batch)
            require(
                output.fields.get("may_overflow") or all(np.abs(x).max(initial=0) < 1e18 for x in output.runs)
            )
        self.nodes.append(node)
        return outputs[0] if len(outputs) == 1 else outputs

    def body(self, function, *like):
        """Builds a subgraph from a function of its inputs."""
        outer, self.nodes = self.nodes, []
        inputs = [self.tensor(self.constant(x).runs) for x in like]
        outputs = list(function(*inputs))
        inner, self.nodes = self.nodes, outer
        return Body(inner, inputs, outputs)

    # Draws.

    def chance(self, probability=0.5):
        return bool(self.random.random() < probability)

    def choose(self, *choices):
        return choices[self.random.integers(len(choices))]

    def integer(self, low, high):
        require(low <= high)
        return int(self.random.integers(low, high + 1))

    def integers(self, low, high, *shape):
        return self.random.integers(low, high + 1, shape).astype(self.index_type)

    def divisor(self, number):
        return self.choose(*(np.flatnonzero(number % np.arange(1, number + 1) == 0) + 1).tolist())

    def normal(self, *shape):
        return np.asarray(self.random.standard_normal(shape, np.float32))

    def weight(self, *shape, fan_in=1, centre=0):
        """Returns a new weight, or now and then one that is already in use."""
        require(prod(shape) <= 10 * MOST_ELEMENTS)
        used = [x for node in self.nodes for x in node.inputs if x and x.name[0] == "w" and x.shape == shape]
        if used and not centre and self.chance(0.3):
            return self.choose(*used)
        array = np.asarray(centre + self.normal(*shape) * (0.2 if centre else fan_in**-0.5))
        return self.tensor([array] * self.runs, "w", True)

    def axis(self, x):
        """Draws an axis other than the batch's, in either spelling."""
        return self.integer(1, x.rank - 1) - x.rank * self.chance()

    def axes(self, x):
        return sorted({self.integer(1, x.rank - 1) for _ in range(self.choose(1, 1, 2, 3))})

    def pick(self, rank=None, most=MOST_ELEMENTS):
        """Draws a tensor, mostly the latest, and reshapes or cuts it if need be."""
        x = self.pool[-1] if self.chance(0.65) else self.choose(*self.pool)
        if x.width > most:
            x = self.slice(self.reshape(x, [x.width]), 1, 0, most)
        return x if rank in (None, x.rank) else self.reshape(x, self.factors(x.width, rank - 1))

    def factors(self, size, number):
        if number == 1:
            return [size]
        first = min(self.divisor(size), self.divisor(size), key=lambda x: abs(x - size ** (1 / number)))
        return [first, *self.factors(size // first, number - 1)]

    def alike(self, x):
        """Draws a tensor of the same shape."""
        others = [y for y in self.pool if y.shape == x.shape and y is not x]
        return self.choose(*others) if others and self.chance(0.7) else self.call("Sin", self.within(x, 30))

    def partner(self, x):
        """Draws a tensor that broadcasts to `x`."""
        sizes = [self.choose(1, size, size) for size in x.shape[self.integer(1, x.rank - 1) :]]
        return self.choose(
            lambda: self.alike(x),
            lambda: self.reduce("Mean", self.alike(x), self.axes(x)),
            lambda: self.weight(*sizes),
            lambda: self.weight(x.shape[-1]),
            lambda: self.constant(self.choose(0.5, -2.0, 3.0, 1e-3, 100.0)),
        )()

    def pair(self):
        x = self.pick()
        y = x if self.chance(0.05) else self.partner(x)
        return (x, y) if self.chance(0.7) else (y, x)

    def condition(self, x):
        return self.call(self.choose("Less", "Greater"), x, self.partner(x))

    def span(self, size):
        """Draws the start, stop and step of a slice that is not empty."""
        start = self.integer(0, size - 1) * self.chance(0.7)
        return start, self.integer(start + 1, size), self.choose(1, 1, 2, 3)

    # Domains.

    def within(self, x, bound):
        return x if x.peak <= bound else x * (bound / x.peak)

    def positive(self, x):
        return (self.call("Abs", x) if self.chance() else x * x) + self.choose(1e-3, 0.5, 2.0)
