"""Writes a file again with new weights, keeping everything else."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import count, islice
from pathlib import Path

from onert_train.files.atomic import replacing
from onert_train.files.pages import in_pieces
from onert_train.files.snapshots import map_file
from onert_train.formats.exporting.weights import checked_weights
from onert_train.formats.importing.tracing import blaming
from onert_train.formats.onnx.parsing.file import File
from onert_train.formats.onnx.writing.blockwise import store_in_8_bits
from onert_train.formats.onnx.writing.edit import OnnxEdit
from onert_train.formats.onnx.writing.requantizing import requantize, stored_constants
from onert_train.ir import FLOAT32, Array, Graph, TensorType
from onert_train.ir.errors import FileError, OptionError
from onert_train.ops.stored import stored_weights


def export(
    file: File, graph: Graph, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes]
) -> None:
    if path.suffix.lower() != ".onnx":
        raise OptionError(
            f"cannot write {path}: a model that was read from ONNX is exported as ONNX. End the name with .onnx."
        )
    usual, spare = islice(_data_paths(file, path), 2)
    # An earlier export must find its own data until the moment that it is replaced, so that takes two moves.
    for data_path, outdated in ((spare, usual), (usual, spare))[not os.path.isfile(usual) :]:  # noqa: PTH113
        was_there = os.path.lexists(data_path)
        try:
            _write(file, graph, weights, path, data_path, metadata)
        except FileError:
            if not (was_there or _mentions(path, data_path.name)):
                _remove(data_path)
            raise
        _remove(outdated)


def _remove(data: Path) -> None:
    with suppress(OSError):
        data.unlink()


def _write(
    file: File,
    graph: Graph,
    weights: Mapping[str, Array],
    path: Path,
    data_path: Path,
    metadata: Mapping[str, bytes],
) -> None:
    with blaming(file.path):
        edit, blockwise = OnnxEdit(file, data_path), {graph.operands[x].name for x in stored_weights(graph)}
        store_in_8_bits(edit, graph, {name: weights[name] for name in weights if name in blockwise})
        weights = {name: weights[name] for name in weights if name not in blockwise}
        types = {name: file.constants[name].tensor.type for name in weights if name in file.constants}
        types |= {
            name: TensorType(FLOAT32, each.data.shape) for name, each in stored_constants(graph).items()
        }
        checked = checked_weights(weights, types)
        quantized = requantize(file, graph, {**weights, **checked})
        for name, array in (checked | quantized.constants).items():
            edit.replace_constant(name, array)
        for position, arrays in quantized.inputs.items():
            edit.replace_inputs(file.main.layers[position], arrays)
        model = edit.finish(metadata)
    # Both are complete on the disk before either takes its name, and the model takes its name last.
    with ExitStack() as stack:
        for target, chunks in ((path, model), (edit.data_path, edit.data)):
            if chunks:
                written = stack.enter_context(replacing(target))
                written.writelines(in_pieces(chunks))
                written.flush()
                os.fsync(written.fileno())


def _data_paths(file: File, path: Path) -> Iterator[Path]:
    """Yields names beside `path` that are free, or that the export there uses. Others may be another model's."""
    sources = {os.path.realpath(each) for each in file.data_files.paths}
    is_in_place = os.path.realpath(path) == os.path.realpath(file.path)
    for number in count():
        each = path.with_name(f"{path.name}{f'.{number}' if number else ''}.data")
        # The data that came with the model stays. A numbered file is an earlier round's, and must not pile up.
        is_the_sources = os.path.realpath(each) in sources and not (is_in_place and number)
        is_anothers = os.path.islink(each) or (os.path.isfile(each) and not _is_only_for(each, path))  # noqa: PTH113, PTH114
        if not (is_the_sources or is_anothers or os.path.realpath(each) == os.path.realpath(file.path)):
            yield each


def _is_only_for(data: Path, model: Path) -> bool:
    """Tells whether the model refers to the data file, and no other model beside it, such as a copy."""
    others = (x for x in model.parent.glob("*.onnx") if os.path.realpath(x) != os.path.realpath(model))
    return _mentions(model, data.name) and not any(_mentions(each, data.name) for each in others)


def _mentions(model: Path, name: str) -> bool:
    with suppress(FileError):
        return re.search(re.escape(os.fsencode(name)), map_file(model).data) is not None
    return False
