"""Opens a model file."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import index
from pathlib import Path

from onert_train.backends.reference import evaluate
from onert_train.formats import read_model
from onert_train.ir import Shape, notes
from onert_train.ir.convention import disagreements, merged
from onert_train.ir.errors import FileError, OptionError
from onert_train.ir.model import Model
from onert_train.ir.types import fits, shown


def load(
    path: str | os.PathLike[str],
    *,
    signature: str | None = None,
    shapes: Sequence[Sequence[int]] | None = None,
) -> Model:
    """Reads a .tflite, .circle or .onnx file, or an nnpackage. Its weights are mapped, not copied.

    `signature` names the entry point of a file that has several; the default is the first.
    `shapes`, one for each input, are those at which a model with open sizes is described and its weights found.
    """
    model = replace(read_model(as_path(path), evaluate, signature), signature=signature)
    model = replace(model, files=tuple(Path(os.path.realpath(each)) for each in (path, *model.files)))
    if shapes is not None:
        model = replace(model, graph=model.graph_at(_input_shapes(model, shapes)))
    return _with_metadata(model, path)


def load_export(path: Path, like: Model) -> Model:
    """An export of `like`, with the same entry point, input shapes and outputs."""
    shapes = [type.shape for type in like.graph.types(like.graph.inputs)]
    model = load(path, signature=like.signature, shapes=shapes)
    for outputs in like.redirections:
        model = model.with_outputs(outputs)
    return model


def _with_metadata(model: Model, path: object) -> Model:
    """Adds the classes and the preprocessing. The model runs without them, so a fault there is only a warning."""
    saved = stated = notes.Notes()
    try:
        saved = notes.decoded(model.source.metadata(model.metadata_entry))
    except FileError as error:
        warnings.warn(f"the notes in {path} are ignored, since {error}", stacklevel=3)
    try:
        stated = model.convention.read() if model.convention else stated
    except FileError as error:
        warnings.warn(f"the metadata in {path} is ignored, since it cannot be read: {error}", stacklevel=3)
    if len(saved.classes) not in notes.class_counts(model.graph):  # Another tool changed the output.
        saved = saved._replace(classes=())
    for subject in disagreements(saved, stated):
        warnings.warn(
            f"{path} was tuned with other {subject} than its metadata gives applications. Those of the tuning are used",
            stacklevel=3,
        )
    classes, preprocessing = merged(saved, stated)
    return replace(model, classes=classes, preprocessing=preprocessing)


def _input_shapes(model: Model, given: Sequence[Sequence[int]]) -> list[Shape]:
    patterns = [type.shape for type in model.input_types]
    with suppress(TypeError):
        shapes = [tuple(map(index, shape)) for shape in given]
        is_concrete = all(size >= 0 for shape in shapes for size in shape)
        if is_concrete and len(shapes) == len(patterns) and all(map(fits, shapes, patterns)):
            return shapes
    raise OptionError(
        f"shapes must be [{', '.join(map(shown, patterns))}], with any size for ?, but is {given!r}"
    )


def as_path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise OptionError(f"expected the path of a file, but was given a {type(path).__name__}")
    return Path(path)


def require_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise OptionError(
            f"expected a model, but was given a {type(model).__name__}; open it with ot.load(path)"
        )
    return model
