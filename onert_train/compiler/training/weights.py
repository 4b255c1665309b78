"""Gives each constant of a graph a role: what the author learned trains, and what the author computed stays.

The evidence is a constant's place in the graph and the regularity of its values, never its name.
Where the format states every constant's role, none is judged.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np

from onert_train.compiler.training.reach import unreached
from onert_train.compiler.training.regularity import Sample
from onert_train.compiler.training.ties import Tie, find_ties
from onert_train.compiler.training.uses import Route, Use, find_uses, upstream
from onert_train.ir import Array, Graph, Operation, Origin, Shape
from onert_train.ops.composite import outlined
from onert_train.ops.elementwise import Add, BiasAdd, Clip, Div, Elementwise, Mul, Sigmoid, Sqrt, Sub
from onert_train.ops.indexing import Gather
from onert_train.ops.maths import Gelu, Pow, PRelu
from onert_train.ops.matmul import MatMul
from onert_train.ops.normalization import BatchNorm, Normalize
from onert_train.ops.reduction import Softmax
from onert_train.ops.rewriting import (
    preserves_values,
    walk_back,
    walk_forward,
)
from onert_train.ops.stored import stored_weights
from onert_train.ops.subgraphs import flattened
from onert_train.ops.window import Sliding


@dataclass(frozen=True)
class Weight:
    name: str
    kind: str  # "kernel", "embedding", "bias", "scale", "offset", "slope", "statistic" or "joined".
    shape: Shape
    layers: tuple[Origin, ...]  # With those of its copies.
    frozen_because: str | None  # Why it trains only when asked for by its exact name.
    operand: int = field(repr=False)
    role: str = "learned"  # Or "computed", "doubtful", "unreached", "stored" or "copy".
    tie: Tie | None = field(default=None, repr=False)  # Of a copy.
    is_direct: bool = field(default=True, repr=False)  # It reaches a layer with no arithmetic on the way.

    @property
    def is_joined(self) -> bool:
        """Tells whether it only becomes part of an activation, as a class token or padding does."""
        return self.kind == "joined"


class _Verdict(NamedTuple):
    role: str
    reason: str | None = None


_LARGEST_KEPT = 1024  # Each constant is looked at several times, but large ones must not pile up in memory.
_LEARNED = _Verdict("learned")
_found: WeakKeyDictionary[Graph, list[Weight]] = WeakKeyDictionary()


def find_weights(graph: Graph) -> list[Weight]:
    """Lists every named constant that a layer applies to an activation, in the order of first use."""
    if graph not in _found:
        with np.errstate(all="ignore"):
            _found[graph] = _weights(graph)
    return list(_found[graph])


def ties_of(graph: Graph, changed: Collection[str]) -> dict[str, Tie]:
    """Maps the copies that follow the `changed` weights to their ties. One that is changed itself is on its own."""
    copies = (weight for weight in find_weights(graph) if weight.name not in changed)
    return {x.name: x.tie for x in copies if x.tie and x.tie.original in changed}


def with_copies(graph: Graph, values: Mapping[str, Array]) -> Mapping[str, Array]:
    """Adds to the values for an export those of the copies that follow them."""
    copies = {name: tie.copy_of(values[tie.original]) for name, tie in ties_of(graph, values).items()}
    # A view, since a value may be made only when it is read.
    return ChainMap(copies, cast("dict[str, Array]", values))


def _weights(graph: Graph) -> list[Weight]:
    named = [x for x in graph.operands if x.name and x.data is not None]
    if named and all(x.role for x in named):
        judge: _Stated = _Stated(graph)
        stops: Mapping[int, Origin] = {}
    else:
        judge, stops = _Judge(flattened(graph)), unreached(outlined(graph))
    operands, uses = judge.graph.operands, judge.uses
    stored = judge.stored
    verdicts = {constant: judge.verdict(constant) for constant in uses}
    learned = [x for x in uses if verdicts[x] == _LEARNED]
    ties = find_ties(graph, (x for x in learned if x < len(graph.operands) and judge.is_distinctive(x)))
    layers = {operands[x].name: [use.operation.origin for use in uses[x]] for x in uses}
    for copy, tie in ties.items():
        layers[tie.original] += layers[operands[copy].name]
        verdicts[copy] = _Verdict("copy", f"a copy of {tie.original!r}, which it follows")
    reached = {tie.original for copy, tie in ties.items() if copy not in stops}
    for x in learned:
        if x in stops and x not in ties and operands[x].name not in reached:
            verdicts[x] = _Verdict("unreached", f"no gradient reaches it through {stops[x].kind}")
    return [
        Weight(
            name=operands[x].name,
            kind=min(uses[x], key=lambda use: (use.kind == "joined", use.route)).kind,
            shape=stored[x].shape if x in stored else operands[x].type.shape,
            layers=tuple(dict.fromkeys(layers[operands[x].name])),
            frozen_because=verdicts[x].reason,
            operand=x,
            role=verdicts[x].role,
            tie=ties.get(x),
            is_direct=any(use.route is Route.MOVED for use in uses[x]),
        )
        for x in uses
    ]


class _Stated:
    """Takes the format's word that the named constants are learned, and reads none of them."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._activations = graph, graph.downstream(graph.inputs)
        self.stored = stored_weights(graph)
        self.uses: dict[int, list[Use]] = defaultdict(list)
        for constant, use in find_uses(graph, self._activations):
            self.uses[constant].append(use)

    def verdict(self, constant: int) -> _Verdict:
        if weight := self.stored.get(constant):
            return _Verdict("stored", f"stored as {weight.op.storage}, which only a LoRA adapter can tune")
        return _LEARNED

    def is_distinctive(self, constant: int) -> bool:
        return False


class _Judge(_Stated):
    """Judges kernels and embeddings first, and the other constants by where they stand among those."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        small, large = (lru_cache(most)(lambda x: Sample(graph.operands[x])) for most in (None, 8))
        self._sample: Callable[[int], Sample] = lambda x: (
            small(x) if graph.operands[x].type.size <= _LARGEST_KEPT else large(x)
        )
        self._kernels_at: dict[Origin, set[int]] = defaultdict(set)
        for constant, uses in self.uses.items():
            for use in uses:
                if use.kind in ("kernel", "embedding"):
                    self._kernels_at[use.operation.origin].add(constant)
        self._kernels = {
            x: self._kernel_verdict(x, its_uses)
            for x, uses in self.uses.items()
            if (its_uses := [use for use in uses if use.kind in ("kernel", "embedding")])
        }
        if _LEARNED not in self._kernels.values():
            # Regular values that no learned layer stands beside are how the model was initialised.
            self._kernels = {
                x: _LEARNED if own.role == "computed" else own for x, own in self._kernels.items()
            }
        layers = {
            use.result: use
            for x, verdict in self._kernels.items()
            for use in self.uses[x]
            if verdict == _LEARNED and use.kind in ("kernel", "embedding")
        }
        self._after_layer = graph.downstream(layers)
        self._open = self._awaiting_bias(layers)
        self._before_layer = upstream(
            graph, lambda each: self._normalises(each) or not layers.keys().isdisjoint(each.outputs)
        )
        self._before_activation = upstream(graph, _is_activation)
        self._before_attention = upstream(graph, self._attends)

    def verdict(self, constant: int) -> _Verdict:
        uses = self.uses[constant]
        if constant in self.stored:
            return super().verdict(constant)
        if constant in self._kernels:
            is_decoded = all(
                use.kind == "embedding"
                and use.operation.inputs[1] in self._after_layer
                and use.result not in self._before_layer
                for use in uses
            )
            return _Verdict("doubtful", "it decodes the outputs") if is_decoded else self._kernels[constant]
        sample = self._sample(constant)
        layers = {frozenset(self._kernels_at.get(use.operation.origin, ())) for use in uses}
        if any(use.kind == "bias" for use in uses) and len(layers) > 1 and sample.is_zero:
            return _Verdict("computed", "zeros that the converter shared among layers without a bias")
        if sample.is_zero and any(use.route is Route.FED or self._is_gated(use) for use in uses):
            return _Verdict("computed", "an initial state")
        verdicts = [self._use_verdict(constant, use) for use in sorted(uses, key=lambda use: use.route)]
        # Converters merge equal constants, and a formula's number must not move with a bias.
        is_shared = sample.is_uniform and (scalar := _Verdict("doubtful", "a scalar")) in verdicts
        return scalar if is_shared else _LEARNED if _LEARNED in verdicts else verdicts[0]

    def is_distinctive(self, constant: int) -> bool:
        """Tells whether an equal constant can be no coincidence, as the zeros and ones of new layers are."""
        values = self._sample(constant).values
        is_layer = constant in self._kernels
        return values.size >= 4 and len(set(np.abs(values.ravel()[-256:]).tolist())) > (2 if is_layer else 3)

    def _kernel_verdict(self, constant: int, uses: list[Use]) -> _Verdict:
        if constant in self.stored:
            return _LEARNED
        sample, use = self._sample(constant), min(uses, key=lambda use: use.route)
        if verdict := self._route_verdict(constant, use):
            return verdict
        source = self._source(use)
        if use.kind == "embedding":
            reason = sample.as_table(is_looked_up=True)
        elif (
            source
            and isinstance(source.op, Softmax)
            and (sample.as_table() or (sample.is_typed and not sample.is_uniform))
        ):
            reason = "the values that an expectation is taken over"
        elif use.route is not Route.MOVED and sample.is_mask:
            reason = "a mask"
        elif self._is_typed_filter(constant, use):
            reason = "a fixed filter"
        else:
            # A few values prove less than a bias does.
            reason = None if sample.values.size < 32 and self._has_bias(use) else sample.as_kernel()
        if reason:
            return _Verdict("computed", reason)
        if sample.is_zero and use.route is Route.FED:
            return _Verdict("doubtful", "an initial state")
        return _LEARNED

    def _is_typed_filter(self, constant: int, use: Use) -> bool:
        """Recognises averages, and a pre-emphasis or a mix or scaling of the colours at the input."""
        sample, graph = self._sample(constant), self.graph
        is_small = sample.values.size <= 9 and use.route is Route.MOVED
        is_small = is_small and self._source(use) is None
        if is_small and sample.diagonal is not None and not np.allclose(sample.diagonal, 1):
            return True
        if self._has_bias(use):
            return False
        if sample.is_uniform:
            terms = graph.work(use.operation) / max(graph.operands[use.result].type.size, 1)
            return bool(terms > 1 and abs(sample.values.flat[0] * terms - 1) < 1e-3)
        return is_small and sample.is_typed

    def _has_bias(self, use: Use) -> bool:
        """Tells whether a constant is added to the result, other than the zeros that TFLite's layers must have."""
        users = (self.graph.operations[at] for at in self.graph.users[use.result])
        added = (x for each in users if isinstance(each.op, Add) for x in each.inputs)
        return any(x not in self._activations and not self._holds_zeros(x) for x in added)

    def _holds_zeros(self, operand: int) -> bool:
        operand, _ = walk_back(self.graph, operand)
        return operand in self.uses and operand not in self.stored and self._sample(operand).is_zero

    def _route_verdict(self, constant: int, use: Use) -> _Verdict | None:
        is_scalar = self.graph.operands[constant].type.size == 1
        if is_scalar and use.route is not Route.MOVED:
            return _Verdict("doubtful", "a scalar")
        if use.route is Route.ANGLE:
            return _Verdict("computed", "a formula of positions")
        if use.route is Route.STATISTIC:
            reason = "a mask" if self._sample(constant).is_mask else "running statistics"
            return _Verdict("doubtful", reason)
        return None

    def _use_verdict(self, constant: int, use: Use) -> _Verdict:
        sample, type, op = self._sample(constant), self.graph.operands[constant].type, use.operation.op
        x = next(each for each in use.operation.inputs if each in self._activations)
        if isinstance(op, BatchNorm | PRelu) and use.route <= Route.COMBINED and type.size > use.route:
            return _LEARNED
        # Whether it is the bias, or a folded batch normalisation, of the layer or normalisation that gave `x`.
        units = 0 if self._normalises(use.operation) else self._open.get(x)
        is_own = units in (0, type.size) and use.kind != "joined"
        is_raw = bool(self._kernels) and x not in self._after_layer and units is None
        if use.kind == "bias" and (type.size > 1 or use.route is Route.MOVED):
            kernels = self._kernels_at.get(use.operation.origin, ())
            is_fixed = bool(kernels) and all(self._kernels[each] != _LEARNED for each in kernels)
            if is_fixed and (is_raw or sample.is_uniform):
                return _Verdict("computed", "the offset of a fixed transform")
            return self._route_verdict(constant, use) or _LEARNED
        if type.size == 1:
            is_bias = (
                units == 1
                and (type.rank or not sample.is_typed)
                and isinstance(op, Add)
                and use.route is Route.MOVED
            )
            return _LEARNED if is_bias else _Verdict("doubtful", "a scalar")
        if is_raw and use.kind != "joined" and not self._may_be_positions(use, sample):
            return _Verdict("doubtful", "input normalisation")
        if use.kind == "statistic":
            return _Verdict("doubtful", "running statistics")
        if verdict := self._route_verdict(constant, use):
            return verdict
        is_vector = sample.values.ndim == 1
        # A long scale on a layer may still be a window.
        if is_own and is_vector and not (units and use.kind == "scale" and type.size >= 16):
            # A forget gate's bias starts as zeros and ones.
            is_mask = sample.is_mask and (use.kind == "scale" or sample.values.min() < 0)
            return _Verdict("computed", "a mask") if is_mask else _LEARNED
        if reason := sample.as_table():
            return _Verdict("computed", reason)
        if use.kind == "scale" and sample.starts_at_angle_zero and not sample.is_uniform:
            return _Verdict("computed", "a formula of positions")
        if sample.is_uniform and not is_own and (reason := self._as_filler(constant, use)):
            return _Verdict("doubtful", reason)
        is_hidden = use.result in self._before_layer or (is_vector and use.result in self._before_activation)
        if is_own or is_hidden or not self._kernels or self._joins_residual(use):
            return _LEARNED
        return _Verdict("doubtful", "it decodes the outputs")

    def _as_filler(self, constant: int, use: Use) -> str | None:
        """Says why one number throughout is not how a new layer starts."""
        sample, shape = self._sample(constant), self.graph.operands[use.result].type.shape
        if use.kind == "joined":
            is_token = sample.values.shape == shape[-1:] and use.result in self._before_attention
            return None if is_token else "padding"
        source = self._source(use, through=(Mul, Div, Add))
        if use.kind == "offset" and source and self._attends(source):
            readers = (self.graph.operations[at].op for at in self.graph.users[constant])
            is_table = any(isinstance(op, Gather) for op in readers)
            if (
                not is_table
                and source.outputs[0] in self._before_attention
                and self._feeds_softmax(use.result)
            ):
                return "a mask"
        return "one number of a formula" if use.kind == "offset" and not sample.is_zero else None

    def _feeds_softmax(self, x: int) -> bool:
        ends = walk_forward(self.graph, x, lambda each: preserves_values(each) or isinstance(each.op, Add))
        return any(isinstance(self.graph.operations[at].op, Softmax) for at, _, _ in islice(ends, 1))

    def _may_be_positions(self, use: Use, sample: Sample) -> bool:
        """Recognises a table that is added to the input of attention: it is centred, which a mean image is not."""
        values = sample.values
        is_centred = values.ndim > 1 and abs(values.mean()) <= values.std() / 2
        return use.kind == "offset" and is_centred and use.result in self._before_attention

    def _source(self, use: Use, through: tuple[type, ...] = ()) -> Operation | None:
        """Finds the operation that computed the activation, before any moves or casts. None for a model's input."""

        def activation(operation: Operation) -> int:
            return next(x for x in operation.inputs if x in self._activations)

        def passes(operation: Operation) -> bool:
            return preserves_values(operation) or isinstance(operation.op, through)

        return self.graph.definition(walk_back(self.graph, activation(use.operation), passes, activation)[0])

    def _is_gated(self, use: Use) -> bool:
        source = self._source(use, through=(Sub,)) if use.kind == "scale" else None
        return source is not None and isinstance(source.op, Sigmoid)

    def _joins_residual(self, use: Use) -> bool:
        """Recognises a LayerScale, which multiplies the channels of a branch that is then added to its own input."""
        users = (self.graph.operations[at] for at in self.graph.users[use.result])
        skips = [x for each in users if isinstance(each.op, Add) for x in each.inputs if x != use.result]
        return use.kind == "scale" and not upstream(
            self.graph, lambda each: each is use.operation
        ).isdisjoint(self._activations.intersection(skips))

    def _attends(self, operation: Operation) -> bool:
        return isinstance(operation.op, MatMul) and self._activations.issuperset(operation.inputs)

    def _normalises(self, operation: Operation) -> bool:
        """Recognises a normalisation, also where a file spells it out as a product or quotient with a root."""
        if isinstance(operation.op, Normalize | BatchNorm):
            return True
        if not isinstance(operation.op, Mul | Div) or self._activations.isdisjoint(operation.inputs):
            return False
        size = self.graph.operands[operation.outputs[0]].type.size
        shared = (
            x
            for x in operation.inputs
            if x not in self._activations or self.graph.operands[x].type.size < size
        )
        return any(map(self._is_root, shared))

    def _is_root(self, x: int) -> bool:
        for _ in range(6):
            if (maker := self.graph.definition(x)) is None or isinstance(maker.op, Sqrt | Pow):
                return maker is not None
            computed = [each for each in maker.inputs if each in self.graph.producer]
            varying = [each for each in computed if each in self._activations] or computed
            if not varying or not (isinstance(maker.op, Elementwise) or preserves_values(maker)):
                break
            x = varying[-1]
        return False

    def _awaiting_bias(self, layers: Mapping[int, Use]) -> dict[int, int]:
        """Maps the results of layers that have had no bias yet to their units, and of normalisations to 0."""
        graph, units = self.graph, dict[int, int]()
        for operation in graph.operations:
            op, result = operation.op, operation.outputs[0] if operation.outputs else -1
            known = [units[x] for x in operation.inputs if x in units]
            if use := layers.get(result):
                kernel, size = (
                    graph.operands[operation.inputs[use.position]].type,
                    graph.operands[result].type.size,
                )
                if isinstance(op, Gather):
                    units[result] = kernel.size // max(kernel.shape[op.axis], 1)
                else:
                    units[result] = kernel.size * size // max(graph.work(operation), 1)
            elif self._normalises(operation) and not isinstance(op, BatchNorm):
                units[result] = 0
            elif known and self._keeps_open(operation):
                units[result] = known[0]
        return units

    def _keeps_open(self, operation: Operation) -> bool:
        op, constants = operation.op, [x for x in operation.inputs if x not in self._activations]
        if isinstance(op, BiasAdd) and constants:
            # A converter gives a convolution zeros where it could not fold the bias.
            maker = self.graph.definition(operation.inputs[0])
            return maker is not None and isinstance(maker.op, Sliding) and self._holds_zeros(constants[0])
        return preserves_values(operation) or isinstance(op, Mul | Div if constants else Add)


def _is_activation(operation: Operation) -> bool:
    op = operation.op
    return isinstance(op, PRelu | Gelu) or (isinstance(op, Clip) and op.low == 0 and op.high in (6, np.inf))
