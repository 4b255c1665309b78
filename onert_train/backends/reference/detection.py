"""The post-processing of an SSD detector."""

from __future__ import annotations

import numpy as np

from onert_train.backends.reference.registry import ArrayLibrary, kernel
from onert_train.ir import Array
from onert_train.ops.boxes import non_max_suppression
from onert_train.ops.detection import DetectionPostProcess


@kernel(DetectionPostProcess, numpy_only=True)
def post_process(
    xp: ArrayLibrary, op: DetectionPostProcess, offsets: Array, scores: Array, anchors: Array
) -> tuple[Array, ...]:
    offsets, scores = offsets[0, :, :4] / np.array(op.scales, offsets.dtype), scores[0, :, -op.classes :]
    centres = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
    halves = np.exp(offsets[:, 2:]) * anchors[:, 2:] / 2
    boxes = np.hstack([centres - halves, centres + halves])

    def best(column: Array, most: int) -> Array:
        rows = np.flatnonzero(column >= op.least_score)
        return rows[non_max_suppression(boxes[rows], column[rows], op.most_iou, most)]

    if op.most_per_class is None:
        kept = best(scores.max(1), op.most_boxes)
        ranked = np.argsort(-scores[kept], kind="stable")[:, : op.classes_per_box]
        rows, classes, count = kept.repeat(ranked.shape[1]), ranked.ravel(), len(kept)
    else:
        each = [best(column, min(op.most_per_class, op.most_boxes)) for column in scores.T]
        rows, classes = np.concatenate(each), np.arange(op.classes).repeat(list(map(len, each)))
        order = np.argsort(-scores[rows, classes], kind="stable")[: op.most_boxes]
        rows, classes, count = rows[order], classes[order], len(order)
    table = np.zeros((1, op.most_boxes * op.classes_per_box, 6))
    table[0, : len(rows)] = np.column_stack([boxes[rows], classes, scores[rows, classes]])
    return table[..., :4], table[..., 4], table[..., 5], np.array([count])
