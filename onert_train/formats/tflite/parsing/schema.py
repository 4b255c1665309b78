"""The tables of both dialects. Each operator's options are declared beside its importer."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.formats.tflite.parsing.opcodes import CIRCLE_OPERATORS, SHARED_OPERATORS
from onert_train.formats.wire.flatbuffer import Kind, Table, TableLayout
from onert_train.ir import DType
from onert_train.ir.errors import OptionError

_TYPE_NAMES = """
FLOAT32 FLOAT16 INT32 UINT8 INT64 STRING BOOL INT16 COMPLEX64 INT8 FLOAT64 COMPLEX128 UINT64 RESOURCE VARIANT
UINT32 UINT16 INT4 BFLOAT16
"""
_CIRCLE_TYPE_NAMES = "UINT4 GGML_Q4_0 GGML_Q4_1 GGML_Q8_0 GGML_Q8_1 MXFP4 MXINT8"
SHARED_TYPES = dict(enumerate(_TYPE_NAMES.split()))
# The element types that the IR can hold, by their code.
DTYPES: dict[int, DType] = {
    code: np.dtype(SHARED_TYPES[code].lower()) for code in (0, 1, 2, 3, 4, 6, 7, 9, 10, 12, 15, 16)
}
TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}

COMPLEX64 = 8
INT4 = 17
RESOURCE = 13  # The type of a variable's handle.
ABSENT = -1  # In place of an optional input.
SAME, VALID = 0, 1
# The fused activations that clip, by their code: the operator that does the same, and its bounds.
CLIPS = {1: ("RELU", 0.0, np.inf), 2: ("RELU_N1_TO_1", -1.0, 1.0), 3: ("RELU6", 0.0, 6.0)}
OTHER_ACTIVATIONS = {4: "TANH", 5: "SIGN_BIT"}

BUFFER = TableLayout("Buffer", data="bytes", offset="Q", size="Q")
METADATA = TableLayout("Metadata", name="string", buffer="I")
TENSOR_MAP = TableLayout("TensorMap", name="string", tensor_index="I")
SIGNATURE = TableLayout(
    "SignatureDef",
    inputs=[TENSOR_MAP],
    outputs=[TENSOR_MAP],
    signature_key="string",
    deprecated_tag="string",
    subgraph_index="I",
)
OPERATOR_CODE = TableLayout(
    "OperatorCode", deprecated_builtin_code="b", custom_code="string", version=("i", 1), builtin_code="i"
)
QUANTIZATION = TableLayout(
    "QuantizationParameters",
    min="[f]",
    max="[f]",
    scale="[f]",
    zero_point="[q]",
    details_type="B",
    details="opaque",
    quantized_dimension="i",
)
BLOCKWISE_TAG = 2  # Of `details`.
BLOCKWISE = TableLayout(
    "BlockwiseQuantization", scales="i", zero_points="i", block_size="i", block_shape="[i]"
)
DIMENSION = TableLayout(
    "DimensionMetadata",
    format="b",
    dense_size="i",
    array_segments_type="B",
    array_segments="opaque",
    array_indices_type="B",
    array_indices="opaque",
)
INDEX_VECTORS = {
    tag: TableLayout("SparseIndexVector", values=f"[{code}]") for tag, code in enumerate("iHB", 1)
}
SPARSITY = TableLayout("SparsityParameters", traversal_order="[i]", block_map="[i]", dim_metadata=[DIMENSION])
OPERATOR = TableLayout(
    "Operator",
    opcode_index="I",
    inputs="[i]",
    outputs="[i]",
    builtin_options_type="B",
    builtin_options="opaque",
    custom_options="bytes",
    custom_options_format="b",
    mutating_variable_inputs="[?]",
    intermediates="[i]",
    large_custom_options_offset="Q",
    large_custom_options_size="Q",
    builtin_options_2_type="B",
    builtin_options_2="opaque",
    debug_metadata_index=("i", -1),
)


class Options(TableLayout):
    """An operator's options, which `tag` selects in one of the two unions."""

    def __init__(
        self, name: str, tag: int, union: str = "builtin_options", /, **fields: Kind | tuple[str, float]
    ) -> None:
        super().__init__(name, **fields)
        self.tag, self.union = tag, union

    def of(self, operator: Table) -> Table:
        """Reads an operator's options. As in LiteRT, those of another kind count as none."""
        if self.tag and operator[f"{self.union}_type"] == self.tag:
            return operator.union(self.union, self)
        return Table(operator.document, self)


class Dialect(NamedTuple):
    suffix: str
    identifier: bytes
    version: int
    operators: Mapping[int, str]
    types: Mapping[int, str]
    model: TableLayout
    subgraph: TableLayout
    tensor: TableLayout

    def code_of(self, kind: str) -> dict[str, int]:
        return code_fields(next(code for code, name in self.operators.items() if name == kind))


def _layouts(
    model_tail: dict[str, str], subgraph_tail: dict[str, str], tensor_tail: dict[str, str]
) -> tuple[TableLayout, TableLayout, TableLayout]:
    """Returns the three tables whose last slots differ between the dialects."""
    tensor = TableLayout(
        "Tensor",
        shape="[i]",
        type="b",
        buffer="I",
        name="string",
        quantization=QUANTIZATION,
        is_variable="?",
        sparsity=SPARSITY,
        shape_signature="[i]",
        has_rank="?",
        variant_tensors="opaque",
        **tensor_tail,
    )
    subgraph = TableLayout(
        "SubGraph",
        tensors=[tensor],
        inputs="[i]",
        outputs="[i]",
        operators=[OPERATOR],
        name="string",
        **subgraph_tail,
        debug_metadata_index=("i", -1),
    )
    model = TableLayout(
        "Model",
        version="I",
        operator_codes=[OPERATOR_CODE],
        subgraphs=[subgraph],
        description="string",
        buffers=[BUFFER],
        metadata_buffer="[i]",
        metadata=[METADATA],
        signature_defs=[SIGNATURE],
        **model_tail,
    )
    return model, subgraph, tensor


TFLITE = Dialect(
    ".tflite",
    b"TFL3",
    3,
    SHARED_OPERATORS,
    SHARED_TYPES | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"},
    *_layouts(
        {"external_buffer_groups": "opaque", "external_buffers": "opaque"}, {}, {"external_buffer": "I"}
    ),
)
CIRCLE = Dialect(
    ".circle",
    b"CIR0",
    0,
    CIRCLE_OPERATORS,
    SHARED_TYPES | {-1 - at: name for at, name in enumerate(_CIRCLE_TYPE_NAMES.split())},
    *_layouts({}, {"data_format": "b"}, {"compression_type": "b"}),
)


def dialect_for(path: Path) -> Dialect:
    """Returns the dialect in which to write `path`."""
    for dialect in (TFLITE, CIRCLE):
        if path.suffix.lower() == dialect.suffix:
            return dialect
    if path.suffix.lower() == ".onnx":
        raise OptionError(
            f"cannot write {path}: only a model that was read from ONNX is exported as ONNX. "
            "End the name with .tflite or .circle."
        )
    raise OptionError(f"cannot tell in which format to write {path}. End its name with .tflite or .circle.")


def builtin_code(operator_code: Table) -> int:
    """Reads the code. Old files fill only the 8-bit field, and some new ones only the 32-bit one."""
    old: int = operator_code["deprecated_builtin_code"]
    new: int = operator_code["builtin_code"]
    return min(old, new) if min(old, new) < 0 else max(old, new)


def code_fields(code: int) -> dict[str, int]:
    """Returns the fields of an OperatorCode that every runtime reads as `code`."""
    return {"deprecated_builtin_code": min(code, 127), "builtin_code": code}
