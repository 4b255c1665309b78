"""Our compact tables, against the generated bindings of both formats."""

import importlib
import inspect
import re

import pytest
from ai_edge_litert import schema_py_generated as litert

from onert_train.formats.tflite.operators import OPERATORS
from onert_train.formats.tflite.parsing import schema

WRITERS = {"?": "Bool", "b": "Int8", "B": "Uint8", "i": "Int32", "I": "Uint32", "Q": "Uint64", "f": "Float32"}
SHARED = [schema.BUFFER, schema.METADATA, schema.OPERATOR_CODE, schema.QUANTIZATION, schema.OPERATOR]
NOT_IN_CIRCLE = {"quant_spec", "data_format"}  # TFLite's alone, and retired.
RENAMED = {"adj_x": "adjoint_lhs", "adj_y": "adjoint_rhs"}
RETIRED = {"new_height", "new_width"}

both_dialects = pytest.mark.parametrize("dialect", [schema.TFLITE, schema.CIRCLE], ids=lambda x: x.suffix)


def bindings(dialect, name):
    if dialect is schema.TFLITE:
        return litert
    return importlib.import_module(f"circle_schema.v0_10.circle.{name}")


def enumeration(dialect, name):
    members = vars(getattr(bindings(dialect, name), name))
    return {code: member for member, code in members.items() if not member.startswith("_")}


def their_fields(dialect, table):
    fields = {}
    for name, function in vars(bindings(dialect, table)).items():
        if name.startswith(f"{table}Add"):
            found = re.search(r"Prepend(\w+)Slot\((\d+), .*, (\S+)\)", inspect.getsource(function))
            fields[name.removeprefix(f"{table}Add").lower()] = (int(found[2]), found[1], float(found[3]))
    return fields


def our_fields(dialect, layout):
    return {
        (RENAMED.get(name, name) if dialect is schema.CIRCLE else name).replace("_", ""): (
            x.slot,
            WRITERS[x.kind] if x.scalar else "UOffsetTRelative",
            x.default,
        )
        for name, x in layout.fields.items()
        if name not in RETIRED and (dialect is schema.TFLITE or name not in NOT_IN_CIRCLE)
    }


@both_dialects
def test_tables_are_complete(dialect):
    for layout in [*SHARED, dialect.model, dialect.subgraph, dialect.tensor]:
        assert our_fields(dialect, layout) == their_fields(dialect, layout.name)


@both_dialects
def test_options(dialect):
    for layout in {
        x.options for kind, x in OPERATORS.items() if x.options.tag and kind in dialect.operators.values()
    }:
        union = "BuiltinOptions2" if layout.union.endswith("2") else "BuiltinOptions"
        assert enumeration(dialect, union)[layout.tag] == layout.name
        assert our_fields(dialect, layout).items() <= their_fields(dialect, layout.name).items()


@both_dialects
def test_enumerations(dialect):
    assert dialect.operators == enumeration(dialect, "BuiltinOperator")
    assert dialect.types == enumeration(dialect, "TensorType")
    assert enumeration(dialect, "Padding") == {schema.SAME: "SAME", schema.VALID: "VALID"}
    activations = {0: "NONE"} | {code: clip[0] for code, clip in schema.CLIPS.items()}
    assert activations | schema.OTHER_ACTIVATIONS == enumeration(dialect, "ActivationFunctionType")
    assert {kind for kind in OPERATORS if ":" not in kind} <= set(schema.CIRCLE.operators.values())
