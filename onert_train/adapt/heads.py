"""Gives a model other classes: a fresh head, a wider one, or a first one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import sqrt
from numbers import Integral
from typing import Any

import numpy as np

from onert_train.adapt.anchor_heads import set_anchor_classes, stated_decoding
from onert_train.adapt.grid_heads import find_grid_head, set_grid_classes
from onert_train.adapt.head_search import (
    Head,
    NoHeadError,
    channel_axis,
    find_head,
    old_weights,
    set_size,
    set_weights,
)
from onert_train.backends.reference import evaluate
from onert_train.compiler.training.weights import find_weights
from onert_train.data.naming import ClassIndex
from onert_train.formats.exporting.editor import FileEditor, Pooling, Role
from onert_train.formats.tflite.editor import TfliteEditor
from onert_train.formats.tflite.reader import TfliteSource
from onert_train.formats.tflite.writer import GraphSource
from onert_train.ir import FLOAT32, Array, Graph, TensorType
from onert_train.ir.arguments import whole_number
from onert_train.ir.errors import FileError, OptionError, UnsupportedError
from onert_train.model.metadata import class_names
from onert_train.model.model import Changes, FileInfo, Model, require_model
from onert_train.ops.detection import post_process

_SHAPE_SLOTS = {Role.SIZED_LAYER: 0, Role.RESHAPE: 1, Role.RESIZE: 3}
# Wide enough for a sure softmax, since the range of an integer output cannot follow the training.
_LOGITS = np.array(-16, FLOAT32), np.array(16, FLOAT32)
# How far a new class's logit starts below the old ones' mean, so that rounding cannot make it win.
_MARGIN = 1.0
_MIX_CONCENTRATION = 100.0  # A new class starts within about a tenth of the mean of the old ones.


def replace_head(
    model: Model,
    classes: int | Sequence[str],
    *,
    output: str | int | None = None,
    seed: int = 0,
    multi_label: bool = False,
) -> Model:
    """Returns the model with fresh weights in its last layer, for a number of classes or for these names.

    An SSD or YOLO detector gets them in every branch, and keeps what it knows of a class whose name stays.
    With `multi_label`, a softmax becomes a sigmoid for each class.
    """
    (count, names), random = _classes(classes), np.random.default_rng(whole_number("seed", seed, 0))
    if output is None and _is_detector(model):
        new = _with_detector_classes(model, names, count, random)
        return _with_call(model, new, replace_head, classes=count, output=output)
    editor, operand = _open(model, output)
    head = find_head(editor, operand)
    if multi_label and "softmax" in (head.activation or ""):
        if not (found := [x for x in editor.nodes if x.role is Role.SOFTMAX and x.output in head.axes]):
            raise NoHeadError("its softmax is no single operator, so it cannot become a sigmoid")
        for node in found:
            editor.use_sigmoid(node.position)
    if multi_label:
        head = head._replace(activation=None)  # Nor does one sigmoid become a softmax.
    if count == 1 and head.activation == "softmax":
        raise OptionError("a softmax over one class is always 1. Give at least two classes")
    rows = _glorot(random, count, head.features)
    for node in editor.nodes:
        if node.output in head.logits:
            editor.set_range(node.position, *_LOGITS)
    added = set_weights(editor, head, rows, [np.zeros(count, FLOAT32) for _ in head.biases], kept=0)
    new = _resized(model, editor, head, count, added).with_classes(names)
    more = {"multi_label": True} if multi_label else {}
    return _with_call(model, new, replace_head, classes=count, output=output, **more)


def add_classes(
    model: Model, classes: int | Sequence[str], *, output: str | int | None = None, seed: int = 0
) -> Model:
    """Returns the model with more classes, after its own. It predicts what it did until it is trained."""
    (count, names), random = _classes(classes), np.random.default_rng(whole_number("seed", seed, 0))
    if output is None and _is_detector(model):
        if not (model.classes and names) or set(names) & set(model.classes):
            raise OptionError("name the detector's classes with `with_classes`, and give only new names here")
        return replace_head(model, [*model.classes, *names], seed=seed)
    editor, operand = _open(model, output)
    head = find_head(editor, operand)
    rows, biases = old_weights(editor, head)
    old_names = model.classes
    if head.units == 1:
        if head.activation != "sigmoid":
            raise UnsupportedError(
                "the model's head has one unit and no sigmoid, so it has no classes to keep. Use ot.replace_head"
            )
        # sigmoid(z) is softmax([0, z])[1].
        rows, *biases = (np.concatenate([np.zeros_like(x), x]) for x in (rows, *biases))
        old_names = (f"not {old_names[0]}", *old_names) if len(old_names) == 1 else old_names
    old = len(rows)
    TensorType(FLOAT32, (old + count, max(old, head.features))).check()
    if len(old_names) != old:
        old_names = tuple(map(str, range(old)))
    for name in set(names) & set(old_names):
        raise OptionError(f"the model has a class named {name!r} already. Give only the new classes")
    # A weighted mean of the old logits never exceeds the greatest of them.
    mix = random.dirichlet(np.full(old, _MIX_CONCENTRATION), count).astype(FLOAT32)
    rows = np.concatenate([rows, mix @ rows])
    biases = [np.concatenate([bias, mix @ bias - _MARGIN / len(biases)]) for bias in biases]
    added = set_weights(editor, head, rows, biases, kept=old)
    taken = set(old_names)
    numbers = [str(number) for number in range(old, 2 * old + count) if str(number) not in taken]
    new = _resized(model, editor, head, old + count, added).with_classes(
        [*old_names, *(names or numbers[:count])]
    )
    return _with_call(model, new, add_classes, classes=count, output=output)


def add_head(
    model: Model,
    classes: int | Sequence[str],
    *,
    pool: str = "mean",
    mask: str | None = None,
    output: str | int | None = None,
    seed: int = 0,
) -> Model:
    """Returns the model with pooling and a dense layer behind its output. Their logits are its file's only output.

    `pool` is "mean" or "first". `mask` names an input, with ones where the mean counts a position.
    """
    (count, names), random = _classes(classes), np.random.default_rng(whole_number("seed", seed, 0))
    editor, features = _open(model, output)
    pooling = _pooling(editor.graph, features, pool, mask)
    kernel = _glorot(random, count, editor.graph.operands[features].type.shape[pooling.channel])
    added = editor.append_head(features, pooling, kernel, np.zeros(count, FLOAT32))
    new = finished(model, editor, added, None).with_classes(names)
    return _with_call(model, new, add_head, classes=count, pool=pool, mask=mask, output=output)


def repeat_calls(model: Model, calls: Sequence[Mapping[str, Any]]) -> Model:
    """Returns the model with the head that another's `head_calls` made, and fresh weights in it."""
    functions: dict[str, Callable[..., Model]] = {
        f.__name__: f for f in (replace_head, add_classes, add_head)
    }
    for call in calls:
        for outputs in call["with_outputs"][len(model.changes.redirections) :]:
            model = model.with_outputs(outputs)
        model = functions[call["function"]](model, **call["arguments"])
    return model


def _with_call(old: Model, new: Model, function: Callable[..., Model], **arguments: object) -> Model:
    outputs = list(map(list, old.changes.redirections))
    call = {"with_outputs": outputs, "function": function.__name__, "arguments": arguments}
    return replace(new, changes=new.changes._replace(head_calls=(*old.changes.head_calls, call)))


def _classes(given: int | Sequence[str]) -> tuple[int, tuple[str, ...]]:
    is_count = isinstance(given, Integral) and not isinstance(given, bool)
    names = class_names(given) if not is_count and hasattr(given, "__iter__") else ()
    count = int(given) if is_count and isinstance(given, Integral) else len(names)
    if count < 1:
        raise OptionError(f"classes must be a number of at least 1, or a list of names, not {given!r}")
    return count, names


def _glorot(random: np.random.Generator, units: int, inputs: int) -> Array:
    TensorType(FLOAT32, (units, inputs)).check()
    return (random.random((units, inputs), np.float32) * 2 - 1) * np.float32(sqrt(6 / (units + inputs)))


def editor_of(model: Model) -> FileEditor[Any]:
    if require_model(model).is_adapted:
        raise UnsupportedError("the model has adapters. Change its head first, and then add them")
    if isinstance(source := model.whole_source, GraphSource):
        source = source.as_file(evaluate)
    if isinstance(source, TfliteSource):
        return TfliteEditor(source, model.traced_shapes)
    from onert_train.formats.onnx.editor import OnnxEditor
    from onert_train.formats.onnx.reader import OnnxSource

    if not isinstance(source, OnnxSource):
        raise UnsupportedError(
            f"{model.name} is not a single file, so it cannot be changed. Load one model's own file"
        )
    return OnnxEditor(source, model.traced_shapes)


def _open(model: Model, output: str | int | None) -> tuple[FileEditor[Any], int]:
    """Returns an editor of the model's file, and the operand that is the chosen output there."""
    editor = editor_of(model)
    graph = (_view(model, editor) if output is None else _view(model, editor).with_outputs([output])).graph
    if len(graph.outputs) > 1:
        names = ", ".join(repr(graph.operands[each].name) for each in graph.outputs)
        raise OptionError(f"the model has the outputs {names}. Choose one with `output`")
    return editor, graph.outputs[0]


def _view(model: Model, editor: FileEditor[Any]) -> Model:
    """Returns the editor's graph with the outputs that the model has."""
    view = replace(model, graph=editor.graph, file=FileInfo())
    for outputs in model.changes.redirections:
        view = view.with_outputs(outputs)
    return view


def _is_detector(model: Model) -> bool:
    graph = require_model(model).graph
    return bool(post_process(graph.pruned()) or stated_decoding(model) or find_grid_head(graph))


def _with_detector_classes(
    model: Model, names: Sequence[str], count: int, random: np.random.Generator
) -> Model:
    editor, index, old = editor_of(model), ClassIndex(model.classes), model.classes
    # By position first, since published models repeat names.
    kept = [at if old[at : at + 1] == (x,) else index.find(x, "the new head") for at, x in enumerate(names)]
    graph, kept = editor.graph, kept or [-1] * count
    if head := find_grid_head(graph):
        new = finished(model, editor, set_grid_classes(editor, head, kept, random), [0])
        if not (head := find_grid_head(new.graph)) or head.classes != count:
            raise NoHeadError("what follows its last layers does not fit the new classes")
        return new.with_classes(names)
    if decoding := stated_decoding(model):
        scores, outputs = graph.outputs[decoding.outputs[1]], [decoding.outputs[1]]
    else:
        last = post_process(graph)
        assert last
        scores, outputs = (
            last.inputs[1],
            [graph.outputs.index(x) for x in last.outputs[1:3] if x in graph.outputs],
        )
    added = set_anchor_classes(editor, scores, kept, random)
    return finished(model, editor, added, outputs).with_classes(names)


def _resized(model: Model, editor: FileEditor[Any], head: Head, count: int, added: Sequence[str]) -> Model:
    """Carries the new number of classes through all that follows the head."""
    graph, needs_softmax = editor.graph, head.units == 1 < count and head.activation == "sigmoid"
    swaps = 0
    for node in editor.nodes:
        if node.output is None or (axis := head.axes.get(node.output)) is None:
            continue
        editor.resize(node.position, axis, count)
        if (slot := _SHAPE_SLOTS.get(node.role, len(node.inputs))) < len(node.inputs):
            set_size(editor, node, slot, axis, count)
        # Classes that exclude each other would get a sigmoid each, which is right only for tags.
        if needs_softmax and node.role is Role.SIGMOID and axis == graph.operands[node.output].type.rank - 1:
            editor.use_softmax(node.position)
            swaps += 1
    # Maps with their channels first keep a sigmoid for each class.
    is_map = any(head.axes.get(x) == 1 and graph.operands[x].type.rank == 4 for x in graph.outputs)
    if needs_softmax and swaps != 1 and not is_map:
        raise NoHeadError("its sigmoid of one unit cannot become a softmax along the last axis")
    new = finished(model, editor, added, [at for at, each in enumerate(graph.outputs) if each in head.axes])
    for before, after in zip(graph.outputs, new.graph.types(new.graph.outputs), strict=True):
        shape = graph.operands[before].type.shape
        expected = tuple(count if at == head.axes.get(before) else size for at, size in enumerate(shape))
        if after.shape != expected:
            raise NoHeadError(f"with {count} classes, its output of shape {list(shape)} would be {after}")
    if not model.changes.redirections:
        return new
    return new.with_outputs([output_reference(graph, each) for each in _view(model, editor).graph.outputs])


def output_reference(graph: Graph, operand: int) -> str | int:
    """Returns how `with_outputs` finds the operand again. ONNX nodes may have moved, but their names are unique."""
    if operand in graph.outputs:
        return graph.outputs.index(operand)
    name, maker = graph.operands[operand].name, graph.definition(operand)
    is_unique = name and sum(each.name == name for each in graph.operands) == 1
    return name if is_unique or maker is None else f"op:{maker.origin.position}"


def finished(model: Model, editor: FileEditor[Any], added: Sequence[str], outputs: list[int] | None) -> Model:
    """Reads the changed file. `outputs` have new classes; None says that all were replaced by one."""
    try:
        new = editor.finish()
    except FileError as error:
        if (cause := error.__context__) is None or isinstance(cause, OSError):
            raise
        raise NoHeadError(f"what follows its last layer does not fit the new classes ({cause})") from None
    graph = new.graph_at(model.traced_shapes)
    weights = {weight.name for weight in find_weights(graph)}
    old, renewed = model.file.convention, [0] if outputs is None else outputs
    assert old is not None
    assert new.file.convention is not None
    convention = replace(
        old,
        graph=new.file.convention.graph,
        output=renewed[0] if renewed else None,
        new_heads=frozenset([0] if outputs is None else [*old.new_heads, *outputs]),
        has_new_outputs=old.has_new_outputs or outputs is None,
    )
    return replace(
        new,
        name=model.name,
        graph=graph,
        preprocessing=model.preprocessing,
        file=model.file._replace(convention=convention),
        changes=Changes(added=tuple(name for name in added if name in weights)),
    )


def _pooling(graph: Graph, features: int, pool: str, mask: str | None) -> Pooling:
    type = graph.operands[features].type
    if pool not in ("mean", "first"):
        raise OptionError(f"pool must be 'mean' or 'first', not {pool!r}")
    is_activation = features in graph.downstream(graph.inputs)
    if not (is_activation and type.is_float) or type.rank < 2 or type.is_dynamic:
        raise UnsupportedError(
            f"a head needs floats that come from the inputs, with a batch axis, but the output is {type}. "
            "Name another tensor with `output`; `onert-train inspect` lists the operators"
        )
    channel = channel_axis(graph, features)
    axes = tuple(axis for axis in range(1, type.rank) if axis != channel)
    if pool == "first" and (len(axes) != 1 or mask is not None):
        raise OptionError(
            f"pool='first' needs a sequence and no mask, but the output is {type}. Use pool='mean'"
        )
    if mask is None:
        return Pooling(axes, pool == "first", channel=channel)
    names = [graph.operands[each].name for each in graph.inputs]
    if mask not in names:
        raise OptionError(
            f"the model has no input {mask!r}. Choose the mask from {', '.join(map(repr, names))}"
        )
    given = graph.types(graph.inputs)[names.index(mask)]
    wanted = type.shape[:channel] + type.shape[channel + 1 :]
    if not axes or given.shape != wanted:
        raise OptionError(
            f"the mask {mask!r} is {given}, which does not mark the positions of the output, {type}. "
            "Name another input, or none"
        )
    return Pooling(axes, mask=names.index(mask), channel=channel)
