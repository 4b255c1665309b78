"""Checks trained weights, and stores them in the type and scheme that their file has for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onert_train.files.pages import evict_pages
from onert_train.ir import FLOAT32, Array, DType, Graph, TensorType
from onert_train.ir.errors import NonFiniteError, OptionError
from onert_train.ir.quantization import Quantization, without_parameters
from onert_train.ops.quantization import FLOAT16, FLOAT16_MAX


def checked_weights(weights: Mapping[str, Array], types: Mapping[str, TensorType]) -> dict[str, Array]:
    """Returns each weight as a dense array of the type that the model has for it."""
    checked = {}
    for name, weight in without_parameters(weights).items():
        if name not in types:
            raise OptionError(f"the model has no constant named {name!r}. Use the names of its weights.")
        array, expected = np.asarray(weight), types[name]
        if array.shape != expected.shape or not np.can_cast(array.dtype, expected.dtype, "same_kind"):
            raise OptionError(f"{name!r} is {expected} in the model, but was given as {TensorType.of(array)}")
        checked[name] = _as_dtype(array, expected.dtype)
        evict_pages([array])
    return checked


class Stored(NamedTuple):
    quantization: Quantization
    data: Array

    @property
    def real(self) -> Array:
        return self.quantization.real(self.data)


class BiasedLayer(NamedTuple):
    """Integer kernels add the bias to sums of products, so its scale must be the input's times the kernel's."""

    input: Quantization
    kernel: str | Quantization  # The name of its integers, or the range that rounds its floats.
    bias: str


@np.errstate(over="ignore", invalid="ignore")  # A scale that overflows is refused below.
def requantized(
    constants: Mapping[str, Stored], layers: Iterable[BiasedLayer], changes: Mapping[str, Array]
) -> dict[str, Stored]:
    """Returns the constants that must be written again. `changes` has real weights, and activations' new parameters."""
    new = {}
    for name in constants.keys() & changes.keys():
        real = np.asarray(changes[name], FLOAT32)
        if not np.isfinite(real).all():
            raise NonFiniteError(f"{name!r} is infinite or NaN, which a quantized tensor cannot hold")
        new[name] = _store(constants[name].quantization.covering(real), real)
        evict_pages([real])
    for layer in layers:
        input, bias = layer.input.updated(changes), constants[layer.bias]
        real = np.asarray(changes[layer.bias], FLOAT32) if layer.bias in changes else bias.real
        if isinstance(layer.kernel, Quantization):
            old, roomy = layer.kernel, layer.kernel.updated(changes)
        else:
            name = layer.kernel
            old, kernel = constants[name].quantization, new.get(name, constants[name]).quantization
            if input is layer.input and name not in new and layer.bias not in new:
                continue
            if (roomy := _with_room_for(real / input.scale, bias.quantization, kernel)) is not kernel:
                new[name] = _store(roomy, np.asarray(changes.get(name, constants[name].real), FLOAT32))
        scale = np.asarray(input.scale * (roomy.scale.ravel() if roomy.scale.ndim else roomy.scale), FLOAT32)
        if input is layer.input and np.array_equal(roomy.scale, old.scale):
            if layer.bias not in new:
                continue
            scale = bias.quantization.scale  # The converter's own product may differ in the last bit.
        new[layer.bias] = _store(
            replace(bias.quantization, scale=scale, zero_point=np.zeros_like(scale)), real
        )
    for name, stored in sorted(new.items()):
        if not np.isfinite(stored.quantization.scale).all():
            raise NonFiniteError(f"{name!r} or its bias is too large to quantize. Train with a lower rate")
    return dict(sorted(new.items()))


def _store(quantization: Quantization, real: Array) -> Stored:
    return Stored(quantization, quantization.stored(real))


def _with_room_for(scaled_bias: Array, bias: Quantization, kernel: Quantization) -> Quantization:
    """Widens a kernel's scales where they are so small that the trained bias would overflow."""
    needed = np.abs(scaled_bias) / np.float32(bias.levels[1])
    needed = needed.reshape(kernel.scale.shape) if kernel.scale.ndim else needed.max()
    if kernel.is_fixed or (needed <= kernel.scale * 0.75).all():
        return kernel
    # Half of the integers are left for the sum of products.
    return replace(kernel, scale=np.asarray(np.maximum(kernel.scale, 2 * needed), FLOAT32))


def stored_type(graph: Graph, operand: int) -> TensorType:
    """Returns the type that the file has for an activation, which the graph holds as real values."""
    x, producer = graph.operands[operand], graph.definition(operand)
    is_real = producer is not None and producer.origin.kind == "DequantizeLinear"
    return TensorType(x.quantization.dtype, x.type.shape) if x.quantization and not is_real else x.type


def _as_dtype(real: Array, dtype: DType) -> Array:
    """Converts to a dense array of `dtype`. As in training, float16 saturates."""
    return np.asarray(
        np.clip(real, -FLOAT16_MAX, FLOAT16_MAX) if dtype == FLOAT16 else real, dtype, order="C"
    )
