"""Makes models in Python."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod, sqrt
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from onert_train.ir import FLOAT32, Array, DType, Shape, Storage, TensorType
from onert_train.ir.errors import GraphError, OptionError, ShapeError
from onert_train.model.model import Model
from onert_train.ops.base import require_float
from onert_train.ops.convolution import Conv2D, DepthwiseConv2D
from onert_train.ops.elementwise import BiasAdd, Sigmoid
from onert_train.ops.matmul import fully_connected
from onert_train.ops.movement import Concat, Pad
from onert_train.ops.pooling import AveragePool2D, MaxPool2D
from onert_train.ops.reduction import Softmax
from onert_train.ops.value import Tracer, Value
from onert_train.ops.window import Pair, Window, image_size

Size: TypeAlias = int | Pair  # One number for both height and width, or one for each.
Weight: TypeAlias = Value | Array

_ACTIVATIONS = ("relu", "relu6", "sigmoid", "softmax")


class Builder:
    """Layers take and return values. Images are [batch, height, width, channels].

    A layer's `kernel` is drawn from the Glorot uniform distribution, and its `bias` starts at zero.
    Either may be given as an array to start from, or as a value to share.
    """

    def __init__(self, seed: int = 0) -> None:
        self._tracer = Tracer()
        self._random = np.random.default_rng(_whole(seed, "seed", least=0))
        self._names: set[str] = set()

    def input(self, shape: Sequence[int], dtype: Any = "float32", name: str | None = None) -> Value:
        """Adds an input. `shape` starts with the batch dimension, which is usually 1."""
        if not isinstance(shape, Sequence):
            raise OptionError(f"shape must be a list of sizes such as [1, 28, 28, 1], but is {shape!r}")
        sizes = tuple(_whole(size, "each size of an input, the batch's too,") for size in shape)
        return self._tracer.declare(
            Storage.INPUT, TensorType(_dtype(dtype), sizes), self._name(name, "input")
        )

    def weight(self, array: Array, name: str | None = None) -> Value:
        """Adds a float32 copy of `array` that can train."""
        return self._tracer.constant(_frozen(array, FLOAT32), self._name(name, "weight"))

    def constant(self, array: Array) -> Value:
        """Adds a copy of `array` that never trains. Floats become float32."""
        return self._tracer.constant(_frozen(array, None))

    def conv2d(
        self,
        x: Value,
        filters: int,
        size: Size,
        *,
        stride: Size = 1,
        padding: str = "same",
        dilation: Size = 1,
        groups: int = 1,
        activation: str | None = None,
        kernel: Weight | None = None,
        bias: Weight | bool = True,
        name: str | None = None,
    ) -> Value:
        """Adds a convolution. The kernel is [filters, height, width, channels / groups]."""
        window = _window(x, size, stride, dilation, padding)
        filters, groups, area = _whole(filters, "filters"), _whole(groups, "groups"), prod(window.size)
        if x.shape[3] % groups or filters % groups:
            raise ShapeError(
                f"{groups} groups must divide both the channels of {x.type} and {filters} filters"
            )
        name, depth = self._name(name, "conv2d"), x.shape[3] // groups
        w = self._kernel(kernel, name, (filters, *window.size, depth), fans=area * (depth + filters))
        return self._finish_layer(x.apply(Conv2D(window, groups), w), bias, activation, name)

    def depthwise_conv2d(
        self,
        x: Value,
        size: Size,
        *,
        multiplier: int = 1,
        stride: Size = 1,
        padding: str = "same",
        dilation: Size = 1,
        activation: str | None = None,
        kernel: Weight | None = None,
        bias: Weight | bool = True,
        name: str | None = None,
    ) -> Value:
        """Adds a depthwise convolution. The kernel is [1, height, width, channels * multiplier]."""
        window, multiplier = _window(x, size, stride, dilation, padding), _whole(multiplier, "multiplier")
        name, shape = self._name(name, "depthwise_conv2d"), (1, *window.size, x.shape[3] * multiplier)
        w = self._kernel(kernel, name, shape, fans=prod(window.size) * (x.shape[3] + multiplier))
        return self._finish_layer(x.apply(DepthwiseConv2D(window), w), bias, activation, name)

    def dense(
        self,
        x: Value,
        units: int,
        *,
        activation: str | None = None,
        kernel: Weight | None = None,
        bias: Weight | bool = True,
        name: str | None = None,
    ) -> Value:
        """Acts on the last axis. The kernel is [units, inputs]."""
        shape = (_whole(units, "units"), _value(x).shape[x.axis(-1)])
        name = self._name(name, "dense")
        w = self._kernel(kernel, name, shape, fans=sum(shape))
        return self._finish_layer(fully_connected(x, w), bias, activation, name)

    def max_pool(
        self, x: Value, size: Size = 2, *, stride: Size | None = None, padding: str = "valid"
    ) -> Value:
        """Adds max pooling. The stride is the size unless given."""
        window = _window(x, size, size if stride is None else stride, 1, padding)
        return x.apply(MaxPool2D(window))

    def average_pool(
        self, x: Value, size: Size = 2, *, stride: Size | None = None, padding: str = "valid"
    ) -> Value:
        """Adds max pooling. The stride is the size unless given."""
        window = _window(x, size, size if stride is None else stride, 1, padding)
        return x.apply(AveragePool2D(window))

    def relu(self, x: Value) -> Value:
        return _value(x).clip(0.0)

    def relu6(self, x: Value) -> Value:
        return _value(x).clip(0.0, 6.0)

    def sigmoid(self, x: Value) -> Value:
        return _value(x).apply(Sigmoid())

    def softmax(self, x: Value) -> Value:
        """Adds a softmax along the last axis."""
        return _value(x).apply(Softmax(x.axis(-1)))

    def pad(self, x: Value, widths: Sequence[Pair], fill: float = 0.0) -> Value:
        """Pads with `fill`. `widths` holds (before, after) for every axis, the batch's too."""
        if not isinstance(widths, Sequence) or len(widths) != _value(x).rank:
            raise OptionError(f"widths must hold (before, after) for each axis of {x}, but is {widths!r}")
        return x.apply(Pad(tuple(_pair(pair, "a width", least=0) for pair in widths), float(fill)))

    def flatten(self, x: Value) -> Value:
        """Joins all axes after the batch's."""
        return _value(x).reshape((*x.shape[:1], prod(x.shape[1:])))

    def concat(self, values: Sequence[Value], axis: int = -1) -> Value:
        first, *rest = _values(values)
        return first.apply(Concat(first.axis(axis)), *rest)

    def finish(self, outputs: Value | Sequence[Value], name: str = "model") -> Model:
        """Returns the model that computes `outputs`. The builder can go on, and finish other models."""
        from onert_train.formats.tflite.writer import model_of

        values = _values(outputs)
        if any(value.tracer is not self._tracer for value in values):
            raise GraphError("an output is a value of another builder; make all from one")
        return model_of(self._tracer.finish([value.index for value in values]).pruned(), name)

    def _name(self, given: str | None, stem: str) -> str:
        if given in self._names:
            raise OptionError(
                f"the name {given!r} is taken. To share a weight, pass its value as kernel or bias."
            )
        name, number = given or stem, 0
        while name in self._names:
            number += 1
            name = f"{stem}_{number}"
        self._names.add(name)
        return name

    def _kernel(self, given: Weight | None, layer: str, shape: Shape, fans: int) -> Value:
        if given is None:
            TensorType(FLOAT32, shape).check()
            limit = sqrt(6 / fans)  # Glorot and Bengio (2010), with the fans counted as Keras does.
            given = (self._random.random(shape, np.float32) * 2 - 1) * limit
        return self._parameter(given, f"{layer}/kernel", shape)

    def _parameter(self, given: Weight, name: str, shape: Shape) -> Value:
        actual = given.shape if isinstance(given, Value) else _frozen(given, FLOAT32).shape
        if actual != shape:
            raise ShapeError(f"{name} must have shape {list(shape)}, but has {list(actual)}")
        return given if isinstance(given, Value) else self.weight(given, name)

    def _finish_layer(self, y: Value, bias: Weight | bool, activation: str | None, name: str) -> Value:
        require_float(y.type)
        if activation is not None and activation not in _ACTIVATIONS:
            raise OptionError(
                f"activation must be None or one of {', '.join(_ACTIVATIONS)}, not {activation!r}"
            )
        if bias is not False and bias is not None:
            start = np.zeros(y.shape[-1]) if bias is True else bias
            y = y.apply(BiasAdd(), self._parameter(start, f"{name}/bias", y.shape[-1:]))
        if activation is not None:
            y = getattr(self, activation)(y)
        self._tracer.rename(y.index, name)
        return y


def _window(x: Value, size: Size, stride: Size, dilation: Size, padding: str) -> Window:
    image = image_size(_value(x).type)
    if padding not in ("same", "valid"):
        raise OptionError(f"padding must be 'same' or 'valid', not {padding!r}. For any other, use pad().")
    window = Window(_pair(size, "size"), _pair(stride, "stride"), _pair(dilation, "dilation"))
    return window.same(image) if padding == "same" else window


def _value(x: object) -> Value:
    if not isinstance(x, Value):
        raise OptionError(f"expected a value from the builder, not {type(x).__name__}. Start with input().")
    return x


def _values(given: Value | Sequence[Value]) -> list[Value]:
    values = [_value(x) for x in (given if isinstance(given, Sequence) else [given])]
    if not values:
        raise OptionError("expected at least one value, but the list is empty")
    return values


def _whole(number: object, role: str, least: int = 1) -> int:
    if not isinstance(number, Integral) or int(number) < least:
        raise OptionError(f"{role} must be a whole number of at least {least}, not {number!r}")
    return int(number)


def _pair(given: Size, role: str, least: int = 1) -> Pair:
    numbers = given if isinstance(given, Sequence) else (given, given)
    if len(numbers) != 2:
        raise OptionError(f"{role} must be one number or two, not {given!r}")
    return _whole(numbers[0], role, least), _whole(numbers[1], role, least)


def _dtype(given: Any) -> DType:
    try:
        dtype: DType = np.dtype(given)
        if dtype.kind in "biuf":
            return dtype
    except TypeError:
        pass
    raise OptionError(f"dtype must be a type of numbers such as 'float32' or 'int32', not {given!r}")


def _frozen(given: Any, dtype: DType | None) -> Array:
    """Returns a read-only copy, so that the model cannot change behind its users."""
    try:
        source = np.asarray(given)
    except ValueError:
        raise OptionError("expected an array of numbers, but the rows differ in length") from None
    if source.dtype.kind not in "biuf":
        raise OptionError(f"expected an array of numbers, not {type(given).__name__} of {source.dtype}")
    array: Array = np.array(source, FLOAT32 if source.dtype.kind == "f" else dtype, order="C")
    array.flags.writeable = False
    return array
