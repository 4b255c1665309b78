"""DETECTOR_METADATA, with which MediaPipe decodes the outputs of an SSD model that does not do so itself."""

from __future__ import annotations

from contextlib import suppress
from struct import pack_into
from typing import NamedTuple

import numpy as np

from onert_train.formats.wire.flatbuffer import Document, Record, Table, TableLayout
from onert_train.ir import FLOAT32, Array
from onert_train.ir.errors import FileError
from onert_train.ops.detection import DetectionPostProcess

NAME = "DETECTOR_METADATA"
# MediaPipe's default overlap. It sets no limit on the boxes, but COCO's AP counts no more.
_MOST_IOU, _MOST_BOXES, _LEAST_SCORE = 0.3, 100, 0.01

_ANCHOR = TableLayout("FixedAnchor", x="f", y="f", width="f", height="f")
_OPTIONS = TableLayout(
    "ObjectDetectorOptions",
    min_parser_version="string",
    ssd=TableLayout("SsdAnchorsOptions", fixed=TableLayout("FixedAnchorsSchema", anchors=[_ANCHOR])),
    decoding=TableLayout(
        "TensorsDecodingOptions",
        classes="i",
        boxes="i",
        coordinates="i",
        keypoint_offset="i",
        keypoints="i",
        values_per_keypoint="i",
        x_scale="f",
        y_scale="f",
        w_scale="f",
        h_scale="f",
        is_exponential="B",
        needs_sigmoid="B",
    ),
)


class Decoding(NamedTuple):
    op: DetectionPostProcess
    anchors: Array
    outputs: tuple[int, int]  # The positions of the offsets and of the scores.
    needs_sigmoid: bool


def read_decoding(main: Record) -> Decoding | None:
    """Reads a subgraph's entry, if it has one for fixed anchors whose sizes are scaled exponentially."""
    entry = next((each for each in main["custom_metadata"] if each["name"] == NAME), None)
    options = entry and _opened(entry["data"])
    if not (options and options["ssd"] and options["ssd"]["fixed"] and (given := options["decoding"])):
        return None
    if not given["is_exponential"]:
        return None
    anchors = [[x["y"], x["x"], x["height"], x["width"]] for x in options["ssd"]["fixed"]["anchors"]]
    scales = tuple(given[f"{side}_scale"] for side in "yxhw")
    names = [tensor["name"] for tensor in main["outputs"]]
    return Decoding(
        DetectionPostProcess(given["classes"], scales, _LEAST_SCORE, _MOST_IOU, _MOST_BOXES),
        np.array(anchors, FLOAT32).reshape(-1, 4),
        (1, 0) if names == ["score", "location"] else (0, 1),
        bool(given["needs_sigmoid"]),
    )


def recount(entry: Record, shape: tuple[int, ...]) -> bool:
    """States the classes of scores of this shape. Tells whether the entry is one that describes them."""
    with suppress(FileError):
        given = _opened(entry["data"])["decoding"] if entry["name"] == NAME else None
        if given and shape[:-1] == (1, given["boxes"]) and (position := given.locate("classes")):
            pack_into("<i", data := bytearray(entry["data"]), position, shape[-1])
            entry["data"] = bytes(data)
            return True
    return False


def _opened(content: bytes) -> Table:
    return Document(np.frombuffer(content or b"", np.uint8)).root(_OPTIONS)
