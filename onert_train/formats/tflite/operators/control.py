"""Branches and loops, and the comparisons and logic that steer them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from onert_train.formats.importing.control_flow import trace_if, trace_while
from onert_train.formats.tflite.operators.keras_loops import as_recurrent_layer
from onert_train.formats.tflite.operators.registry import Site, operator
from onert_train.formats.tflite.parsing.schema import Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir import Op
from onert_train.ops.comparison import And, Equal, Less, LessEqual, Not, Or, Select
from onert_train.ops.composites import activations
from onert_train.ops.composites.statistics import widened
from onert_train.ops.control import NonZero
from onert_train.ops.value import Value

IF = Options("IfOptions", 92, then_subgraph_index="i", else_subgraph_index="i")
WHILE = Options("WhileOptions", 93, cond_subgraph_index="i", body_subgraph_index="i")
COMPOSITE = Options(
    "StableHLOCompositeOptions", 21, "builtin_options_2", name="string", decomposition_subgraph_index="i"
)


@operator("IF", IF, allows_dynamic=True)
def branch(options: Table, condition: Value, *arguments: Value, site: Site) -> Sequence[Value]:
    then, otherwise = options["then_subgraph_index"], options["else_subgraph_index"]
    return trace_if(condition, partial(site.call, then, arguments), partial(site.call, otherwise, arguments))


@operator("WHILE", WHILE, allows_dynamic=True)
def loop(options: Table, *carried: Value, site: Site) -> Sequence[Value]:
    condition, body = options["cond_subgraph_index"], options["body_subgraph_index"]
    return trace_while(partial(site.call, condition), partial(site.call, body), carried, as_recurrent_layer)


@operator("STABLEHLO_COMPOSITE", COMPOSITE, allows_dynamic=True)
def composite(options: Table, first: Value, *rest: Value, site: Site) -> Sequence[Value]:
    return site.call(options["decomposition_subgraph_index"], (first, *rest))


def _register_binary(kind: str, op: Op, swapped: bool = False) -> None:
    @operator(kind)
    def binary(options: Table, a: Value, b: Value) -> Value:
        return b.apply(op, a) if swapped else a.apply(op, b)


_register_binary("LESS", Less())
_register_binary("LESS_EQUAL", LessEqual())
_register_binary("GREATER", Less(), swapped=True)
_register_binary("GREATER_EQUAL", LessEqual(), swapped=True)
_register_binary("EQUAL", Equal())
_register_binary("LOGICAL_AND", And())
_register_binary("LOGICAL_OR", Or())


@operator("NOT_EQUAL")
def not_equal(options: Table, a: Value, b: Value) -> Value:
    return a.apply(Equal(), b).apply(Not())


@operator("LOGICAL_NOT")
def logical_not(options: Table, x: Value) -> Value:
    return x.apply(Not())


@operator("SELECT")
def select(options: Table, condition: Value, a: Value, b: Value) -> Value:
    # Unlike broadcasting, a vector chooses along the first axis.
    if condition.rank == 1 and a.rank > 1:
        condition = condition.reshape(condition.shape + (1,) * (a.rank - 1))
    return condition.apply(Select(), a, b)


@operator("SELECT_V2")
def select_v2(options: Table, condition: Value, a: Value, b: Value) -> Value:
    return condition.apply(Select(), a, b)


@operator("WHERE", allows_dynamic=True)
def where(options: Table, x: Value) -> Value:
    return x.apply(NonZero())


@operator("CAST")
def cast(options: Table, x: Value, *, site: Site) -> Value:
    # As in LiteRT, the output's type decides: converters often leave the options out.
    dtype = site.output(0).dtype
    if not x.type.is_float or dtype.kind not in "iu":
        return x.astype(dtype)
    # LiteRT saturates, and gives NaN the largest value. A float may not hold that value, but holds the next.
    limits, x = np.iinfo(dtype), widened(x)
    fits = x.apply(Less(), float(limits.max + 1))
    return activations.select(
        fits, activations.select(fits, x.clip(float(limits.min)), 0).astype(dtype), limits.max
    )
