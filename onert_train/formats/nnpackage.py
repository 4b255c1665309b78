"""Reads an nnpackage: a folder of model files, and a manifest that says how they connect."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onert_train.formats.files import map_file
from onert_train.formats.pipeline import End, Pipeline
from onert_train.ir.errors import FileError, GraphError, UnsupportedError
from onert_train.ir.model import Model

MANIFEST = "metadata/MANIFEST"

_MODEL_TYPES = ("circle", "tflite")
_MAX_MANIFEST_BYTES = 2**20
_WIRING = ("pkg-inputs", "pkg-outputs", "model-connect")


class _Fault(Exception):
    """Something is wrong in the manifest."""


def read_package(root: Path, read_file: Callable[[Path], Model]) -> Model:
    if not os.path.lexists(root / MANIFEST):
        raise FileError(f"{root} is a folder, and no nnpackage: it lacks {MANIFEST}. Name a model file.")
    try:
        manifest = _manifest(_inside(root, MANIFEST))
        models = [read_file(_inside(root, name)) for name in _model_names(root, manifest)]
        return models[0] if len(models) == 1 else _pipeline(manifest, models).model(root.resolve().name)
    except (_Fault, GraphError) as error:
        raise FileError(f"{root} is not a valid nnpackage: {error}. Correct its {MANIFEST}.") from None


def _inside(root: Path, name: str) -> Path:
    try:
        is_inside = Path(os.path.realpath(root / name)).is_relative_to(os.path.realpath(root))
    except ValueError:
        raise _Fault(f"{name!r} is not a path") from None
    if not is_inside or Path(name).is_absolute():
        raise _Fault(f"{name!r} must be a relative path that stays, links included, inside the package")
    return root / name


def _manifest(path: Path) -> dict[str, Any]:
    content = map_file(path)
    if len(content) > _MAX_MANIFEST_BYTES:
        raise _Fault(f"the manifest has over {_MAX_MANIFEST_BYTES:,} bytes")
    try:
        manifest = json.loads(content.tobytes())
    except (ValueError, RecursionError) as error:
        raise _Fault(f"the manifest is not JSON ({error})") from None
    if not isinstance(manifest, dict):
        raise _Fault("the manifest must be a JSON object")
    return manifest


def _model_names(root: Path, manifest: dict[str, Any]) -> list[str]:
    names, types = _list(manifest, "models", str), _list(manifest, "model-types", str)
    if not names:
        raise _Fault("'models' names no model")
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
