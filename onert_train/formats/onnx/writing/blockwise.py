"""Writes changed weights that were stored in blocks. Four bits would round the change away, so they get eight."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from onert_train.files.scratch import spilled
from onert_train.formats.exporting.weights import checked_weights
from onert_train.formats.onnx.parsing.file import Body, Initializer, Layer, integer_attribute
from onert_train.formats.onnx.parsing.quantized import MICROSOFT
from onert_train.formats.onnx.parsing.schema import AttributeProto, NodeProto
from onert_train.formats.onnx.writing.edit import OnnxEdit
from onert_train.formats.wire.protobuf import Chunks, edited, repeated, text_fields
from onert_train.ir import FLOAT32, Array, DType, Graph, TensorType
from onert_train.ir.errors import NonFiniteError, UnsupportedError
from onert_train.ir.types import ceil_div
from onert_train.model.metadata import warn
from onert_train.ops.stored import StoredWeight, stored_weights

# A node, and the initializer that each of its inputs is.
Reader: TypeAlias = tuple[Layer, list[Initializer | None]]

N_BITS, BNB4 = f"{MICROSOFT}MatMulNBits", f"{MICROSOFT}MatMulBnb4"
# The slot of the integers. The scales come next, and then any zero points.
_SLOTS = {N_BITS: 1, BNB4: 1, "DequantizeLinear": 0}
_N_BITS_ATTRIBUTES = ("K", "N", "block_size", "accuracy_level")
_LEVELS = 127


def store_in_8_bits(edit: OnnxEdit, graph: Graph, weights: Mapping[str, Array]) -> None:
    if not weights:
        return
    stored = {graph.operands[x].name: each for x, each in stored_weights(graph).items()}
    readers = defaultdict[Initializer | None, list[Reader]](list)
    for reader in _readers(edit.file.main, {}):
        for constant in reader[1]:
            readers[constant].append(reader)
    unread = Counter[Initializer]()
    for name in weights:
        real = checked_weights({name: weights[name]}, {name: TensorType(FLOAT32, stored[name].shape)})[name]
        constant = edit.file.constants[name]
        if len({layer.origin.kind for layer, _ in readers[constant]}) != 1:
            raise UnsupportedError(
                f"{name!r} cannot be merged: several kinds of operator read it. Save the adapter"
            )
        for reader in readers[constant]:
            unread.update(_store(edit, constant, reader, stored[name], real))
    for constant, count in unread.items():
        if count == len(readers[constant]):
            edit.remove(constant)
    if grown := sum(stored[name].op.storage not in ("I8", "U8") for name in weights):
        warn(
            f"the export has 8 bits in {grown} adapted 4-bit weight(s), since 4 would round the adapter away"
        )


def _readers(body: Body, outer: Mapping[str, Initializer]) -> Iterator[Reader]:
    scope = {**outer, **body.initializers}
    for layer in body.layers:
        yield layer, list(map(scope.get, layer.inputs))
        for attribute in layer.attributes.values():
            if isinstance(attribute.value, Body):
                yield from _readers(attribute.value, scope)


def _store(
    edit: OnnxEdit, constant: Initializer, reader: Reader, old: StoredWeight, real: Array
) -> list[Initializer]:
    """Changes the weight and one node that reads it. Returns the initializers that the node no longer reads."""
    layer, given = reader
    if (slot := _SLOTS.get(layer.origin.kind)) is None or given[slot] is not constant:
        raise UnsupportedError(
            f"{constant.name!r} cannot be merged, since {layer.origin} reads it. Save the adapter"
        )
    block = layer.attributes["block_size"].value if slot else None
    group = (1, block) if isinstance(block, int) else old.op.group
    levels, scales = _symmetric(real, group, old.arrays[1].dtype)
    if not np.isfinite(scales).all():
        raise NonFiniteError(f"{constant.name!r} is too large to quantize. Train with a lower rate")
    fields: dict[int, Chunks] = {}
    zero_points = None
    if slot:
        # Without zero points, MatMulNBits takes the middle of a byte for zero.
        levels = (levels.view(np.uint8) ^ 128).reshape(len(real), -1, group[1])
        attributes = layer.message.children(NodeProto.ATTRIBUTE)
        kept = [edited(x, {}) for x in attributes if x.text(AttributeProto.NAME) in _N_BITS_ATTRIBUTES]
        fields[NodeProto.ATTRIBUTE] = repeated(NodeProto.ATTRIBUTE, [*kept, integer_attribute("bits", 8)])
        fields[NodeProto.OP_TYPE] = text_fields(NodeProto.OP_TYPE, "MatMulNBits")
    else:
        levels = levels[: len(real), : real.shape[1]]
        is_blocked = "block_size" in layer.attributes and layer.attributes["block_size"].value
        scales = scales if is_blocked else scales.reshape(-1 if scales.size > 1 else ())
        zero_points = np.zeros(scales.shape, np.int8)  # ONNX Runtime may add one that does not fit blocks.
    arrays = spilled({"levels": levels, "scales": scales})
    edit.retype(constant.tensor, arrays["levels"])
    edit.replace_inputs(layer, {slot + 1: arrays["scales"], slot + 2: zero_points}, fields)
    return list(filter(None, given[slot + 1 : slot + 3]))


@np.errstate(all="ignore")
def _symmetric(real: Array, group: tuple[int, int], dtype: DType) -> tuple[Array, Array]:
    """Returns int8 integers, padded to whole groups, and a scale for each group."""
    rows, columns = map(ceil_div, real.shape, group)
    padded = np.pad(real, ((0, rows * group[0] - real.shape[0]), (0, columns * group[1] - real.shape[1])))
    groups = padded.reshape(rows, group[0], columns, group[1])
    scales = (np.abs(groups).max(axis=(1, 3)) / _LEVELS).astype(dtype)
    # Dividing by the scale as it is stored keeps its rounding out of the error.
    levels = np.nan_to_num(np.rint(groups / scales[:, None, :, None]), posinf=0, neginf=0)
    return levels.clip(-_LEVELS, _LEVELS).astype(np.int8).reshape(padded.shape), scales
