"""Finds a YOLOv8-style head, and gives it other classes.

On each of several grids, one convolution scores the classes. Another gives, for each side of a cell's box, logits
over its distance in whole cells. What follows them only joins and decodes, to [1, 4 + classes, cells] or its transpose.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from onert_train.adapt.anchor_heads import set_branch
from onert_train.adapt.head_search import set_size
from onert_train.backends.reference import evaluate
from onert_train.data.view import ImageLayout
from onert_train.formats.exporting.editor import FileEditor, Role
from onert_train.ir import FLOAT32, Array, Graph, Operation
from onert_train.ir.errors import UnsupportedError
from onert_train.ops.convolution import Conv2D
from onert_train.ops.elementwise import Add, Elementwise
from onert_train.ops.movement import Concat, Copy, Reshape, Slice, Transpose
from onert_train.ops.reduction import Softmax
from onert_train.ops.rewriting import converts, walk_back

_FROM_CENTRE = np.array(
    [[0, 1, 0, 1], [1, 0, 1, 0], [0, -0.5, 0, 0.5], [-0.5, 0, 0.5, 0]]
)  # x, y, width, height.
_FROM_CORNERS = np.eye(4)[[1, 0, 3, 2]]
_TOLERANCE = 0.01  # Of the image's side: a quantized file rounds its cells' positions.


class Branch(NamedTuple):
    layer: Operation
    result: int  # With its bias, in the file's own layout.


class GridHead(NamedTuple):
    grids: Sequence[tuple[Branch, Branch]]  # Each one's box and class branch, the finest first.
    classes: int
    is_channels_first: bool
    # Takes the four numbers of a box in the file's output to (top, left, bottom, right) in fractions of the image.
    to_corners: Array = np.eye(4)


def cell_centres(height: int, width: int) -> Array:
    """Returns [cells, 2], as (y, x) in cells."""
    return (np.indices((height, width)).reshape(2, -1).T + 0.5).astype(FLOAT32)


def decode(logits: Array, cells: Array | slice = slice(None)) -> Array:
    """Turns a box branch's [height, width, 4 * bins] into (top, left, bottom, right) in fractions of the image."""
    height, width, _ = logits.shape
    sides = logits.reshape(height * width, 4, -1)[cells]
    weights = np.exp(sides - sides.max(axis=-1, keepdims=True))
    distances = (weights @ np.arange(sides.shape[-1], dtype=FLOAT32) / weights.sum(axis=-1))[:, [1, 0, 3, 2]]
    corners = np.tile(cell_centres(height, width)[cells], 2) + distances * (-1, -1, 1, 1)
    return np.asarray(corners / (height, width, height, width))


def find_grid_head(graph: Graph) -> GridHead | None:
    if len(graph.inputs) != 1 or len(graph.outputs) != 1:
        return None
    x, y = graph.types((*graph.inputs, *graph.outputs))
    if y.rank != 3 or (image := ImageLayout.of(x.shape[1:])) is None:
        return None
    grids: dict[tuple[int, ...], list[Branch]] = {}
    for layer in _last_layers(graph):
        grids.setdefault(graph.operands[layer.outputs[0]].type.shape[1:3], []).append(_branch(graph, layer))
    pairs, cells = [grids[size] for size in sorted(grids, reverse=True)], sum(map(prod, grids))
    if cells not in y.shape[1:] or any(len(pair) != 2 for pair in pairs):
        return None
    classes = prod(y.shape[1:]) // cells - 4

    def units(branch: Branch) -> int:
        return graph.operands[branch.layer.outputs[0]].type.shape[-1]

    maker = graph.definition(pairs[0][0].result) if pairs else None
    for step in (1, -1):  # With 64 classes, both branches have 64 units.
        ordered = [sorted(pair[::step], key=lambda branch: units(branch) == classes) for pair in pairs]
        sizes = {(units(box), units(scores)) for box, scores in ordered}
        if maker and len(sizes) == 1 and (size := sizes.pop())[0] % 4 == 0 and size[1] == classes:
            _, steps = walk_back(graph, pairs[0][0].result, lambda each: not isinstance(each.op, Conv2D))
            is_channels_first = any(isinstance(each.op, Transpose) for each in steps)
            head = GridHead([(box, scores) for box, scores in ordered], classes, is_channels_first)
            if (to_corners := _output_form(graph, head, image)) is not None:
                return head._replace(to_corners=to_corners)
    return None


def _last_layers(graph: Graph) -> list[Operation]:
    """Returns the convolutions nearest the output, but for the one that takes each distribution's mean."""
    activations, waiting, found = graph.downstream(graph.inputs), set(graph.outputs), []
    for operation in reversed(graph.operations):
        if waiting.isdisjoint(operation.outputs):
            continue
        before = graph.definition(walk_back(graph, operation.inputs[0])[0]) if operation.inputs else None
        if isinstance(operation.op, Conv2D) and not (before and isinstance(before.op, Softmax)):
            found.append(operation)
        else:
            waiting.update(activations.intersection(operation.inputs))
    return found[::-1]


def _branch(graph: Graph, layer: Operation) -> Branch:
    result = layer.outputs[0]
    while len(users := graph.users[result]) == 1:
        after = graph.operations[users[0]]
        if after.origin != layer.origin and not isinstance(after.op, Add):
            break
        result = after.outputs[0]
    return Branch(layer, result)


def _output_form(graph: Graph, head: GridHead, image: ImageLayout) -> Array | None:
    """Returns `to_corners`, if the file decodes made-up logits as we do. Exporters arrange that in many ways."""
    random, values, boxes, scores = np.random.default_rng(0), {}, [], []
    for pair in head.grids:
        box, score = (
            random.standard_normal(graph.operands[each.layer.outputs[0]].type.shape, FLOAT32) for each in pair
        )
        box *= 4
        for branch, logits in zip(pair, (box, score), strict=True):
            values[branch.result] = logits.transpose(0, 3, 1, 2) if head.is_channels_first else logits
            if values[branch.result].shape != graph.operands[branch.result].type.shape:
                return None
        boxes.append(decode(box[0]))
        scores.append(1 / (1 + np.exp(-score[0].reshape(-1, head.classes))))
    if (result := _run(graph, values)) is None:
        return None
    rows = result[0] if result.shape[-1] == 4 + head.classes else result[0].T
    if not np.allclose(rows[:, 4:], np.vstack(scores), atol=_TOLERANCE):
        return None
    units = np.eye(4), np.diag(1 / np.array([image.height, image.width] * 2))
    maps = (form @ unit for form in (_FROM_CENTRE, _FROM_CORNERS) for unit in units)
    return next(
        (x for x in maps if np.allclose(rows[:, :4] @ x, np.vstack(boxes), _TOLERANCE, _TOLERANCE)), None
    )


def _run(graph: Graph, given: Mapping[int, Array]) -> Array | None:
    """Computes the output from these operands alone, without rounding them."""
    values, activations = dict(given), graph.downstream(graph.inputs)
    needed, steps = set(graph.outputs), []
    for operation in reversed(graph.operations):
        if needed.intersection(operation.outputs) - given.keys():
            needed.update(operation.inputs)
            steps.append(operation)
    if not needed.isdisjoint(graph.inputs):
        return None
    for step in reversed(steps):
        inputs = [values[x] if x in values else np.asarray(graph.operands[x].data) for x in step.inputs]
        is_rounding = converts(step) and step.inputs[0] in activations
        kept = [inputs[0].astype(graph.operands[step.outputs[0]].type.dtype)] if is_rounding else None
        values.update(zip(step.outputs, kept or evaluate(step.op, inputs), strict=True))
    return values[graph.outputs[0]]


def set_grid_classes(
    editor: FileEditor[Any], head: GridHead, kept: Sequence[int], random: np.random.Generator
) -> list[str]:
    """Makes a class for each of `kept`: the old one of that number, or for -1 a new one. Returns the weights' names."""
    graph, more, added = editor.graph, len(kept) - head.classes, []
    # The operands that have an axis which ends in the classes.
    axes = {scores.layer.outputs[0]: 3 for _, scores in head.grids}
    parts: dict[int, tuple[int, list[range]]] = {}  # Of the file's operators that cut that axis.
    for operation in graph.operations:
        if (x := next((x for x in operation.inputs if x in axes), None)) is None:
            continue
        op, axis, result = operation.op, axes[x], operation.outputs[0]
        before, after = (each.shape for each in graph.types((x, result)))
        if isinstance(op, Slice) and after[axis] < before[axis]:
            part = op.ranges[axis]
            has_classes = part.stop == before[axis]
            resized = range(part.start, part.stop + more * has_classes)
            parts.setdefault(operation.origin.position, (axis, []))[1].append(resized)
            axes |= {result: axis} if has_classes else {}
        elif isinstance(op, Elementwise | Concat | Copy | Slice):
            axes[result] = axis
        elif isinstance(op, Transpose):
            axes[result] = op.order.index(axis)
        elif isinstance(op, Reshape) and (same := _same_axis(before, axis, after)):
            axes[result] = same
        else:
            raise UnsupportedError(
                f"the detector's classes cannot be changed, since {operation.origin} mixes them with other values. "
                "It can still be tuned on the classes that it has"
            )
    for node in editor.nodes:
        if node.position in parts:
            editor.set_parts(node.position, *parts[node.position])
        elif node.output in axes:
            size = graph.operands[node.output].type.shape[axis := axes[node.output]] + more
            editor.resize(node.position, axis, size)
            if node.role is Role.RESHAPE and len(node.inputs) > 1:
                set_size(editor, node, 1, axis, size)
    columns = [None if at < 0 else at for at in kept]
    for _, scores in head.grids:
        added += set_branch(
            editor, editor.nodes[scores.layer.origin.position], head.classes, columns, False, random
        )
    return added


def _same_axis(before: Sequence[int], axis: int, after: Sequence[int]) -> int | None:
    """Finds where a reshape leaves an axis. Axis 0 is the batch."""
    behind = prod(before[axis:])
    return next(
        (at for at in range(1, len(after)) if after[at] == before[axis] and prod(after[at:]) == behind), None
    )
