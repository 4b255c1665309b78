"""Stores trained weights in the scheme that their file has for them, whatever its format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onert_train.ir import FLOAT32, Array, DType
from onert_train.ir.errors import NonFiniteError
from onert_train.ir.quantization import Quantization
from onert_train.ops.quantization import FLOAT16, FLOAT16_MAX


class Stored(NamedTuple):
    quantization: Quantization
    data: Array

    @property
    def real(self) -> Array:
        return self.quantization.real(self.data)


class BiasedLayer(NamedTuple):
    """Integer kernels add the bias to sums of products, so its scale must be the input's times the kernel's."""

    input: Quantization
    kernel: str
    bias: str


@np.errstate(over="ignore", invalid="ignore")  # A scale that overflows is refused below.
def requantized(
    constants: Mapping[str, Stored], layers: Iterable[BiasedLayer], changes: Mapping[str, Array]
) -> dict[str, Stored]:
    """The constants that must be written again. `changes` has real weights, and activations' new parameters."""
    new = {}
    for name in constants.keys() & changes.keys():
        real = np.asarray(changes[name], FLOAT32)
        if not np.isfinite(real).all():
            raise NonFiniteError(f"{name!r} is infinite or NaN, which a quantized tensor cannot hold")
        new[name] = _store(constants[name].quantization.covering(real), real)
    for layer in layers:
        input, old_kernel, bias = layer.input.updated(changes), constants[layer.kernel], constants[layer.bias]
        if input is layer.input and layer.kernel not in new and layer.bias not in new:
            continue
        real = np.asarray(changes[layer.bias], FLOAT32) if layer.bias in changes else bias.real
        kernel = new.get(layer.kernel, old_kernel)
        roomy = _with_room_for(real / input.scale, bias.quantization, kernel.quantization)
        if roomy is not kernel.quantization:
            new[layer.kernel] = _store(roomy, np.asarray(changes.get(layer.kernel, old_kernel.real), FLOAT32))
        scale = np.asarray(input.scale * (roomy.scale.ravel() if roomy.scale.ndim else roomy.scale))
        if input is layer.input and np.array_equal(roomy.scale, old_kernel.quantization.scale):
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
    """A channel of tiny weights has a scale at which a trained bias would overflow."""
    needed = np.abs(scaled_bias) / np.float32(bias.levels[1])
    needed = needed.reshape(kernel.scale.shape) if kernel.scale.ndim else needed.max()
    if kernel.is_fixed or (needed <= kernel.scale * 0.75).all():
        return kernel
    # Half of the integers are left for the sum of products.
    return replace(kernel, scale=np.asarray(np.maximum(kernel.scale, 2 * needed), FLOAT32))


def narrowed(real: Array, dtype: DType) -> Array:
    """As a dense array of `dtype`. As in training, float16 saturates."""
    return np.asarray(
        np.clip(real, -FLOAT16_MAX, FLOAT16_MAX) if dtype == FLOAT16 else real, dtype, order="C"
    )
