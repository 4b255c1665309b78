"""SSD detectors (Liu et al., 2016), such as SSD MobileNet and EfficientDet-Lite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np

from onert_train.adapt.anchor_heads import stated_decoding
from onert_train.adapt.heads import replace_head
from onert_train.backends.reference import evaluate
from onert_train.formats.tflite.metadata.detector import Decoding
from onert_train.ir import FLOAT32, Array, Graph
from onert_train.losses import Loss, Output, OutputSpec, Target, Term
from onert_train.model.model import Model
from onert_train.ops.detection import DetectionPostProcess, post_process
from onert_train.ops.movement import Concat
from onert_train.ops.value import Value
from onert_train.tasks.detect.family import Detector

_MATCH = 0.5  # The IoU from which an anchor stands for a box...
_NEAR_BEST = 0.8  # ...or this share of the box's best, so that small and thin boxes have anchors too.
_ANCHORS_PER_BOX = 4  # What each box weighs, however many anchors it has.
_TINY = 1e-6


class Ssd(Detector):
    name = "SSD"

    def __init__(self, decoding: Decoding, outputs: Sequence[str | int], order: Sequence[int] = ()) -> None:
        """`order` has the positions of the post-processing's four results, if the file has that."""
        self._op, self._anchors, _, self._needs_sigmoid = decoding
        self.classes, self.outputs, self._order = self._op.classes, outputs, order or decoding.outputs

    @classmethod
    def of(cls, model: Model) -> Self | None:
        if decoding := stated_decoding(model):
            return cls(decoding, decoding.outputs)
        graph = model.graph
        if (last := post_process(graph)) is None or not set(last.outputs) <= set(graph.outputs):
            return None
        if last.inputs[2] in graph.downstream(graph.inputs):
            return None
        assert isinstance(last.op, DetectionPostProcess)
        return cls(
            Decoding(last.op, _constant(graph, last.inputs[2]), (0, 1), needs_sigmoid=False),
            [f"op:{maker.origin.position}" for maker in map(graph.definition, last.inputs[:2]) if maker],
            [graph.outputs.index(each) for each in last.outputs],
        )

    def with_classes(self, model: Model, names: Sequence[str], seed: int) -> Model:
        return replace_head(model, names, seed=seed)

    def loss(self, class_weights: Array, most: int) -> Loss:
        return MultiBox(self._anchors, self._op.scales, class_weights, most)

    def detect(self, outputs: Sequence[Array]) -> Array:
        offsets, scores = (y[None] for y in outputs)
        scores = (1 + np.tanh(scores / 2)) / 2 if self._needs_sigmoid else scores
        return self._rows(*(y[0] for y in evaluate(self._op, [offsets, scores, self._anchors])))

    def listed(self, outputs: Sequence[Array]) -> Array:
        ordered = [outputs[at] for at in self._order]
        return self.detect(ordered) if len(ordered) == len(self.outputs) else self._rows(*ordered)

    def _rows(self, boxes: Array, classes: Array, scores: Array, count: Array) -> Array:
        each = min(self._op.classes_per_box, self.classes) if self._op.most_per_class is None else 1
        return np.column_stack([classes, boxes, scores])[: each * int(count.item())]


def _constant(graph: Graph, operand: int) -> Array:
    maker = graph.definition(operand)
    if maker is None:
        return np.asarray(graph.operands[operand].data)
    return evaluate(maker.op, [_constant(graph, x) for x in maker.inputs])[maker.outputs.index(operand)]


def _count_boxes(boxes: Array) -> float:
    return _ANCHORS_PER_BOX * float(np.count_nonzero(boxes[..., 0] >= 0))


class MultiBox(Loss):
    """A smooth L1 loss on the offsets of the anchors that match a box, and a cross-entropy on all anchors' scores.

    An empty anchor counts by the square of its score, which leaves the hard negatives without a sort.
    """

    terms = (Term("box", _count_boxes), Term("class", _count_boxes))
    relates_samples = False

    def __init__(self, anchors: Array, scales: Sequence[float], class_weights: Array, most: int) -> None:
        self._anchors, self._scales, self._most = anchors, np.array(scales, FLOAT32), most
        self._class_weights = class_weights.astype(FLOAT32)

    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        return [Target("boxes", (self._most, 5))]

    def emit(
        self, outputs: Sequence[Output], targets: Sequence[Value], inputs: Sequence[Value]
    ) -> Sequence[Value]:
        (offsets, scores), [boxes], classes = outputs, targets, len(self._class_weights)
        matches = self._matches(boxes)
        of_anchors = matches.transpose((0, 2, 1))
        kinds = boxes[..., :1].equal(np.arange(classes, dtype=FLOAT32)).astype(FLOAT32)
        shares = _ANCHORS_PER_BOX / matches.sum(-1, keepdims=True).maximum(1)
        weights = of_anchors @ (shares * (kinds @ self._class_weights[:, None]))

        error = abs(offsets.value[..., :4] - self._encoded(of_anchors @ boxes[..., 1:]))
        near = error.minimum(1)
        box_loss = (near * (error - near / 2)).sum(-1, keepdims=True) * weights

        wanted = of_anchors @ kinds
        logits = scores.value if scores.logits is None else scores.logits
        if scores.spec.activation == "softmax" and scores.spec.classes > classes:
            surprise = -logits.log_softmax()
            hardness = (1 - (-surprise[..., :1]).exp()).stop_gradient()
            missed = (surprise[..., 1:] * wanted).sum(-1, keepdims=True)
            false = surprise[..., :1] * (1 - wanted.sum(-1, keepdims=True))
        else:
            logits = logits[..., -classes:]
            hardness = logits.sigmoid().stop_gradient()
            missed, false = (-logits).softplus() * wanted, logits.softplus() * (1 - wanted)
        return [box_loss, missed * weights + false * hardness * hardness]

    def _matches(self, boxes: Value) -> Value:
        """Returns [samples, boxes, anchors], with a one where the anchor stands for the box."""
        y, x, height, width = self._anchors.T
        top, left, bottom, right = (boxes[..., at : at + 1] for at in range(1, 5))
        shared = (bottom.minimum(y + height / 2) - top.maximum(y - height / 2)).maximum(0) * (
            right.minimum(x + width / 2) - left.maximum(x - width / 2)
        ).maximum(0)
        iou = shared / ((bottom - top) * (right - left) + height * width - shared).maximum(_TINY)
        needed = (iou.max(-1, keepdims=True) * _NEAR_BEST).clip(_TINY, _MATCH)
        # A slight preference for the later box settles ties.
        order = 1 + _TINY * np.arange(self._most, dtype=FLOAT32)[:, None]
        fit: Value = iou * ((boxes[..., :1] >= 0).astype(FLOAT32) * order / needed)
        return (fit >= fit.max(1, keepdims=True).maximum(1)).astype(FLOAT32)

    def _encoded(self, corners: Value) -> Value:
        """Returns the offsets that the post-processing would decode to these boxes."""
        low, high = corners[..., :2], corners[..., 2:]
        centres: Array = self._anchors[:, :2]
        sizes: Array = np.maximum(self._anchors[:, 2:], _TINY)
        shift, growth = ((low + high) / 2 - centres) / sizes, ((high - low).maximum(_TINY) / sizes).log()
        return shift.apply(Concat(2), growth) * self._scales
