"""The tables of TFLITE_METADATA, a FlatBuffer of its own, as of version 1.5 of its schema."""

from __future__ import annotations

from onert_train.formats.wire.flatbuffer import Record, Table, TableLayout

ENTRY, IDENTIFIER = "TFLITE_METADATA", b"M001"

AXIS_LABELS, VALUE_LABELS, CALIBRATION_FILE = 2, 3, 4  # Types of file.
RGB, GRAYSCALE = 1, 2
FEATURES, IMAGE, AUDIO = 1, 2, 4  # Tags of content.
BOXES, BOUNDARIES = 3, 1  # The tag of boxes, and their type if they are given by their sides.
NORMALIZATION, CALIBRATION, THRESHOLD = 1, 2, 3  # Tags of process units.
TOKENIZERS = {4: "wordpiece", 5: "sentencepiece", 6: "regex"}

FILE = TableLayout(
    "AssociatedFile", name="string", description="string", type="b", locale="string", version="string"
)
# Each union's tables, in the order of their tags from 1.
UNIONS = {
    "content_properties": (
        TableLayout("FeatureProperties"),
        TableLayout(
            "ImageProperties", color_space="b", default_size=TableLayout("ImageSize", width="I", height="I")
        ),
        TableLayout("BoundingBoxProperties", index="[I]", type="b", coordinate_type="b"),
        TableLayout("AudioProperties", sample_rate="I", channels="I"),
    ),
    "options": (
        TableLayout("NormalizationOptions", mean="[f]", std="[f]"),
        TableLayout("ScoreCalibrationOptions", score_transformation="b", default_score="f"),
        TableLayout("ScoreThresholdingOptions", global_score_threshold="f"),
        TableLayout("BertTokenizerOptions", vocab_file=[FILE]),
        TableLayout("SentencePieceTokenizerOptions", sentence_piece_model=[FILE], vocab_file=[FILE]),
        TableLayout("RegexTokenizerOptions", delim_regex_pattern="string", vocab_file=[FILE]),
    ),
}
UNIT = TableLayout("ProcessUnit", options_type="B", options="opaque")
_GROUP = TableLayout("TensorGroup", name="string", tensor_names="[string]")
CONTENT = TableLayout(
    "Content",
    content_properties_type="B",
    content_properties="opaque",
    range=TableLayout("ValueRange", min="i", max="i"),
)
STATS = TableLayout("Stats", max="[f]", min="[f]")
TENSOR = TableLayout(
    "TensorMetadata",
    name="string",
    description="string",
    dimension_names="[string]",
    content=CONTENT,
    process_units=[UNIT],
    stats=STATS,
    associated_files=[FILE],
)
SUBGRAPH = TableLayout(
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
    custom_metadata=[TableLayout("CustomMetadata", name="string", data="bytes")],
)
MODEL = TableLayout(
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
    return table.union(name, dict(enumerate(UNIONS[name], 1)).get(table[f"{name}_type"], TableLayout(name)))


def tagged(layout: TableLayout, name: str, tag: int, /, **fields: object) -> Record:
    """Makes a table that holds one member of a union."""
    return Record(layout, **{f"{name}_type": tag, name: Record(UNIONS[name][tag - 1], **fields)})
