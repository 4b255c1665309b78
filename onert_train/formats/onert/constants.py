"""What a checkpoint of onert's holds for a given model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onert_train.formats.onert.order import Outline, checkpoint_order
from onert_train.formats.tflite.file import File
from onert_train.formats.tflite.reader import FileSource
from onert_train.formats.tflite.schema import ABSENT, TFLITE
from onert_train.formats.tflite.writer import GraphSource
from onert_train.ir import Array
from onert_train.ir.errors import UnsupportedError
from onert_train.model.model import Model


class Constant(NamedTuple):
    name: str
    data: Array  # As the model's file has it.


def checkpoint_constants(model: Model) -> list[Constant]:
    """In the checkpoint's order. One that several operators read is listed for each."""
    try:
        file = _file(model)
        tensors = [file.tensors[0][at] for at in checkpoint_order(_outline(file))]
    except UnsupportedError as error:
        raise UnsupportedError(
            f"onert's checkpoints cannot be used with {model.name}: {error}. "
            "Use an ordinary checkpoint, or pass the weights on as an exported model"
        ) from None
    return [Constant(tensor.name, file.array(tensor)) for tensor in tensors]


def suffix_of(model: Model) -> str:
    """Of the format that the model is in, so that an export converts nothing."""
    return _file(model).dialect.suffix


def _file(model: Model) -> File:
    source = model.whole_source
    if isinstance(source, GraphSource):
        return File(np.frombuffer(source.content({}, TFLITE, {}), np.uint8))
    if isinstance(source, FileSource):
        return File(source.data)
    raise UnsupportedError("it has adapters" if model.is_adapted else "it is not one .circle or .tflite file")


def _outline(file: File) -> Outline:
    if len(file.subgraphs) != 1:
        raise UnsupportedError(f"it has {len(file.subgraphs)} subgraphs, and onert trains only one")
    subgraph, tensors = file.subgraphs[0], file.tensors[0]
    if len(subgraph["outputs"]) != 1:
        raise UnsupportedError(f"it has {len(subgraph['outputs'])} outputs, and onert trains only one")
    operators = [
        [at for at in (*operator["inputs"], *operator["outputs"]) if at != ABSENT]
        for operator in subgraph["operators"]
    ]
    used = {at for operator in operators for at in operator}
    if not used.issuperset((*subgraph["inputs"], *subgraph["outputs"])):
        raise UnsupportedError("one of its inputs or its output belongs to no operator")
    for at, tensor in enumerate(tensors):
        kind = "quantized" if tensor.quantization else tensor.obstacle
        if at in used and (kind := kind or ("float16" if tensor.type.dtype == np.float16 else "")):
            raise UnsupportedError(f"its tensor {tensor.name!r} is {kind}, and onert trains only float32")
    constants = {at for at, tensor in enumerate(tensors) if tensor.span and at in used}
    return Outline(len(tensors), constants, subgraph["inputs"], subgraph["outputs"][0], operators)
