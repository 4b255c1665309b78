"""The runtimes that a model file is deployed on, behind one call."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onert_train.files.snapshots import map_file
from onert_train.formats.gguf.reader import gguf_of
from onert_train.formats.nnpackage.reader import is_package
from onert_train.formats.tflite.parsing.file import File
from onert_train.formats.tflite.parsing.schema import CIRCLE, TFLITE
from onert_train.formats.tflite.signatures import entry_point, signatures
from onert_train.ir import Array
from onert_train.ir.errors import UnsupportedError
from onert_train.model.model import Model

_LITERT = ("ai_edge_litert.interpreter", "tflite_runtime.interpreter")


class Runtime(NamedTuple):
    name: str
    run: Callable[[Sequence[Array]], Sequence[Array]]  # One run, on real values.
    input_ranges: Sequence[tuple[float, float] | None] = ()  # What each quantized input can hold.


def open_runtime(path: Path, model: Model, signature: str | None, folder: Path) -> Runtime:
    """Opens the file in its own runtime. `folder` takes a converted copy of the file, if one is needed."""
    if gguf_of(model):
        raise UnsupportedError("its runtime is llama.cpp, which this command cannot call.")
    identifier = CIRCLE.identifier if is_package(path) else map_file(path)[4:8].tobytes()
    if identifier == TFLITE.identifier:
        return _litert(_required(_LITERT, "ai-edge-litert"), path, signature)
    if identifier != CIRCLE.identifier:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read on import.
        return _onnx_runtime(_required(["onnxruntime"], "onnxruntime"), path)
    if (litert := _installed(_LITERT)) is not None:
        try:
            model.source.export({}, folder / "model.tflite")
        except UnsupportedError:
            pass  # Only onert has its operators.
        else:
            return _litert(litert, folder / "model.tflite", signature)._replace(name="LiteRT, as .tflite")
    if signature is not None:
        raise UnsupportedError("only onert can run this file, and only its first signature. Leave it out.")
    if path.is_file() and is_package(path):
        raise UnsupportedError("only onert can run this package, and it opens no zip. Unpack it first.")
    return _onert(_required(["onert.infer"], "onert" if litert else "ai-edge-litert onert"), path)


def _installed(modules: Sequence[str]) -> Any:
    for name in modules:
        try:
            return import_module(name)
        except ImportError:
            continue
    return None


def _required(modules: Sequence[str], packages: str) -> Any:
    if (module := _installed(modules)) is None:
        raise UnsupportedError(f"no runtime to compare with is installed. Run `pip install {packages}`.")
    return module


def _onnx_runtime(onnxruntime: Any, path: Path) -> Runtime:
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return Runtime("ONNX Runtime", lambda inputs: session.run(None, dict(zip(names, inputs, strict=True))))


def _onert(infer: Any, path: Path) -> Runtime:
    session = infer.session(str(path))
    return Runtime("onert", lambda inputs: [np.array(y) for y in session.infer(list(inputs))])


def _litert(litert: Any, path: Path, signature: str | None) -> Runtime:
    file, interpreter = File(map_file(path)), litert.Interpreter(str(path))
    if signatures(file):
        runner = interpreter.get_signature_runner(signature or next(iter(signatures(file))))
        subgraph = file.subgraphs[entry_point(file, signature)]
        inputs = _in_order(runner.get_input_details(), subgraph["inputs"])
        outputs = _in_order(runner.get_output_details(), subgraph["outputs"])

        def invoke(arrays: Sequence[Array]) -> list[Array]:
            results = runner(**{detail["key"]: x for detail, x in zip(inputs, arrays, strict=True)})
            return [results[detail["key"]] for detail in outputs]
    else:
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

        def invoke(arrays: Sequence[Array]) -> list[Array]:
            for detail, x in zip(interpreter.get_input_details(), arrays, strict=True):
                if tuple(detail["shape"]) != x.shape:
                    interpreter.resize_tensor_input(detail["index"], x.shape)
            interpreter.allocate_tensors()
            for detail, x in zip(inputs, arrays, strict=True):
                interpreter.set_tensor(detail["index"], x)
            interpreter.invoke()
            return [interpreter.get_tensor(detail["index"]) for detail in outputs]

    def run(arrays: Sequence[Array]) -> list[Array]:
        return list(map(_real, outputs, invoke(list(map(_stored, inputs, arrays)))))

    return Runtime("LiteRT", run, list(map(_range, inputs)))


def _in_order(details: dict[str, Any], tensors: Sequence[int]) -> list[Any]:
    by_tensor = {detail["index"]: {**detail, "key": key} for key, detail in details.items()}
    return [by_tensor[tensor] for tensor in tensors]


def _is_quantized(detail: Any) -> bool:
    return bool(detail["quantization"][0]) and np.dtype(detail["dtype"]).kind in "iu"


def _stored(detail: Any, x: Array) -> Array:
    if not _is_quantized(detail) or x.dtype.kind != "f":
        return x
    (scale, zero), limits = detail["quantization"], np.iinfo(detail["dtype"])
    return np.asarray(np.clip(np.round(x / scale) + zero, limits.min, limits.max), detail["dtype"])


def _real(detail: Any, y: Array) -> Array:
    scale, zero = detail["quantization"]
    return np.asarray((y.astype(np.float32) - zero) * scale, np.float32) if _is_quantized(detail) else y


def _range(detail: Any) -> tuple[float, float] | None:
    if not _is_quantized(detail):
        return None
    (scale, zero), limits = detail["quantization"], np.iinfo(detail["dtype"])
    return (limits.min - zero) * scale, (limits.max - zero) * scale
