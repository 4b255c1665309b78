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
from onert_train.files.snapshots import map_file
from onert_train.formats.registry import is_zipped_package, read_file
from onert_train.ir import Shape
from onert_train.ir.errors import FileError, OptionError
from onert_train.ir.types import fits, shown
from onert_train.model.metadata import Metadata, class_counts, disagreements, merged
from onert_train.model.model import Model, as_path


def load(
    path: str | os.PathLike[str],
    *,
    signature: str | None = None,
    shapes: Sequence[Sequence[int]] | None = None,
    cache: bool = True,
) -> Model:
    """Reads a .tflite, .circle or .onnx file, or an nnpackage. Its weights are mapped, not copied.

    `signature` names the entry point of a file that has several; the default is the first.
    `shapes`, one for each input, are those at which a model with dynamic dimensions is described and its weights found.
    Without `cache`, an ONNX decoder starts from an empty KV cache, which is none of its inputs and outputs.
    """
    model = _read(as_path(path), signature, cache)
    paths = tuple(Path(os.path.realpath(each)) for each in (path, *model.file.paths))
    model = replace(model, file=model.file._replace(paths=paths, signature=signature))
    if shapes is not None:
        model = replace(model, graph=model.graph_at(_input_shapes(model, shapes)))
    return _with_metadata(model, path)


def load_export(path: Path, like: Model) -> Model:
    """Opens an export of `like`, with the same entry point, input shapes and outputs."""
    model = load(path, signature=like.file.signature, shapes=like.traced_shapes, cache=like.file.cache)
    for outputs in like.changes.redirections:
        model = model.with_outputs(outputs)
    return model


def _read(path: Path, signature: str | None, cache: bool) -> Model:
    # `Path.is_dir` raises for some bad paths, which `map_file` explains.
    if not os.path.isdir(path) and not is_zipped_package(data := map_file(path), path):  # noqa: PTH112
        return read_file(data, path, evaluate, signature, cache)
    from onert_train.formats.nnpackage.reader import read_package

    return read_package(path, evaluate, signature)


def _with_metadata(model: Model, path: object) -> Model:
    """Adds the classes and the preprocessing. The model runs without them, so a fault there is only a warning."""
    saved = stated = Metadata()
    try:
        saved = Metadata.decode(model.source.metadata(model.file.metadata_entry))
    except FileError as error:
        warnings.warn(f"the onert-train metadata in {path} is ignored, since {error}", stacklevel=3)
    try:
        stated = model.file.convention.read() if model.file.convention else stated
    except FileError as error:
        warnings.warn(f"the metadata in {path} is ignored, since it cannot be read: {error}", stacklevel=3)
    if len(saved.classes) not in class_counts(model.graph):  # Another tool changed the output.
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
