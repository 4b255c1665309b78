"""Makes an int8 form of the demo's model, as a converter would, so that the example needs no download."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import onert_train as ot
from onert_train import demo
from onert_train.data import load_data
from onert_train.formats.tflite.export import TfliteEdit
from onert_train.formats.tflite.parsing.file import File
from onert_train.formats.tflite.parsing.quantization import affine_record
from onert_train.formats.tflite.parsing.schema import TYPE_CODES
from onert_train.ir import FLOAT32, INT32, Array
from onert_train.ir.quantization import Quantization

_INT8 = np.dtype(np.int8)
_PROBABILITIES = Quantization(_INT8, np.array(1 / 256, FLOAT32), np.array(-128, FLOAT32))


def write(path: Path) -> None:
    model, file = ot.load(demo.MODEL), File(np.fromfile(demo.MODEL, np.uint8))
    x = load_data(demo.DATA, model, scale=1 / 255)[0].x[0][:200]
    results = ot.Session(model.with_outputs([f"op:{at}" for at in range(len(model.layers))])).run([x])
    edit, (tensors,), (graph,) = TfliteEdit(file), file.tensors, file.subgraphs
    schemes = {graph["inputs"][0]: _spanning(x)}
    for layer, operator, y in zip(model.layers, graph["operators"], results, strict=True):
        (source, *constants), (result,) = operator["inputs"], operator["outputs"]
        if layer.kind not in ("CONV_2D", "FULLY_CONNECTED"):
            schemes[result] = _PROBABILITIES if layer.kind == "SOFTMAX" else schemes[source]
            continue
        kernel = file.array(tensors[constants[0]])
        axes = tuple(range(1, kernel.ndim))
        scale = abs(kernel).max(axes, keepdims=True) / 127
        steps = scale.ravel() * schemes[source].scale
        schemes[constants[0]] = Quantization(_INT8, scale, 0 * scale)
        schemes[constants[1]] = Quantization(INT32, steps, 0 * steps)
        schemes[result] = _spanning(y)
    for index, own in schemes.items():
        edit.change_tensor(0, index, type=TYPE_CODES[own.dtype], quantization=affine_record(own))
        if tensors[index].span:
            edit.replace_constant(tensors[index].name, own.stored(file.array(tensors[index])))
    chunks, _ = edit.finish(file.dialect)
    path.write_bytes(b"".join(chunks))


def _spanning(values: Array) -> Quantization:
    return _PROBABILITIES.spanning(np.asarray(values.min()), np.asarray(values.max()))
