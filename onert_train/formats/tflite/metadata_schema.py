"""The tables of TFLITE_METADATA, a FlatBuffer of its own, as of version 1.5 of its schema."""

from __future__ import annotations

from onert_train.formats.tflite.flatbuffer import Layout, Table
from onert_train.formats.tflite.records import Record

ENTRY, IDENTIFIER = "TFLITE_METADATA", b"M001"

AXIS_LABELS, VALUE_LABELS, CALIBRATION_FILE = 2, 3, 4  # Types of file.
RGB, GRAYSCALE = 1, 2
FEATURES, IMAGE = 1, 2  # Tags of content.
NORMALIZATION, CALIBRATION, THRESHOLD = 1, 2, 3  # Tags of process units.

FILE = Layout(
    "AssociatedFile", name="string", description="string", type="b", locale="string", version="string"
)
# Each union's tables, in the order of their tags from 1.
UNIONS = {
    "content_properties": (
        Layout("FeatureProperties"),
        Layout("ImageProperties", color_space="b", default_size=Layout("ImageSize", width="I", height="I")),
        Layout("BoundingBoxProperties", index="[I]", type="b", coordinate_type="b"),
        Layout("AudioProperties", sample_rate="I", channels="I"),
    ),
    "options": (
        Layout("NormalizationOptions", mean="[f]", std="[f]"),
        Layout("ScoreCalibrationOptions", score_transformation="b", default_score="f"),
        Layout("ScoreThresholdingOptions", global_score_threshold="f"),
        Layout("BertTokenizerOptions", vocab_file=[FILE]),
        Layout("SentencePieceTokenizerOptions", sentence_piece_model=[FILE], vocab_file=[FILE]),
        Layout("RegexTokenizerOptions", delim_regex_pattern="string", vocab_file=[FILE]),
    ),
}
UNIT = Layout("ProcessUnit", options_type="B", options="opaque")
_GROUP = Layout("TensorGroup", name="string", tensor_names="[string]")
CONTENT = Layout(
    "Content",
    content_properties_type="B",
    content_properties="opaque",
    range=Layout("ValueRange", min="i", max="i"),
)
STATS = Layout("Stats", max="[f]", min="[f]")
TENSOR = Layout(
    "TensorMetadata",
    name="string",
    description="string",
    dimension_names="[string]",
    content=CONTENT,
    process_units=[UNIT],
    stats=STATS,
    associated_files=[FILE],
)
SUBGRAPH = Layout(
    "SubGraphMetadata",
    name="string",
    description="string",
    inputs=[TENSOR],
    outputs=[TENSOR],
    associated_files=[FILE],
    input_process_units=[UNIT],
    output_process_units=[UNIT],
    input_groups=[_GROUP],
    output_groups=[_GROUP],
    custom_metadata=[Layout("CustomMetadata", name="string", data="bytes")],
)
MODEL = Layout(
    "ModelMetadata",
    name="string",
    description="string",
    version="string",
    subgraphs=[SUBGRAPH],
    author="string",
    license="string",
    associated_files=[FILE],
    min_parser_version="string",
)


def union(table: Table, name: str) -> Table:
    return table.union(name, dict(enumerate(UNIONS[name], 1)).get(table[f"{name}_type"], Layout(name)))


def tagged(layout: Layout, name: str, tag: int, /, **fields: object) -> Record:
    """Makes a table that holds one member of a union."""
    return Record(layout, **{f"{name}_type": tag, name: Record(UNIONS[name][tag - 1], **fields)})
