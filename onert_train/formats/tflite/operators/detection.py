"""TFLite_Detection_PostProcess, the custom operator that LiteRT itself ships."""

from __future__ import annotations

from collections.abc import Sequence

from onert_train.formats.tflite.operators.custom import flex_options, register
from onert_train.ir.errors import FileError
from onert_train.ops.detection import DetectionPostProcess
from onert_train.ops.value import Value


def _post_process(options: bytes, offsets: Value, scores: Value, anchors: Value) -> Sequence[Value]:
    given = flex_options(options)
    try:
        op = DetectionPostProcess(
            int(given["num_classes"]),
            tuple(float(given[f"{side}_scale"]) for side in "yxhw"),
            float(given.get("nms_score_threshold", 0)),
            float(given["nms_iou_threshold"]),
            int(given["max_detections"]),
            int(given["max_classes_per_detection"]),
            int(given.get("detections_per_class", 100)) if given.get("use_regular_nms") else None,
        )
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise FileError(f"one of its options is missing or no number: {error}") from None
    return offsets.tracer.emit(op, offsets, scores, anchors)


register("TFLite_Detection_PostProcess", _post_process)
