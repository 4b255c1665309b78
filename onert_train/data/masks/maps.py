"""Finds where a model scores the classes of each pixel."""

from __future__ import annotations

from typing import NamedTuple

from onert_train.data.view import ImageLayout
from onert_train.model.model import Model
from onert_train.ops.outputs import describe_output
from onert_train.ops.window import Sliding

_ASPECT_SLACK = 1.3  # Strides round the two sides differently.


class ScoreMap(NamedTuple):
    output: int  # The position of the output that it is, or lies behind.
    tensor: str | int  # As `Model.with_outputs` takes it.
    layout: ImageLayout
    is_decided: bool  # Whether the output holds class numbers instead.

    @property
    def classes(self) -> int:
        """Counts one channel as two classes."""
        return max(self.layout.channels, 2)

    @staticmethod
    def of(model: Model) -> ScoreMap | None:
        """Returns that of the first output that has one. Any further ones are auxiliary."""
        graph = model.graph
        inputs = graph.types(graph.inputs)
        if len(inputs) != 1 or inputs[0].rank != 4 or not (image := ImageLayout.of(inputs[0].shape[1:])):
            return None
        for at, output in enumerate(graph.outputs):
            operand, is_decided = _scores_behind(model, output)
            if operand is None:
                continue
            shape = graph.operands[operand].type.shape[1:]
            is_first = describe_output(graph, operand).class_axis == -3
            height, width, channels = (*shape[1:], shape[0]) if is_first else shape
            aspect = height * image.width / max(width * image.height, 1)
            if min(height, width) >= min(2, *image[:2]) and 1 / _ASPECT_SLACK < aspect < _ASPECT_SLACK:
                maker = graph.definition(operand)
                name = graph.operands[operand].name or f"op:{maker and maker.origin.position}"
                return ScoreMap(
                    at,
                    at if operand == output else name,
                    ImageLayout(height, width, channels, is_first),
                    is_decided,
                )
        return None


def _scores_behind(model: Model, operand: int) -> tuple[int | None, bool]:
    """Walks back to the last convolution. Returns the last map of floats that no ArgMax or threshold precedes.

    It also tells whether one follows.
    """
    graph, found, is_decided = model.graph, None, False
    varying = graph.downstream(graph.inputs)
    while operand in varying and (maker := graph.definition(operand)):
        type = graph.operands[operand].type
        if not type.is_float:
            found, is_decided = None, True
        elif found is None and type.rank == 4:
            found = operand
        if isinstance(maker.op, Sliding) and "kernel" in maker.op.weight_kinds.values():
            return found, is_decided
        operand = next((x for x in maker.inputs if x in varying), -1)
        if (
            found is None
            and type.is_float
            and operand in varying
            and graph.operands[operand].type.size != type.size
        ):
            break  # A classifier pools its last map, and a detector joins several.
    return None, False
