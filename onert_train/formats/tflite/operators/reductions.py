"""Operators that combine or rank the elements along some axes. MEAN and SUM are with the arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onert_train.formats.importing.tracing import integers
from onert_train.formats.tflite.operators.arithmetic import REDUCER
from onert_train.formats.tflite.operators.registry import Site, integer, operator
from onert_train.formats.tflite.parsing.schema import Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ops.composites import statistics
from onert_train.ops.composites.lookups import opposite, top_k
from onert_train.ops.indexing import ArgMax
from onert_train.ops.reduction import LogSoftmax, Prod
from onert_train.ops.value import Value


def _register(kind: str, function: Callable[[Value, Sequence[int], bool], Value]) -> None:
    @operator(kind, REDUCER)
    def reduce(options: Table, x: Value, axes: Value) -> Value:
        return function(x, integers(axes, "axes") if x.rank else (), options["keep_dims"])


_register("REDUCE_MAX", statistics.reduce_max)
_register("REDUCE_ANY", statistics.reduce_max)
_register("REDUCE_MIN", statistics.reduce_min)
_register("REDUCE_ALL", statistics.reduce_min)
_register("REDUCE_PROD", lambda x, axes, keep: x.reduce(Prod, axes, keep))


@operator("ARG_MAX")
def arg_max(options: Table, x: Value, axis: Value, *, site: Site) -> Value:
    at = x.axis(integer(axis, "axis"))
    return x.apply(ArgMax(at)).reshape((*x.shape[:at], *x.shape[at + 1 :])).astype(site.output(0).dtype)


@operator("ARG_MIN")
def arg_min(options: Table, x: Value, axis: Value, *, site: Site) -> Value:
    return arg_max(options, opposite(x), axis, site=site)


@operator("TOPK_V2")
def top_k_v2(options: Table, x: Value, count: Value, *, site: Site) -> Sequence[Value]:
    values, positions = top_k(x, integer(count, "count"), x.axis(-1))
    return values, positions.astype(site.output(1).dtype)


@operator("CUMSUM", Options("CumsumOptions", 102, exclusive="?", reverse="?"))
def cumsum(options: Table, x: Value, axis: Value) -> Value:
    return statistics.cumulative_sum(
        x, x.axis(integer(axis, "axis")), options["exclusive"], options["reverse"]
    )


@operator("LOG_SOFTMAX")
def log_softmax(options: Table, x: Value) -> Value:
    return x.apply(LogSoftmax(x.axis(-1)))
