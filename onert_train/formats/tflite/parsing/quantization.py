"""What LiteRT's kernels demand of tensors' quantization."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onert_train.formats.exporting.weights import BiasedLayer
from onert_train.formats.tflite.parsing.file import File, Tensor, item
from onert_train.formats.tflite.parsing.schema import QUANTIZATION, builtin_code
from onert_train.formats.wire.flatbuffer import Record, Table
from onert_train.ir import FLOAT32, Array, TensorType
from onert_train.ir.quantization import Quantization

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
# The positions of the input, the kernel and the bias.
_BIASED = dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2)) | {
    "TRANSPOSE_CONV": (2, 1, 3)
}
_RESCALING_KINDS = """
ADD SUB MUL DIV SQUARED_DIFFERENCE BATCH_MATMUL MEAN SUM QUANTIZE DEQUANTIZE RELU RELU6 RELU_N1_TO_1 LEAKY_RELU
PRELU HARD_SWISH GELU ELU ABS RSQRT
"""
_PASS_THROUGH_KINDS = """
RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE CONCATENATION PACK UNPACK SPLIT SPLIT_V SLICE STRIDED_SLICE PAD PADV2
MIRROR_PAD GATHER GATHER_ND TILE BROADCAST_TO MAX_POOL_2D AVERAGE_POOL_2D REDUCE_MAX REDUCE_MIN MAXIMUM MINIMUM
RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SPACE_TO_DEPTH DEPTH_TO_SPACE SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND SHAPE
ARG_MAX ARG_MIN
"""
# These take any parameters, those the same ones on both sides, and the last any for their input only.
_RESCALING, _PASS_THROUGH = {*_BIASED, *_RESCALING_KINDS.split()}, set(_PASS_THROUGH_KINDS.split())
_FIXED_OUTPUT = {"SOFTMAX", "LOG_SOFTMAX", "LOGISTIC", "TANH", "L2_NORMALIZATION"}


def affine_record(new: Quantization) -> Record:
    return Record(
        QUANTIZATION,
        scale=new.scale.ravel().tolist(),
        zero_point=list(map(int, new.zero_point.ravel())),
        quantized_dimension=int(np.argmax(new.scale.shape)) if new.scale.shape else 0,
    )


def quantization_record(tensor: Table, new: Quantization) -> Record:
    old = tensor["quantization"]
    fields = {"scale": new.scale.ravel().tolist(), "zero_point": list(map(int, new.zero_point.ravel()))}
    if old["min"] or old["max"]:
        fields["min"], fields["max"] = (bound.ravel().tolist() for bound in new.bounds)
    return Record(QUANTIZATION, old, **fields)


class _Use(NamedTuple):
    kind: str
    subgraph: int
    inputs: Sequence[int]
    outputs: Sequence[int]


def _uses(file: File) -> Iterator[_Use]:
    """Yields each operator's tensors. An index out of range is reported when its subgraph is traced."""
    kinds = dict(enumerate(file.dialect.operators.get(builtin_code(x)) for x in file.model["operator_codes"]))
    for at, subgraph in enumerate(file.subgraphs):
        yield _Use("the caller", at, subgraph["inputs"], ())
        sparse: dict[int, int] = {}  # A layer that reads what DENSIFY gives counts as reading the constant.
        for operator in subgraph["operators"]:
            inputs = [sparse.get(index, index) for index in operator["inputs"]]
            yield (use := _Use(kinds.get(operator["opcode_index"]) or "", at, inputs, operator["outputs"]))
            if use.kind == "DENSIFY":
                sparse.update(zip(use.outputs, inputs, strict=False))


def _quantized(file: File, use: _Use, indices: Sequence[int]) -> list[int]:
    tensors = file.tensors[use.subgraph]
    return [index for index in indices if 0 <= index < len(tensors) and tensors[index].quantization]


def _biased(file: File) -> Iterator[tuple[int, list[int]]]:
    """Yields the subgraph of each integer layer with a bias, and its input, kernel and bias."""
    for use in _uses(file):
        indices = [use.inputs[at] for at in _BIASED.get(use.kind, ()) if at < len(use.inputs)]
        if len(_quantized(file, use, indices)) == 3:
            yield use.subgraph, indices


def biased_layers(file: File) -> Iterator[BiasedLayer]:
    for subgraph, indices in _biased(file):
        x, kernel, bias = (file.tensors[subgraph][index] for index in indices)
        if x.quantization and _is_plain(x, kernel, bias):
            yield BiasedLayer(x.quantization, kernel.name, bias.name)


def _is_plain(x: Tensor, kernel: Tensor, bias: Tensor) -> bool:
    channels = kernel.quantization.scale.size if kernel.quantization else 0
    return bool(kernel.span and bias.span and not x.span) and channels in (1, bias.type.size)


def parsed(data: Array) -> File:
    """Parses a file, with its quantization as LiteRT's kernels take it."""
    file = File(data)
    if any(tensor.is_sparse for tensors in file.tensors for tensor in tensors):
        _make_densified_real(file)
    if any(tensor.quantization for tensors in file.tensors for tensor in tensors):
        _apply_kernel_rules(file)
    return file


def _make_densified_real(file: File) -> None:
    """Declares the results of DENSIFY as the real values that it is given, and so no activations to round."""
    for use in (use for use in _uses(file) if use.kind == "DENSIFY"):
        tensors = file.tensors[use.subgraph]
        for index in use.outputs:
            old = item(tensors, index, "tensor")
            if not old.span:
                real = TensorType(FLOAT32, old.type.shape)
                tensors[index] = old._replace(type=real, quantization=None, unsupported_reason="")


def _apply_kernel_rules(file: File) -> None:
    """Marks the parameters that must stay alike or as they are, and the uint8 weights that are int8 in truth."""
    fixed: set[tuple[int, int]] = set()
    _group(file)
    for use in _uses(file):
        tensors = file.tensors[use.subgraph]
        inputs, outputs = _quantized(file, use, use.inputs), _quantized(file, use, use.outputs)
        constants = [index for index in inputs if tensors[index].span]
        if inputs == constants and not outputs and use.kind not in ("DEQUANTIZE", "DENSIFY"):
            for index in constants:
                tensors[index] = _as_hybrid_weight(tensors[index])
        elif use.kind in _FIXED_OUTPUT:
            fixed.update((use.subgraph, index) for index in outputs)
        elif use.kind not in _RESCALING and (constants or use.kind not in _PASS_THROUGH):
            fixed.update((use.subgraph, index) for index in (*inputs, *outputs))
    layers = list(_biased(file))
    users = Counter((subgraph, indices[2]) for subgraph, indices in layers)
    for subgraph, indices in layers:
        # One bias has one scale, so the layers that share it cannot go separate ways.
        if users[subgraph, indices[2]] > 1 or not _is_plain(*(file.tensors[subgraph][x] for x in indices)):
            fixed.update((subgraph, index) for index in indices)
    _mark_fixed(file, fixed)


def _group(file: File) -> None:
    """Names each activation's group after the first of the tensors that pass-through operators connect it with."""
    parents: dict[tuple[int, int], tuple[int, int]] = {}

    def root(place: tuple[int, int]) -> tuple[int, int]:
        while place in parents:
            place = parents[place]
        return place

    for use in (use for use in _uses(file) if use.kind in _PASS_THROUGH):
        roots = sorted({root((use.subgraph, x)) for x in _quantized(file, use, (*use.inputs, *use.outputs))})
        parents.update((other, roots[0]) for other in roots[1:])
    for subgraph, tensors in enumerate(file.tensors):
        for index, tensor in enumerate(tensors):
            if tensor.quantization and not tensor.span:
                _, first = root((subgraph, index))
                group = tensors[first].name or f"tensor {first}"
                tensors[index] = tensor._replace(quantization=replace(tensor.quantization, group=group))


def _as_hybrid_weight(tensor: Tensor) -> Tensor:
    """Reads uint8 as int8, as LiteRT does beside float activations: old converters had no int8."""
    own = tensor.quantization
    if own is None or own.dtype != _UINT8 or own.zero_point.any():
        return tensor
    return tensor._replace(quantization=replace(own, dtype=_INT8, narrow_range=True))


def _mark_fixed(file: File, fixed: set[tuple[int, int]]) -> None:
    marked = [file.tensors[subgraph][index] for subgraph, index in fixed]
    keys = {tensor.quantization.key for tensor in marked if tensor.quantization and not tensor.span}
    outputs = {
        own.key
        for subgraph, tensors in zip(file.subgraphs, file.tensors, strict=True)
        for index in subgraph["outputs"]
        if 0 <= index < len(tensors) and (own := tensors[index].quantization) and not tensors[index].span
    }
    for subgraph, tensors in enumerate(file.tensors):
        for index, tensor in enumerate(tensors):
            if (own := tensor.quantization) is None:
                continue
            # Several int16 kernels want scales that are powers of two.
            is_tied = not tensor.span and (own.key in keys or own.dtype.itemsize > 1)
            if is_tied or (subgraph, index) in fixed:
                tensors[index] = tensor._replace(quantization=replace(own, is_fixed=True))
            elif not tensor.span and own.key in outputs:
                tensors[index] = tensor._replace(quantization=replace(own, is_output=True))
