"""What differs when a file is written in the other dialect."""

from __future__ import annotations

from collections.abc import Iterator

from onert_train.formats.tflite.file import File
from onert_train.formats.tflite.flatbuffer import Table
from onert_train.formats.tflite.operators.layers import FULLY_CONNECTED
from onert_train.formats.tflite.records import Record
from onert_train.formats.tflite.schema import (
    CIRCLE,
    OPERATOR_CODE,
    SHARED_TYPES,
    Dialect,
    builtin_code,
    code_fields,
)
from onert_train.ir.errors import UnsupportedError

# The last value of each enumeration that means the same in both dialects.
_CUSTOM_QUANTIZATION = 1
_SHUFFLED_INT8 = 1


def require_convertible(file: File, target: Dialect) -> None:
    if unsupported_reasons := list(dict.fromkeys(_unsupported_reasons(file, target))):
        raise UnsupportedError(
            f"a {target.suffix} file cannot hold {', '.join(unsupported_reasons)}. Export to {file.dialect.suffix}."
        )


def converted_codes(file: File) -> list[Table | Record]:
    """The operator codes with both of their fields filled, since LiteRT and onert read different ones."""
    codes: list[Table | Record] = []
    for code in file.model["operator_codes"]:
        fields = code_fields(builtin_code(code))
        is_filled = all(code[name] == value for name, value in fields.items())
        codes.append(code if is_filled else Record(OPERATOR_CODE, code, **fields))
    return codes


def _unsupported_reasons(file: File, target: Dialect) -> Iterator[str]:
    source = file.dialect
    for code in map(builtin_code, file.model["operator_codes"]):
        if code not in target.operators:
            yield f"the operator {source.operators.get(code, code)}"
    for subgraph, tensors in zip(file.subgraphs, file.tensors, strict=True):
        if source is CIRCLE and subgraph["data_format"]:
            yield "channels-first data"
        for table in (tensor.table for tensor in tensors):
            if table["type"] not in SHARED_TYPES:
                yield f"the source's {source.types.get(table['type'], 'unknown')} tensors"
            if table["compression_type" if source is CIRCLE else "external_buffer"]:
                yield "compressed tensors" if source is CIRCLE else "external buffers"
            quantization = table["quantization"]
            if quantization is not None and quantization["details_type"] > _CUSTOM_QUANTIZATION:
                yield "the source's blockwise, multi-axis or MX quantization"
        for options in map(FULLY_CONNECTED.of, subgraph["operators"]):
            if options["weights_format"] > _SHUFFLED_INT8:
                yield "the shuffled float weights of a FULLY_CONNECTED"
            if options["quant_spec"] is not None:
                yield "the quant_spec of a FULLY_CONNECTED"
