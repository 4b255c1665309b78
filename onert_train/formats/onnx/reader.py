"""Traces a file's operators, and the subgraphs that they call, into a graph, at its own input shapes or at others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.formats.importing.dynamic_shapes import trace_at_any_size
from onert_train.formats.importing.tracing import FileTracer, blaming, tracer_of
from onert_train.formats.onnx.cache import BRANCH, cached_inputs, empty_cache, empty_shape, is_present
from onert_train.formats.onnx.halves import HALF
from onert_train.formats.onnx.metadata import Properties
from onert_train.formats.onnx.operators import OPERATORS
from onert_train.formats.onnx.operators.node import Node, computed
from onert_train.formats.onnx.operators.quantization import through_integers
from onert_train.formats.onnx.operators.stored import producer_of, unpacked
from onert_train.formats.onnx.parsing.file import Attribute, Body, Declaration, File, Layer
from onert_train.formats.onnx.parsing.quantized import QuantizedNodes
from onert_train.formats.onnx.parsing.schema import (
    Entry,
)
from onert_train.formats.onnx.parsing.tensors import DTYPES, DataFiles
from onert_train.ir import BOOL, FLOAT32, INT32, INT64, Array, DType, Graph, Shape, TensorType
from onert_train.ir.errors import Error, FileError, ShapeError, UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.ir.types import UNKNOWN
from onert_train.model.model import FileInfo, Model
from onert_train.ops.quantization import FLOAT16, dequantize
from onert_train.ops.value import Value

_ANONYMOUS = ("", "?", "None", "-1")  # What exporters write for a size that they have no name for.
OLDEST_OPSET = 7
_UINT8 = DTYPES[2]
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf")
_INDICES = ("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression")
# Files rarely declare inner values. An output has the element type of the first input, except for these: each
# has a type, or the position of the input whose type it has.
_EXCEPTIONS: dict[str, tuple[DType | int, ...]] = {
    **dict.fromkeys(_COMPARISONS, (BOOL,)),
    **dict.fromkeys(_INDICES, (INT64,)),
    **dict.fromkeys(("Where", "CastLike", "DequantizeLinear"), (1,)),
    **dict.fromkeys(("TopK", "MaxPool", "Unique"), (0, INT64, INT64, INT64)),
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (INT32,)),
    "ConstantOfShape": (FLOAT32,),
    "Dropout": (0, BOOL),
    "DynamicQuantizeLinear": (_UINT8, 0, _UINT8),
    "OneHot": (2,),
    "QuantizeLinear": (2,),
}


class OnnxSource(NamedTuple):
    file: File
    evaluate: HostEvaluator
    graph: Graph  # At any shapes. It tells export what is quantized.
    cache: bool = True  # If not, a decoder's cache is empty, and none of its inputs and outputs.

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        with blaming(self.file.path, faults=(FileError,)):
            return trace_main(self.file, shapes, FileTracer(self.evaluate), self.cache)

    def export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        from onert_train.formats.onnx.export import export

        export(self.file, self.graph, weights, path, metadata)

    def metadata(self, name: str) -> bytes:
        with blaming(self.file.path):
            return _entries(self.file).get(name, b"")


def read(
    data: Array, path: Path, evaluate: HostEvaluator, data_files: DataFiles | None = None, cache: bool = True
) -> Model:
    """Reads a model. `data_files` are those of an earlier version of the file, which may be gone from the disk."""
    with blaming(path):
        file = File(data, path, data_files)
        signatures = tuple(_input_type(file, each).shape for each in given_inputs(file, cache))
        smallest = [tuple(1 if size == UNKNOWN else size for size in shape) for shape in signatures]
        graph = trace_at_any_size(
            lambda shapes: trace_main(file, _tied(file, shapes, cache), FileTracer(evaluate), cache),
            smallest,
            signatures,
        )
        entries = _entries(file)
    layers = tuple(layer.origin for layer in file.main.layers)
    dynamic_shapes = () if list(signatures) == smallest else signatures
    info = FileInfo(tuple(file.data_files.paths), convention=Properties(graph, entries), cache=cache)
    return Model(
        path.stem, graph, layers, OnnxSource(file, evaluate, graph, cache), dynamic_shapes, file=info
    )


def _entries(file: File) -> dict[str, bytes]:
    return {key: bytes(entry.blob(Entry.VALUE)) for key, entry in file.properties()}


def given_inputs(file: File, cache: bool) -> list[Declaration]:
    """Lists the inputs that the caller fills."""
    hidden = () if cache else empty_cache(file.main, 1)
    return [file.main.declarations[name] for name in file.main.inputs if name not in hidden]


def _input_type(file: File, declared: Declaration) -> TensorType:
    """Returns an input's type, with UNKNOWN for each dynamic dimension."""
    try:
        dtype = declared.dtype
        if declared.sizes is None:
            raise UnsupportedError("the file must state how many axes it has")
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{file.path} cannot be given its input {declared.name!r}: {error}. Export it with another input."
        ) from None
    return TensorType(dtype, tuple(UNKNOWN if isinstance(size, str) else size for size in declared.sizes))


def _symbols(file: File, shapes: Sequence[Shape], cache: bool) -> dict[str, set[int]]:
    """Returns the sizes that these input shapes give to each named dimension."""
    sizes, cached = defaultdict(set), cached_inputs(file.main)
    for declared, shape in zip(given_inputs(file, cache), shapes, strict=True):
        for symbol, size in zip(declared.sizes or (), shape, strict=False):
            if isinstance(symbol, str) and symbol not in _ANONYMOUS and declared not in cached:
                sizes[symbol].add(size)
    return sizes


def _tied(file: File, shapes: Sequence[Shape], cache: bool) -> list[Shape]:
    """Makes trial shapes agree wherever one name stands for several sizes, and a cache empty."""
    cached = cached_inputs(file.main)
    smallest: dict[int | str, int] = {
        symbol: min(sizes) for symbol, sizes in _symbols(file, shapes, cache).items()
    }
    return [
        empty_shape(declared, _batch(shapes))
        if declared in cached
        else tuple(map(smallest.get, declared.sizes or (), shape))
        for declared, shape in zip(given_inputs(file, cache), shapes, strict=True)
    ]


def _batch(shapes: Sequence[Shape]) -> int:
    return next((shape[0] for shape in shapes if len(shape) in (2, 3)), 1)


def trace_main(file: File, shapes: Sequence[Shape], tracer: FileTracer, cache: bool = True) -> Graph:
    symbols = {}
    for symbol, sizes in _symbols(file, shapes, cache).items():
        if len(sizes) > 1:
            raise ShapeError(f"its size {symbol!r} cannot be both {min(sizes)} and {max(sizes)}")
        (symbols[symbol],) = sizes
    main, empty = file.main, empty_cache(file.main, _batch(shapes))
    inputs = {
        declared.name: tracer.input(TensorType(declared.dtype, tuple(shape)), declared.name)
        for declared, shape in zip(given_inputs(file, cache), shapes, strict=True)
    }
    inputs |= {name: tracer.constant(array) for name, array in empty.items() if name not in inputs}
    if BRANCH in empty and not any(inputs[x.name].type.size for x in cached_inputs(main)):
        inputs[BRANCH] = tracer.constant(empty[BRANCH])  # Only this branch fits an empty cache.
    given = [_widened(inputs[name]) for name in main.inputs]
    results = trace(Context(file, file.opsets, symbols, {}), tracer, {}, main, given)
    outputs = [
        _as_declared(y, main.declarations[name])
        for y, name in zip(results, main.outputs, strict=True)
        if cache or not (empty and is_present(name))
    ]
    if not outputs:
        raise FileError("it has no outputs")
    return tracer.finish([output.index for output in outputs])


def _converted(x: Value, convert: Callable[[Value], Value], dtype: DType) -> Value:
    return tracer_of(x).attempt(lambda given: [convert(given[0])], [x], (TensorType(dtype, x.shape),))[0]


def _widened(x: Value) -> Value:
    return _converted(x, dequantize, FLOAT32) if x.dtype == FLOAT16 else x


def _as_declared(output: Value, declared: Declaration) -> Value:
    """Rounds a float16 output, which takes the name along."""
    if declared.element_type != HALF or output.dtype != FLOAT32:
        return output
    tracer = tracer_of(output)
    tracer.origin = producer.origin if (producer := producer_of(output)) else tracer.origin
    rounded = _converted(output, lambda x: x.astype(FLOAT16), FLOAT16)
    if tracer.operands[output.index].name == declared.name:
        tracer.rename(output.index, "")
    tracer.rename(rounded.index, declared.name)
    return rounded


class Context(NamedTuple):
    """What a graph's subgraphs inherit, apart from values."""

    file: File
    opsets: Mapping[str, int]
    symbols: Mapping[str, int]  # The sizes that the model's inputs give to named dimensions.
    arguments: Mapping[str, Attribute]  # The attributes of the function that is being called.


def trace(
    context: Context,
    tracer: FileTracer,
    outer: Mapping[str, Value | None],
    body: Body,
    inputs: Sequence[Value | None],
) -> list[Value]:
    if len(inputs) != len(body.inputs):
        raise FileError(f"{body.label} takes {len(body.inputs)} input(s), but is given {len(inputs)}")
    with tracer.inside(body.label, body.work):
        walk = _Walk(context, tracer, body, dict(zip(body.inputs, inputs, strict=True)), outer)
        return walk.trace()


class _Walk:
    """One walk over one graph. Shapes follow from the inputs; declared ones may be stale."""

    def __init__(
        self,
        context: Context,
        tracer: FileTracer,
        body: Body,
        values: dict[str, Value | None],  # None is an input that a function's caller left out.
        outer: Mapping[str, Value | None],
    ) -> None:
        self.context, self.tracer, self.body, self.values, self.outer = context, tracer, body, values, outer

    def trace(self) -> list[Value]:
        aliases = {each.alias.origin for each in self.body.initializers.values() if each.alias}
        nodes = QuantizedNodes(self.body)
        for position, layer in nodes.layers.items():
            if layer.origin in aliases:
                continue
            with self.tracer.operator(layer.origin) as place:
                if position in nodes.relays:
                    self._relay(layer)
                else:
                    self._trace_layer(layer, place)
        outputs = [value for value in map(self._value, self.body.outputs) if value is not None]
        if len(outputs) != len(self.body.outputs):
            raise FileError(f"an output of {self.body.label} has no value")
        self.tracer.end_walk(self.values)
        return outputs

    def _relay(self, layer: Layer) -> None:
        value = self.values[layer.outputs[0]] = self._value(layer.inputs[0])
        if value is not None:
            self.tracer.name_result(value, layer.outputs[0], 0)

    def _trace_layer(self, layer: Layer, place: str) -> None:
        context, tracer = self.context, self.tracer
        given = [self._value(name) for name in (*layer.inputs, *layer.captured)]
        present = [value for value in given if value is not None]
        wanted = tuple([name in self.body.read for name in layer.outputs])
        # If nothing reads the node, a loss can still be attached to its result.
        wanted = wanted if any(wanted) else tuple([at == 0 for at in range(len(wanted))])
        call = _Call(context, layer, wanted, [value is not None for value in given], tracer)
        node, names = call.node(tracer, {}), {at: name for at, name in enumerate(layer.outputs) if wanted[at]}
        declared = tuple(
            _placeholder_type(node, at, given, self.body.declarations.get(name), context.symbols)
            for at, name in names.items()
        )
        first_new = len(tracer.operands)
        if unsupported_reason := call.unsupported_reason():
            results = tracer.placeholder(unsupported_reason, present, declared, place)
        else:
            results = tracer.attempt(call.convert, present, declared, place, call.allows_dynamic())
        for name, result in zip(names.values(), results, strict=True):
            if name in self.values or name in self.body.initializers:
                raise FileError(f"it writes {name!r}, which has a value already")
            tracer.name_result(result, name, first_new)
            if name:
                self.values[name] = result

    def _value(self, name: str) -> Value | None:
        if not name or name in self.values:
            return self.values.get(name)
        if name in self.body.initializers:
            self.values[name] = self._constant(name)
            return self.values[name]
        if name in self.outer:
            return self.outer[name]
        raise FileError(f"{name!r} is read before anything gives it a value")

    def _constant(self, name: str) -> Value:
        initializer = self.body.initializers[name]
        try:
            if initializer.tensor.nibbles:
                value = unpacked(self.tracer, initializer)
            else:
                value = _widened(self.tracer.named_constant(initializer.name, lambda: initializer.array))
        except UnsupportedError as error:
            type = TensorType(FLOAT32, (UNKNOWN,))
            return self.tracer.placeholder(f"in the tensor {name!r}, {error}", (), (type,))[0]
        self.tracer.stored_tensors[value.index] = initializer
        return value


class _Call(NamedTuple):
    """A node at one place of a trace."""

    context: Context
    layer: Layer
    wanted: tuple[bool, ...]
    is_present: Sequence[bool]  # For its inputs, and then the outer values that its graphs read.
    # Needed only by a node without inputs, which is never put off until the model runs.
    tracer: FileTracer

    def unsupported_reason(self) -> str:
        """Says why the node cannot be imported, whatever its inputs."""
        layer, opsets = self.layer, self.context.opsets
        if (layer.origin.kind, layer.overload) in self.context.file.functions:
            return ""
        if layer.origin.kind not in OPERATORS:
            return "this operator is not supported"
        if layer.domain not in opsets:
            raise FileError("the file does not say which opset it follows")
        if not layer.domain and opsets[""] < OLDEST_OPSET:
            return f"the file follows opset {opsets['']}, and the oldest that is supported is {OLDEST_OPSET}"
        return ""

    def allows_dynamic(self) -> bool:
        """Tells whether it takes dynamic shapes. In a function, each node decides for itself."""
        kind = self.layer.origin.kind
        return (kind, self.layer.overload) in self.context.file.functions or OPERATORS[kind].allows_dynamic

    def node(self, tracer: FileTracer, captured: Mapping[str, Value | None]) -> Node:
        context, layer = self.context, self.layer
        attributes = {
            name: context.arguments[each.reference] if each.reference else each
            for name, each in layer.attributes.items()
            if not each.reference or each.reference in context.arguments
        }
        call = partial(trace, context, tracer, captured)
        return Node(
            layer.origin.kind, context.opsets.get(layer.domain, 0), self.wanted, attributes, tracer, call
        )

    def convert(self, present: Sequence[Value]) -> Sequence[Value]:
        """Emits the wanted outputs with the tracer of `present`, since it may be called again while the model runs."""
        layer, values = self.layer, iter(present)
        given = [next(values) if is_present else None for is_present in self.is_present]
        inputs, captured = given[: len(layer.inputs)], given[len(layer.inputs) :]
        while inputs and inputs[-1] is None:
            inputs.pop()
        tracer = tracer_of(present[0]) if present else self.tracer
        node = self.node(tracer, dict(zip(layer.captured, captured, strict=True)))
        results: Sequence[Value | None]
        if function := self.context.file.functions.get((node.kind, layer.overload)):
            context = Context(
                self.context.file, function.opsets, {}, {**function.defaults, **node.attributes}
            )
            inputs += [None] * (len(function.body.inputs) - len(inputs))
            results = trace(context, tracer, {}, function.body, inputs)
        else:
            with np.errstate(all="ignore"):
                results = through_integers(node, OPERATORS[node.kind], inputs)
        outputs = [result for at, result in enumerate(results) if node.wants(at) and result is not None]
        if len(outputs) != sum(self.wanted):
            raise FileError(f"it lists {len(self.wanted)} output(s), which is more than it gives")
        return outputs


def _placeholder_type(
    node: Node,
    output: int,
    inputs: Sequence[Value | None],
    declared: Declaration | None,
    symbols: Mapping[str, int],
) -> TensorType:
    """Guesses the type of an untraced node's output. `symbols` are the sizes of named dimensions."""
    if declared is None or declared.element_type not in DTYPES:
        return TensorType(_dtype(node, output, inputs), (UNKNOWN,))
    sizes = ("",) if declared.sizes is None else declared.sizes
    shape = [symbols.get(size, UNKNOWN) if isinstance(size, str) else size for size in sizes]
    type = TensorType(computed(declared.dtype), tuple(shape))
    return type.made_dynamic() if type.is_dynamic else type


def _dtype(node: Node, output: int, inputs: Sequence[Value | None]) -> DType:
    with suppress(Error):
        for name in ("to", "dtype", "output_dtype"):
            if node.int(name, 0):
                return node.dtype(name)
        if node.kind == "ConstantOfShape":
            return node.tensor("value").dtype
        if node.kind == "Scan":
            body = node.body("body")
            for name in body.outputs[output : output + 1]:
                return computed(body.declarations[name].dtype)
    rules = _EXCEPTIONS.get(node.kind, ())
    rule = rules[output] if output < len(rules) else 0
    if not isinstance(rule, int):
        return rule
    like = inputs[rule] if rule < len(inputs) else None
    if like is None:
        return _UINT8 if node.kind == "QuantizeLinear" else FLOAT32
    return like.dtype
