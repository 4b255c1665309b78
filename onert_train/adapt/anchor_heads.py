"""Gives an SSD detector other classes: in each branch that scores anchors, and in all that joins the branches."""

from __future__ import annotations

from collections.abc import Sequence
from math import log
from typing import Any

import numpy as np

from onert_train.adapt.head_search import Head, find_biases, old_weights, set_size, set_weights
from onert_train.formats.exporting.editor import FileEditor, FileOperator, Role
from onert_train.formats.tflite.editor import TfliteEditor
from onert_train.formats.tflite.metadata.convention import TFLiteMetadata
from onert_train.formats.tflite.metadata.detector import Decoding
from onert_train.ir import FLOAT32
from onert_train.ir.errors import UnsupportedError
from onert_train.model.model import Model
from onert_train.ops.detection import DetectionPostProcess, post_process
from onert_train.ops.elementwise import Elementwise, Sigmoid
from onert_train.ops.movement import Concat, Copy, Reshape
from onert_train.ops.reduction import Softmax

# A new class starts as rare, or the many empty anchors would swamp the first steps (Lin et al., 2017).
_PRIOR = 0.01
_SPREAD = 0.005  # Of a new kernel's values.
_LOGITS = np.array(-12, FLOAT32), np.array(8, FLOAT32)


def stated_decoding(model: Model) -> Decoding | None:
    """Returns the decoding in a model's metadata, if the model still has the outputs that it is for."""
    convention = model.file.convention
    is_whole = not model.changes.redirections
    return convention.decoding if is_whole and isinstance(convention, TFLiteMetadata) else None


def set_anchor_classes(
    editor: FileEditor[Any], scores: int, kept: Sequence[int], random: np.random.Generator
) -> list[str]:
    """Makes a class for each of `kept`: the old one of that number, or for -1 a new one. Returns the weights' names."""
    assert isinstance(editor, TfliteEditor)
    graph, added = editor.graph, []
    width, background = graph.operands[scores].type.shape[-1], 0
    if (last := post_process(graph)) and isinstance(last.op, DetectionPostProcess):
        editor.set_custom_options(last.origin.position, num_classes=len(kept))
        background = width - last.op.classes
    columns = [0] * background + [None if at < 0 else at + background for at in kept]
    nodes = _scoring(editor, scores, width)
    steps = [each for each in graph.operations if each.origin.position in nodes]
    squashed = graph.downstream([x.outputs[0] for x in steps if isinstance(x.op, Sigmoid | Softmax)])
    is_softmax = bool(background) and any(isinstance(each.op, Softmax) for each in steps)
    for node in nodes.values():
        assert node.output is not None
        *others, size = graph.operands[node.output].type.shape
        editor.resize(node.position, len(others), size // width * len(columns))
        if node.role is Role.RESHAPE and len(node.inputs) > 1:
            set_size(editor, node, 1, len(others), size // width * len(columns))
        if node.output not in squashed:
            editor.set_range(node.position, *_LOGITS)
        if node.role is Role.LAYER:
            added += set_branch(editor, node, width, columns, is_softmax, random)
    return added


def _scoring(editor: FileEditor[Any], scores: int, width: int) -> dict[int, FileOperator]:
    """Returns, by position, the last layers of the scores and all that follows them."""
    graph, found = editor.graph, {}
    waiting = {max((node.position for node in editor.nodes if node.output == scores), default=None)}
    for node in (node for node in reversed(editor.nodes) if node.position in waiting):
        steps = [each for each in graph.operations if each.origin.position == node.position]
        keeps_order = all(isinstance(x.op, Reshape | Concat | Copy | Elementwise | Softmax) for x in steps)
        is_layer = node.role is Role.LAYER and node.is_constant[1]
        shape = () if node.output is None else graph.operands[node.output].type.shape
        if not (is_layer or keeps_order) or not shape or shape[-1] % width:
            raise UnsupportedError(
                f"the detector's classes cannot be changed, since operator {node.position} does not keep each "
                "anchor's scores together. It can still be tuned on the classes that it has"
            )
        waiting.update(() if is_layer else node.feeders)
        found[node.position] = node
    return dict(sorted(found.items()))


def _head(editor: FileEditor[Any], layer: FileOperator) -> Head:
    assert layer.inputs[1] is not None
    kernel = editor.graph.operands[layer.inputs[1]].type
    readers = [x.output for x in editor.nodes if layer.position in x.feeders and x.output is not None]
    axes: dict[int, int | None] = {x: editor.graph.operands[x].type.rank - 1 for x in readers}
    head = Head(layer, kernel.size // kernel.shape[0], kernel.shape[0], 0, [], axes, set(readers), None)
    return head._replace(biases=find_biases(editor, head))


def set_branch(
    editor: FileEditor[Any],
    layer: FileOperator,
    width: int,
    columns: Sequence[int | None],
    is_softmax: bool,
    random: np.random.Generator,
) -> list[str]:
    """Rewrites a layer that has `width` units for each anchor of a cell."""
    head = _head(editor, layer)
    kernel, biases = old_weights(editor, head)
    is_new = np.array([at is None for at in columns])
    kernel, *biases = (
        x.reshape(-1, width, *x.shape[1:])[:, [at or 0 for at in columns]] for x in (kernel, *biases)
    )
    if not is_softmax:  # A softmax measures each class against the background, so there it starts from that.
        for each in (kernel, *biases):
            each[:, is_new] = 0
    kernel[:, is_new] += random.normal(0, _SPREAD, kernel[:, is_new].shape)
    biases[0][:, is_new] += log(_PRIOR)
    return set_weights(editor, head, kernel.reshape(-1, head.features), [x.ravel() for x in biases], kept=0)
