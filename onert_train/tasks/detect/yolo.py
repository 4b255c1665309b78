"""YOLOv8-style detectors: no anchors, and a distribution for each side of a box. YOLOv9 and YOLO11 have this head."""

from __future__ import annotations

from collections.abc import Sequence
from math import pi
from typing import Self

import numpy as np

from onert_train.adapt.grid_heads import GridHead, cell_centres, decode, find_grid_head
from onert_train.adapt.heads import output_reference, replace_head
from onert_train.data.preprocessing import Preprocessing
from onert_train.ir import FLOAT32, Array
from onert_train.losses import Loss, Output, OutputSpec, Target, Term
from onert_train.model.model import Model
from onert_train.ops.boxes import non_max_suppression
from onert_train.ops.maths import Atan2
from onert_train.ops.movement import Concat
from onert_train.ops.value import Value
from onert_train.tasks.detect.family import Detector

# The file leaves the suppression to the application. These are the usual settings for measuring AP.
_LEAST_SCORE, _MOST_IOU, _MOST_CANDIDATES, _MOST_BOXES = 0.001, 0.7, 1000, 100
# YOLOv8's settings: the cells for each box, the powers of score and IoU in their alignment, and the terms' weights.
_CELLS, _SCORE_POWER, _IOU_POWER = 10, 0.5, 6
_BOX_GAIN, _CLASS_GAIN, _DFL_GAIN = 7.5, 0.5, 1.5
_BOX_WEIGHT = _CELLS / 2  # Stands for the sum of its soft labels, which is not known before the step.
_TINY = 1e-7


class Yolo(Detector):
    name = "YOLOv8"
    rates = (1e-4, 3e-4, 1e-3, 3e-3)

    def __init__(self, model: Model, head: GridHead) -> None:
        self.classes, self._head = head.classes, head
        self.outputs = [output_reference(model.graph, each.result) for pair in head.grids for each in pair]
        self.options = {} if "resize" in model.preprocessing else {"resize": "letterbox"}
        x = model.graph.operands[model.graph.inputs[0]]
        if (
            x.type.is_float
            and not x.quantization
            and not Preprocessing.parse(model.preprocessing).has_scaling
        ):
            self.options = {**self.options, "scale": 1 / 255}

    @classmethod
    def of(cls, model: Model) -> Self | None:
        head = find_grid_head(model.graph)
        return head and cls(model, head)

    def with_classes(self, model: Model, names: Sequence[str], seed: int) -> Model:
        return replace_head(model, names, seed=seed)

    def loss(self, class_weights: Array, most: int) -> Loss:
        return TaskAligned(class_weights, most, self._head.is_channels_first)

    def detect(self, outputs: Sequence[Array]) -> Array:
        maps, found = [y.transpose(1, 2, 0) if self._head.is_channels_first else y for y in outputs], []
        for sides, logits in zip(maps[::2], maps[1::2], strict=True):
            scores = np.exp(-np.logaddexp(0, -logits.reshape(-1, self.classes)))
            cells = _candidates(scores)
            found.append(np.hstack([decode(sides, cells), scores[cells]]))
        return _suppressed(np.vstack(found))

    def listed(self, outputs: Sequence[Array]) -> Array:
        rows = outputs[0] if outputs[0].shape[1] == 4 + self.classes else outputs[0].T
        rows = rows[_candidates(rows[:, 4:])]
        return _suppressed(np.hstack([rows[:, :4] @ self._head.to_corners, rows[:, 4:]]))


def _candidates(scores: Array) -> Array:
    best = scores.max(axis=1)
    return np.argsort(-best)[: min(_MOST_CANDIDATES, int(np.count_nonzero(best > _LEAST_SCORE)))]


def _suppressed(rows: Array) -> Array:
    """Turns rows of a box and its classes' scores into detections, each of its best class."""
    classes, boxes, scores = rows[:, 4:].argmax(axis=1), rows[:, :4].clip(0, 1), rows[:, 4:].max(axis=1)
    kept = non_max_suppression(boxes, scores, _MOST_IOU, _MOST_BOXES, classes)
    return np.column_stack([classes[kept], boxes[kept], scores[kept]])


def _count(boxes: Array) -> float:
    return _BOX_WEIGHT * float(np.count_nonzero(boxes[..., 0] >= 0))


class TaskAligned(Loss):
    """Assigns each box the cells that both score and place it best (Feng et al., 2021), which learn its alignment.

    Their boxes have the complete IoU loss (Zheng et al., 2020) and the distribution focal loss (Li et al., 2020).
    Positions are in cells of the finest grid, and cells lie along the last axis, which keeps the inner loops long.
    """

    terms = (Term("box", _count), Term("class", _count), Term("dfl", _count))
    relates_samples, reads_logits = False, False

    def __init__(self, class_weights: Array, most: int, is_channels_first: bool) -> None:
        self._class_weights, self._most = class_weights.astype(FLOAT32), most
        self._is_channels_first = is_channels_first

    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        return [Target("boxes", (self._most, 5))]

    def emit(
        self, outputs: Sequence[Output], targets: Sequence[Value], inputs: Sequence[Value]
    ) -> Sequence[Value]:
        maps = [y.value if self._is_channels_first else y.value.transpose((0, 3, 1, 2)) for y in outputs]
        sides, logits = (_joined(maps[at::2]) for at in (0, 1))
        grids = np.array([y.shape[2:] for y in maps[::2]])
        # Each is [4, cells], for left, top, right and bottom. A step leads one cell outwards.
        steps = np.repeat(grids[0] / grids, grids.prod(axis=1), axis=0)
        centres = np.tile((np.vstack([cell_centres(*grid) for grid in grids]) * steps).T[::-1], (2, 1))
        steps = np.vstack([-steps.T[::-1], steps.T[::-1]])

        [boxes], (samples, classes, cells) = targets, logits.shape
        bins = np.arange(sides.shape[1] // 4, dtype=FLOAT32)[:, None]
        log_shares = sides.reshape((samples, 4, len(bins), cells)).log_softmax(2)
        found = (log_shares.exp() * bins).sum(2) * steps + centres
        kinds = boxes[..., :1].equal(np.arange(classes, dtype=FLOAT32)).astype(FLOAT32)
        corners = boxes @ (np.eye(5)[:, [2, 1, 4, 3]] * np.tile(grids[0, ::-1], 2))
        is_assigned, alignment = _assign(
            corners, kinds, found.stop_gradient(), logits.stop_gradient(), centres
        )

        wanted = corners.transpose((0, 2, 1)) @ is_assigned
        by_class, class_weights = kinds.transpose((0, 2, 1)), self._class_weights[:, None]
        labels = by_class @ alignment
        # Each box weighs alike. Else the loss would rise as the boxes, and with them the soft labels, get better.
        shares = alignment * (_BOX_WEIGHT / alignment.sum(-1, keepdims=True).clip(_TINY))
        weights = (shares * (kinds @ class_weights)).sum(1)
        emphasis = 1 + (by_class * (class_weights - 1)) @ is_assigned
        distances = ((wanted - centres) / steps).clip(0, len(bins) - 1)
        nearest_bins = (1 - abs(distances[:, :, None] - bins)).clip(0)
        return [
            (1 - _complete_iou(found, wanted)) * weights * _BOX_GAIN,
            ((logits.softplus() - logits * labels) * emphasis).sum(1) * _CLASS_GAIN,
            (log_shares * nearest_bins).sum((1, 2)) * weights * (-_DFL_GAIN / 4),
        ]


def _joined(maps: Sequence[Value]) -> Value:
    first, *rest = (y.reshape((*y.shape[:2], -1)) for y in maps)
    return first.apply(Concat(2), *rest) if rest else first


def _iou(a: Sequence[Value], b: Sequence[Value]) -> Value:
    width, height = ((a[at + 2].minimum(b[at + 2]) - a[at].maximum(b[at])).clip(0) for at in (0, 1))
    area_a, area_b = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
    shared = width * height
    return shared / (area_a + (area_b + _TINY) - shared)


def _assign(corners: Value, kinds: Value, found: Value, logits: Value, centres: Array) -> tuple[Value, Value]:
    """Returns two of [samples, boxes, cells]: ones where the cell stands for the box, and there its soft label."""
    box = [corners[..., at : at + 1] for at in range(4)]
    iou = _iou(box, [found[:, at : at + 1] for at in range(4)])
    # A box smaller than a cell may hold no centre, and takes the nearest.
    is_across, is_down = (
        (abs((box[at] + box[at + 2]) / 2 - centres[at]) <= (box[at + 2] - box[at]).clip(1) / 2).astype(
            FLOAT32
        )
        for at in (0, 1)
    )
    # The root of the alignment ranks alike, and does not underflow. Padding has no class, and so no score.
    fit = (kinds @ ((-logits).softplus() * (-_SCORE_POWER / _IOU_POWER)).exp()) * iou * is_across * is_down
    least = fit.max(-1, keepdims=True)
    for _ in range(_CELLS - 1):
        least = (fit * (fit < least).astype(FLOAT32)).max(-1, keepdims=True)
    # A cell that several boxes want goes to the one that it overlaps most, or of twins to the later.
    order = 1 + 4 * _TINY * np.arange(corners.shape[1], dtype=FLOAT32)[:, None]
    claims = (fit >= least.clip(_TINY)).astype(FLOAT32) * iou * order
    is_assigned = (claims >= claims.max(1, keepdims=True).clip(_TINY)).astype(FLOAT32)
    fit = fit * is_assigned
    alignment = (fit / fit.max(-1, keepdims=True).clip(_TINY)) ** _IOU_POWER
    return is_assigned, alignment * (iou * is_assigned).max(-1, keepdims=True)


def _complete_iou(found: Value, wanted: Value) -> Value:
    """Lessens the IoU by the distance of the centres, and by the difference in shape."""
    a, b = ([each[:, at] for at in range(4)] for each in (found, wanted))
    iou, span = _iou(a, b), found[:, 2:].maximum(wanted[:, 2:]) - found[:, :2].minimum(wanted[:, :2])
    apart = (found[:, :2] + found[:, 2:] - wanted[:, :2] - wanted[:, 2:]) / 2
    angle_a, angle_b = ((x[2] - x[0]).apply(Atan2(), x[3] - x[1] + _TINY) for x in (a, b))
    shape = (angle_a - angle_b) * (angle_a - angle_b) * (4 / pi**2)
    trade_off = (shape / (1 + _TINY - iou + shape)).stop_gradient()
    return iou - (apart * apart).sum(1) / ((span * span).sum(1) + _TINY) - trade_off * shape
