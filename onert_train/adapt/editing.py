"""Starts a draft of any model's file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onert_train.files.scratch import mapped_copy
from onert_train.formats.exporting.editor import FileEditor
from onert_train.formats.onnx import editor as onnx_draft
from onert_train.formats.onnx import reader as onnx_reader
from onert_train.formats.tflite import editor as tflite_draft
from onert_train.formats.tflite import reader as tflite_reader
from onert_train.formats.tflite.schema import TFLITE
from onert_train.formats.tflite.writer import GraphSource
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.model.model import Model


def draft_of(model: Model, evaluate: HostEvaluator) -> FileEditor[Any]:
    """Of the whole file, at the model's input shapes."""
    source, shapes = model.whole_source, model.traced_shapes
    if isinstance(source, GraphSource):
        data = mapped_copy([source.content({}, TFLITE, {})], "the model")
        source = tflite_reader.FileSource(data, Path(model.name), evaluate, 0)
    if isinstance(source, tflite_reader.FileSource):
        return tflite_draft.TfliteEditor(source, shapes)
    if isinstance(source, onnx_reader.FileSource):
        return onnx_draft.OnnxEditor(source, shapes)
    raise UnsupportedError(
        f"{model.name} is not a single file, so it cannot be changed. Load one model's own file"
    )
