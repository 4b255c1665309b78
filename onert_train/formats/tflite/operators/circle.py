"""The operators that only Circle has."""

from __future__ import annotations

from onert_train.formats.tflite.operators.registry import activate, operator
from onert_train.formats.tflite.parsing.schema import Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ops.base import require_rank
from onert_train.ops.composites import attention
from onert_train.ops.composites import recurrent as layers
from onert_train.ops.composites.recurrent import project, run_layer
from onert_train.ops.composites.shapes import never_trained
from onert_train.ops.composites.statistics import normalize
from onert_train.ops.value import Value

GRU = Options("GRUOptions", 251, fused_activation_function="b", return_sequences="?")
_GPT_NEOX = 0


@operator("INSTANCE_NORM", Options("InstanceNormOptions", 254, epsilon="f", fused_activation_function="b"))
def instance_norm(options: Table, x: Value, scale: Value, offset: Value) -> Value:
    """Normalises [batch, height, width, channels], or [batch, channels, length]."""
    if x.rank not in (3, 4):
        raise ShapeError(f"the input must have rank 3 or 4, but is {x.type}")
    axes, aligned = ((1, 2), (-1,)) if x.rank == 4 else ((2,), (-1, 1))
    y = normalize(x, axes, options["epsilon"])
    return activate(options, y * scale.reshape(aligned) + offset.reshape(aligned))


@operator("RMS_NORM", Options("RmsNormOptions", 250, epsilon="f"))
def rms_norm(options: Table, x: Value, scale: Value) -> Value:
    return normalize(x, [-1], options["epsilon"], centers=False) * scale


@operator("ROPE", Options("RoPEOptions", 249, mode="i"))
def rope(options: Table, x: Value, sines: Value, cosines: Value) -> Value:
    """Rotates element i with element i + n / 2 of the last axis: Su et al. (2021)."""
    if options["mode"] != _GPT_NEOX:
        raise UnsupportedError("only the mode GPT_NEOX is supported, as in onert")
    require_rank(x.type, 4, "input")
    return x.apply(attention.RoPE(x.shape[3]), never_trained(cosines), never_trained(sines))


@operator("GRU", GRU, optional=(2, 4))
def gru(
    options: Table,
    x: Value,
    recurrent: Value,
    recurrent_bias: Value | None,
    kernel: Value,
    bias: Value | None,
    state: Value,
) -> Value:
    """Circle's runtimes take [time, batch, features] whatever `time_major` says, and keep no state."""
    require_rank(x.type, 3, "sequence")
    require_rank(recurrent.type, 2, "recurrent weights")
    start = never_trained(state).reshape((x.shape[1], recurrent.shape[1]))
    op, projected = (
        layers.GRU(has_bias=recurrent_bias is not None),
        project(x.transpose((1, 0, 2)), kernel, bias),
    )
    y, (last,) = run_layer(op, projected, recurrent, start, recurrent_bias)
    y = y.transpose((1, 0, 2)) if options["return_sequences"] else last.reshape((1, *last.shape))
    return activate(options, y)
