"""What turns an SSD detector's scores for each anchor into a short list of boxes."""

from __future__ import annotations

from dataclasses import dataclass

from onert_train.ir import FLOAT32, Graph, Op, Operation, TensorType
from onert_train.ir.errors import ShapeError


@dataclass(frozen=True)
class DetectionPostProcess(Op):
    """Decodes boxes against anchors and suppresses overlaps. Gives boxes, classes, scores and their count.

    Offsets and anchors are (centre y, centre x, height, width). The scores may start with a background column.
    """

    classes: int
    scales: tuple[float, ...]  # What each offset has been multiplied by.
    least_score: float
    most_iou: float
    most_boxes: int
    classes_per_box: int = 1
    # If set, each class is suppressed on its own, down to so many boxes. Otherwise a box has its best score.
    most_per_class: int | None = None

    def infer(self, offsets: TensorType, scores: TensorType, anchors: TensorType) -> tuple[TensorType, ...]:
        if anchors.shape[1:] != (4,) or any(
            x.rank != 3 or x.shape[:2] != (1, anchors.shape[0]) for x in (offsets, scores)
        ):
            raise ShapeError(f"the offsets {offsets} and scores {scores} do not fit the anchors {anchors}")
        if offsets.shape[2] < 4 or scores.shape[2] - self.classes not in (0, 1):
            raise ShapeError(f"{offsets} and {scores} are not the boxes and scores of {self.classes} classes")
        if min(self.classes, self.most_boxes, self.classes_per_box) < 1:
            raise ShapeError("the numbers of classes and detections must be positive")
        rows = self.most_boxes * self.classes_per_box
        return tuple(TensorType(FLOAT32, shape) for shape in ((1, rows, 4), (1, rows), (1, rows), (1,)))

    def classes_of(self, output: int) -> int:
        return self.classes if output == 1 else 0


def post_process(graph: Graph) -> Operation | None:
    """Finds the graph's only `DetectionPostProcess`."""
    found = [each for each in graph.operations if isinstance(each.op, DetectionPostProcess)]
    return found[0] if len(found) == 1 else None
