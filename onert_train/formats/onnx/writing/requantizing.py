"""Finds the integers, scales and zero points that trained weights and ranges change."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onert_train.formats.exporting.weights import BiasedLayer, Stored, requantized
from onert_train.formats.onnx.operators.quantization import MOVING
from onert_train.formats.onnx.parsing.file import File
from onert_train.formats.onnx.parsing.quantized import Place, Port, QuantizedNodes, input_name
from onert_train.ir import Array, Graph
from onert_train.ir.quantization import Quantization
from onert_train.ops.quantization import FLOAT16, Dequantize, FakeQuantize

_BIASED = ("Conv", "ConvTranspose", "Gemm")


class _Requantized(NamedTuple):
    constants: dict[str, Array]
    # By a node's position and then an input's: new values whose old one is shared, or is no initializer.
    inputs: dict[int, dict[int, Array]]


def stored_constants(graph: Graph) -> dict[str, Stored]:
    operands = (x for x in graph.operands if x.name)
    return {x.name: Stored(x.quantization, x.data) for x in operands if x.quantization and x.data is not None}


def requantize(file: File, graph: Graph, changes: Mapping[str, Array]) -> _Requantized:
    """Quantizes `changes`: real weights, and activations' new parameters. `graph` is a trace of `file`."""
    main, stored, nodes = file.main, stored_constants(graph), QuantizedNodes(file.main)
    producers = {name: layer for layer in main.layers for name in layer.outputs}
    # Each port of a node gave one such operation, in their order.
    results = defaultdict(list)
    for each in graph.operations:
        if isinstance(each.op, Dequantize | FakeQuantize) and graph.types(each.inputs)[0].dtype != FLOAT16:
            results[each.origin.position].append(graph.operands[each.outputs[0]].quantization)

    def constant(name: str) -> str | None:
        return source.name if (source := main.initializers.get(name)) and source.name in stored else None

    # For each port that is read: the name of its constant, or its activation's range.
    meanings: dict[Port, str | Quantization] = {}
    for position, layer in nodes.layers.items():
        for port, own in zip(filter(None, nodes.inputs(layer)), results[position], strict=False):
            if meaning := constant(port.name) or own:
                meanings[port] = meaning

    def dequantized(name: str) -> str | Quantization | None:
        """Looks behind layout operators, since runtimes carry the integers across those."""
        while (layer := producers.get(name)) and layer.origin.kind in MOVING and layer.inputs:
            name = layer.inputs[0]
        ports = nodes.inputs(layer) if layer and layer.origin.kind.endswith("DequantizeLinear") else []
        return meanings.get(ports[0]) if ports and ports[0] else None

    def biased_layers() -> Iterator[BiasedLayer]:
        for layer in nodes.layers.values():
            if layer.origin.kind in _BIASED and len(layer.inputs) == 3:
                x, kernel, bias = map(dequantized, layer.inputs)
            elif (form := nodes.form(layer)) and form.has_integer_bias:
                x, kernel = (port and meanings.get(port) for port in nodes.inputs(layer)[:2])
                bias = constant(input_name(layer, form.inputs[2][0]))
            else:
                continue
            if isinstance(x, Quantization) and not x.scale.ndim and kernel and isinstance(bias, str):
                scales = (stored[kernel].quantization if isinstance(kernel, str) else kernel).scale.size
                if stored[bias].data.itemsize == 4 and scales == stored[bias].quantization.scale.size:
                    yield BiasedLayer(x, kernel, bias)

    new = requantized(stored, biased_layers(), changes)
    wanted: dict[Place, Array] = {}
    for port, meaning in meanings.items():
        if isinstance(meaning, Quantization):
            for end in filter(None, (port, nodes.writer(port.name))):
                wanted.update(_new_inputs(end, meaning, meaning.updated(changes)))
        elif meaning in new:
            wanted.update(_new_inputs(port, stored[meaning].quantization, new[meaning].quantization))
    return _placed(file, wanted, {name: each.data for name, each in new.items()})


def _new_inputs(port: Port, old: Quantization, new: Quantization) -> Iterator[tuple[Place, Array]]:
    shape = (-1,) if new.scale.ndim else ()
    if not np.array_equal(old.scale, new.scale):
        yield port.scale, new.scale.reshape(shape)
    if not np.array_equal(old.zero_point, new.zero_point):
        yield port.zero_point, new.zero_point.astype(new.dtype).reshape(shape)


def _placed(file: File, wanted: Mapping[Place, Array], constants: dict[str, Array]) -> _Requantized:
    """Overwrites an initializer if all of its readers want one new value, and else gives them new ones."""
    main, inputs = file.main, dict[int, dict[int, Array]]()
    reads = Counter(name for layer in main.layers for name in (*layer.inputs, *layer.captured))
    reads.update(main.outputs)
    names = {(node, at): input_name(main.layers[node], at) for node, at in wanted}
    votes = Counter((names[place], array.tobytes()) for place, array in wanted.items())
    for (node, at), array in wanted.items():
        name = names[node, at]
        if (source := main.initializers.get(name)) and votes[name, array.tobytes()] == reads[name]:
            constants[source.name] = np.resize(array, source.array.shape).astype(source.array.dtype)
        else:  # ONNX Runtime's kernels want the shape that the old one had, as a Mul does.
            fits = source and source.array.size == array.size
            like = source.array if source and fits else array
            inputs.setdefault(node, {})[at] = array.reshape(like.shape).astype(like.dtype)
    return _Requantized(constants, inputs)
