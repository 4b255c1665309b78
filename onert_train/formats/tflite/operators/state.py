"""Resource variables."""

from __future__ import annotations

from collections.abc import Sequence

from onert_train.formats.tflite.operators.registry import Site, operator
from onert_train.formats.tflite.operators.variables import variables_of
from onert_train.formats.tflite.parsing.schema import Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ops.value import Value


@operator("VAR_HANDLE", Options("VarHandleOptions", 111, container="string", shared_name="string"))
def var_handle(options: Table, *, site: Site) -> Value:
    return variables_of(site.tracer).handle((options["container"], options["shared_name"]))


@operator("READ_VARIABLE")
def read_variable(options: Table, handle: Value, *, site: Site) -> Value:
    variables = variables_of(site.tracer)
    return variables.read(variables.variable(handle))


@operator("ASSIGN_VARIABLE", allows_dynamic=True)
def assign_variable(options: Table, handle: Value, value: Value, *, site: Site) -> Sequence[Value]:
    variables = variables_of(site.tracer)
    variables.assign(variables.variable(handle), value)
    return ()


@operator("CALL_ONCE", Options("CallOnceOptions", 103, init_subgraph_index="i"))
def call_once(options: Table, *, site: Site) -> Sequence[Value]:
    with variables_of(site.tracer).initializing():
        site.call(options["init_subgraph_index"], ())
    return ()
