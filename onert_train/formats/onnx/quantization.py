"""Works out the integers, scales and zero points that an export of a QDQ file must write."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onert_train.formats.exporting.weights import BiasedLayer, Stored, requantized
from onert_train.formats.onnx.operators.quantization import MOVING
from onert_train.formats.onnx.parsing.file import File, Layer
from onert_train.ir import Array, Graph
from onert_train.ir.quantization import Quantization
from onert_train.ops.quantization import Dequantize, FakeQuantize

_BIASED = ("Conv", "ConvTranspose", "Gemm")
_SCALE, _ZERO_POINT = 1, 2


class Changes(NamedTuple):
    constants: dict[str, Array]
    # By a node's position and then an input's: new values whose old one is shared, or is no initializer.
    inputs: dict[int, dict[int, Array]]


def stored_constants(graph: Graph) -> dict[str, Stored]:
    operands = (x for x in graph.operands if x.name)
    return {x.name: Stored(x.quantization, x.data) for x in operands if x.quantization and x.data is not None}


def requantize(file: File, graph: Graph, changes: Mapping[str, Array]) -> Changes:
    """`graph` is a trace of `file`. `changes` has real weights, and activations' new parameters."""
    main, stored = file.main, stored_constants(graph)
    producers = {name: layer for layer in main.layers for name in layer.outputs}
    dequantizers = [
        layer for layer in main.layers if layer.origin.kind == "DequantizeLinear" and layer.inputs
    ]
    # Both by the position of the DequantizeLinear.
    constants = {
        layer.origin.position: source.name
        for layer in dequantizers
        if (source := main.initializers.get(layer.inputs[0])) and source.name in stored
    }
    ranges = {
        each.origin.position: own
        for each in graph.operations
        if isinstance(each.op, Dequantize | FakeQuantize) and each.origin.kind == "DequantizeLinear"
        if (own := graph.operands[each.outputs[0]].quantization)
    }

    def dequantizer(name: str) -> int:
        """Looks behind moving operators, since runtimes carry the integers across those."""
        while (layer := producers.get(name)) and layer.origin.kind in MOVING and layer.inputs:
            name = layer.inputs[0]
        return layer.origin.position if layer else -1

    def biased_layers() -> Iterator[BiasedLayer]:
        for layer in main.layers:
            if layer.origin.kind in _BIASED and len(layer.inputs) == 3:
                x, at, bias = map(dequantizer, layer.inputs)
                kernel = stored[constants[at]].quantization if at in constants else ranges.get(at)
                if x in ranges and not ranges[x].scale.ndim and kernel and bias in constants:
                    own, data = stored[constants[bias]]
                    if data.itemsize == 4 and kernel.scale.size == own.scale.size:
                        yield BiasedLayer(ranges[x], constants.get(at, kernel), constants[bias])

    new = requantized(stored, biased_layers(), changes)
    wanted: dict[tuple[int, int], Array] = {}
    for layer in dequantizers:
        if (at := layer.origin.position) in ranges:
            for node in filter(None, (layer, producers.get(layer.inputs[0]))):
                wanted.update(_new_inputs(node, ranges[at], ranges[at].updated(changes)))
        elif (name := constants.get(at)) and name in new:
            wanted.update(_new_inputs(layer, stored[name].quantization, new[name].quantization))
    return _placed(file, wanted, {name: each.data for name, each in new.items()})


def _new_inputs(node: Layer, old: Quantization, new: Quantization) -> Iterator[tuple[tuple[int, int], Array]]:
    shape = (-1,) if new.scale.ndim else ()
    if not np.array_equal(old.scale, new.scale):
        yield (node.origin.position, _SCALE), new.scale.reshape(shape)
    if not np.array_equal(old.zero_point, new.zero_point):
        yield (node.origin.position, _ZERO_POINT), new.zero_point.astype(new.dtype).reshape(shape)


def _placed(file: File, wanted: Mapping[tuple[int, int], Array], constants: dict[str, Array]) -> Changes:
    """An initializer is overwritten if all of its readers want one new value."""
    main, inputs = file.main, dict[int, dict[int, Array]]()
    reads = Counter(name for layer in main.layers for name in (*layer.inputs, *layer.captured))
    reads.update(main.outputs)
    names = {(node, at): "".join(main.layers[node].inputs[at : at + 1]) for node, at in wanted}
    votes = Counter((names[place], array.tobytes()) for place, array in wanted.items())
    for (node, at), array in wanted.items():
        name = names[node, at]
        if (source := main.initializers.get(name)) and votes[name, array.tobytes()] == reads[name]:
            constants[source.name] = np.resize(array, source.array.shape).astype(source.array.dtype)
        else:
            inputs.setdefault(node, {})[at] = array
    return Changes(constants, inputs)
