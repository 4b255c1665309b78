"""Reads an nnpackage: a folder or zip of model files, and a manifest that says how they connect."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from onert_train.files.snapshots import map_file
from onert_train.formats.nnpackage.members import MANIFEST, Archive, BadName, Folder, write_package
from onert_train.formats.nnpackage.pipeline import End, Pipeline
from onert_train.formats.registry import format_of, is_zipped_package, read_file
from onert_train.ir.errors import FileError, GraphError, UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.model.model import Model

_MODEL_TYPES = ("circle", "tflite")
_MAX_TEXT_BYTES = 2**20
_MAX_MODELS = 1000
_WIRING = ("pkg-inputs", "pkg-outputs", "model-connect")


class _Fault(Exception):
    """Something is wrong in the manifest."""


def is_package(path: Path) -> bool:
    """Tells whether `path` is a folder or a zip, whatever it holds."""
    # `Path.is_dir` raises for some bad paths, which `map_file` explains.
    return os.path.isdir(path) or is_zipped_package(map_file(path), path)  # noqa: PTH112


def read_package(root: Path, evaluate: HostEvaluator, signature: str | None) -> Model:
    with _opened(root) as (files, manifest):
        names = _model_names(root, manifest)
        data = {name: files.read(name) for name in dict.fromkeys(names)}
        read = {name: read_file(content, root / name, evaluate, signature) for name, content in data.items()}
        models = [read[name] for name in names]
        if len(models) > 1:
            return _pipeline(manifest, models).model(root.resolve().name)
        suffix = format_of(data[names[0]], root / names[0]).suffix
        package = partial(write_package, files, names[0], suffix)
        return replace(models[0], file=models[0].file._replace(package=package))


def package_config(path: Path) -> dict[str, str]:
    """Returns the settings in a package's first config file, if it has one. A model file has none."""
    if not is_package(path):
        return {}
    with _opened(path) as (files, manifest):
        names = [str(PurePosixPath("metadata", name)) for name in _list(manifest, "configs", str)]
        if not names or files.size(names[0]) is None:
            return {}
        text = _small_file(files, names[0]).decode("utf-8-sig", "replace")
    entries = (line.partition("#")[0].partition("=") for line in text.splitlines())
    return {key.strip(): value.strip() for key, equals, value in entries if equals and key.strip()}


@contextmanager
def _opened(root: Path) -> Iterator[tuple[Folder | Archive, dict[str, Any]]]:
    files = Folder(root) if root.is_dir() else Archive(root)
    try:
        if files.size(MANIFEST) is None:
            raise FileError(
                f"{root} is a {files.kind}, and no nnpackage: it lacks {MANIFEST}. Name a model file."
            )
        yield files, _manifest(_small_file(files, MANIFEST))
    except (_Fault, BadName, GraphError) as error:
        raise FileError(f"{root} is not a valid nnpackage: {error}. Correct its {MANIFEST}.") from None


def _small_file(files: Folder | Archive, name: str) -> bytes:
    if (size := files.size(name) or 0) > _MAX_TEXT_BYTES:
        raise _Fault(f"{name} has over {_MAX_TEXT_BYTES:,} bytes")
    return files.read(name).tobytes() if size else b""


def _manifest(content: bytes) -> dict[str, Any]:
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _Fault(f"the manifest is not JSON ({error})") from None
    if not isinstance(manifest, dict):
        raise _Fault("the manifest must be a JSON object")
    return manifest


def _model_names(root: Path, manifest: dict[str, Any]) -> list[str]:
    names, types = _list(manifest, "models", str), _list(manifest, "model-types", str)
    if not names:
        raise _Fault("'models' names no model")
    if len(names) > _MAX_MODELS:
        raise _Fault(f"'models' has {len(names):,} entries, and the limit is {_MAX_MODELS:,}")
    if types and len(types) != len(names):
        raise _Fault(f"'model-types' has {len(types)} entries, and 'models' has {len(names)}")
    for name, type in zip(names, types, strict=False):
        if type not in _MODEL_TYPES:
            raise UnsupportedError(
                f"{root} holds {name!r} of the type {type!r}. Use a package of circle and tflite models."
            )
    return names


def _pipeline(manifest: dict[str, Any], models: list[Model]) -> Pipeline:
    if not any(key in manifest for key in _WIRING):
        # The first model is the default one.
        graph = models[0].graph
        inputs, outputs = ([End(0, at) for at in range(len(side))] for side in (graph.inputs, graph.outputs))
        return Pipeline(models[:1], inputs, outputs, [])
    inputs, outputs = ([_end(text) for text in _list(manifest, key, str)] for key in _WIRING[:2])
    edges = [
        (_end(edge.get("from")), _end(target))
        for edge in _list(manifest, "model-connect", dict)
        for target in _list(edge, "to", str)
    ]
    return Pipeline(models, inputs, outputs, edges)


def _list(entries: dict[str, Any], key: str, kind: type) -> list[Any]:
    items = entries.get(key, [])
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
        raise _Fault(f"{key!r} must be a list of {'strings' if kind is str else 'objects'}")
    return items


def _end(text: object) -> End:
    found = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9}):([0-9]{1,9})", text) if isinstance(text, str) else None
    if found is None:
        raise _Fault(f"expected model:subgraph:index, such as '0:0:0', but found {text!r}")
    model, subgraph, index = map(int, found.groups())
    if subgraph:
        raise _Fault(f"{text!r} names subgraph {subgraph}, but only a model's first can be connected")
    return End(model, index)
