"""onert's low-level session: its states, and the buffers that it borrows."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from typing import Any

import numpy as np

import onert_train as ot
from onert_train.compat.config import Config
from onert_train.compat.errors import (
    OnertError,
    OnertInvalidStateError,
    OnertValueError,
    checked_index,
    translated,
)
from onert_train.compat.inference import Inference
from onert_train.compat.records import prepare_config, tensorinfo, traininfo
from onert_train.compat.settings import checked, stored_settings
from onert_train.compat.tensors import as_array, bound, info_of, require_fit, resized, stored_types
from onert_train.compat.training import Training
from onert_train.formats.nnpackage.reader import package_config
from onert_train.ir import Array, TensorType
from onert_train.ir.arguments import whole_number
from onert_train.model.model import as_path

_LAYOUTS = ("NONE", "NHWC", "NCHW")


class nnfw_session:
    """Loads a model, and is then prepared, once, for either inference or training."""

    @translated()
    def __init__(self, package_file_path: str | os.PathLike[str], backends: str | None = None) -> None:
        self._model = model = ot.load(package_file_path)
        self._config = Config(package_config(as_path(package_file_path)), backends)
        self._input_types = stored_types(model.graph, model.graph.inputs)
        self._info: traininfo | None = None
        self._constants: dict[str, float] = {}
        self._profiles = False
        self._inference: Inference | None = None
        self._training: Training | None = None
        self._inputs: dict[int, Array] = {}
        self._expected: dict[int, Array] = {}
        self._outputs: dict[int, Array] = {}
        self._channels_first: set[int] = set()
        self._results: list[Array] | None = None
        self._losses: list[float] | None = None
        self._pending: Future[list[Array]] | None = None

    def input_size(self) -> int:
        """Counts the inputs and, once training is prepared, the expected tensors."""
        return len(self._all_input_types())

    def output_size(self) -> int:
        return len(self._model.graph.outputs)

    def input_tensorinfo(self, index: int) -> tensorinfo:
        return info_of(self._all_input_types()[checked_index("input", index, self.input_size())])

    @translated()
    def output_tensorinfo(self, index: int) -> tensorinfo:
        if self._training:
            types = self._training.output_types
        elif self._results is not None:
            types = list(map(TensorType.of, self._results))
        elif self._inference:
            types = self._inference.output_types([type.shape for type in self._input_types])
        else:
            types = stored_types(self._model.graph, self._model.graph.outputs)
        return info_of(types[checked_index("output", index, len(types))])

    @translated()
    def set_input_tensorinfo(self, index: int, tensor_info: tensorinfo) -> None:
        if self._training:
            raise OnertInvalidStateError(
                "a training session's shapes are fixed. Set batch_size before preparing"
            )
        at = checked_index("input", index, self.input_size())
        sizes = [whole_number(f"each size of input {at}", size, 1) for size in tensor_info.dims]
        self._input_types[at], self._results = self._input_types[at].with_shape(sizes), None

    def set_prepare_config(self, config: prepare_config) -> None:
        self._require_loaded("set_prepare_config")
        if config not in list(prepare_config):
            raise OnertValueError(f"there is no prepare_config {config!r}; choose a member of that enum")
        self._profiles |= config == prepare_config.PREPARE_CONFIG_PROFILE

    @translated()
    def prepare(self) -> None:
        self._require_loaded("prepare")
        self._inference = Inference(self._model, self._config, self._profiles)

    @translated()
    def set_input(self, index: int, buffer: Any) -> None:
        self._for_inference("set_input")
        self._inputs[checked_index("input", index, self.input_size())] = as_array(f"input {index}", buffer)

    def set_input_layout(self, index: int, layout: str = "NONE") -> None:
        self._for_inference("set_input_layout")
        at = checked_index("input", index, self.input_size())
        if layout not in _LAYOUTS:
            raise OnertValueError(f"there is no layout {layout!r}; choose from {', '.join(_LAYOUTS)}")
        self._channels_first.discard(at)
        if layout == "NCHW" and self._input_types[at].rank == 4:
            self._channels_first.add(at)

    @translated()
    def run(self) -> None:
        self._results = self._for_inference("run").run(self._present_inputs())

    @translated()
    def run_async(self) -> None:
        inference, inputs = self._for_inference("run_async"), self._present_inputs()
        worker = ThreadPoolExecutor(1)
        self._pending, self._results = worker.submit(inference.run, inputs), None
        worker.shutdown(wait=False)

    @translated()
    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            raise OnertError("nothing is running. Call run_async() before wait()")
        self._results = pending.result()

    def get_output(self, index: int) -> Array:
        if self._results is None:
            raise OnertInvalidStateError("there is no output yet. Call run(), or run_async() and wait()")
        return self._results[checked_index("output", index, len(self._results))]

    @translated()
    def train_get_traininfo(self) -> traininfo:
        return deepcopy(self._info) or stored_settings(self._model)

    @translated()
    def train_set_traininfo(self, info: traininfo, **constants: float) -> None:
        """Sets the training settings. `constants` are those of the optimizer that `traininfo` has no field for."""
        self._require_loaded("train_set_traininfo")
        self._info, self._constants = checked(info, self._model), constants

    @translated()
    def train_prepare(self) -> None:
        self._require_loaded("train_prepare")
        info, shapes = self.train_get_traininfo(), [type.shape for type in self._input_types]
        if not info.opt:
            raise OnertError("the model holds no training settings. Call train_set_traininfo() first")
        model, own = self._model, self._model.graph.types(self._model.graph.inputs)
        if any(shape[1:] != type.shape[1:] for shape, type in zip(shapes, own, strict=True)):
            model = resized(model, shapes)
        self._training = Training(model, self._config, info, self._constants)

    @translated()
    def train_set_input(self, index: int, buffer: Any) -> None:
        _bind("input", self._inputs, self._for_training("train_set_input").input_types, index, buffer)

    @translated()
    def train_set_expected(self, index: int, buffer: Any) -> None:
        types = self._for_training("train_set_expected").output_types
        _bind("expected tensor", self._expected, types, index, buffer)

    @translated()
    def train_set_output(self, index: int, buffer: Array | None) -> None:
        """Binds a buffer for an output. None unbinds it, which saves each step a forward pass."""
        types = self._for_training("train_set_output").output_types
        if buffer is None:
            self._outputs.pop(index, None)
        elif isinstance(buffer, np.ndarray) and buffer.flags.writeable and buffer.dtype.kind == "f":
            _bind("output", self._outputs, types, index, buffer)
        else:
            raise OnertValueError(f"output {index} needs a writable array of floats, such as np.zeros gives")

    @translated()
    def train(self, update_weights: bool = True) -> None:
        training = self._for_training("train")
        inputs = bound("input", self._inputs, training.input_types)
        expected = bound("expected tensor", self._expected, training.output_types)
        outputs = training.predict(inputs) if self._outputs else []
        self._losses = (
            training.step(inputs, expected) if update_weights else training.evaluate(inputs, expected)
        )
        for at, buffer in self._outputs.items():
            buffer[...] = outputs[at].reshape(buffer.shape)

    def train_get_loss(self, index: int) -> float:
        if self._losses is None:
            raise OnertInvalidStateError("there is no loss yet. Call train() first")
        return self._losses[checked_index("output", index, len(self._losses))]

    @translated()
    def train_export_circle(self, path: str | os.PathLike[str]) -> None:
        self._for_training("train_export_circle").export(as_path(path))

    @translated()
    def train_export_circleplus(self, path: str | os.PathLike[str]) -> None:
        self._for_training("train_export_circleplus").export(as_path(path), with_settings=True)

    @translated()
    def train_export_checkpoint(self, path: str | os.PathLike[str]) -> None:
        self._for_training("train_export_checkpoint").save_checkpoint(as_path(path))

    @translated()
    def train_import_checkpoint(self, path: str | os.PathLike[str]) -> None:
        self._for_training("train_import_checkpoint").load_checkpoint(as_path(path))

    def _all_input_types(self) -> list[TensorType]:
        training = self._training
        return [*training.input_types, *training.output_types] if training else self._input_types

    def _present_inputs(self) -> list[Array]:
        types = list(self._input_types)
        for at in self._channels_first:
            types[at] = types[at].with_shape(types[at].shape[axis] for axis in (0, 3, 1, 2))
        arrays = bound("input", self._inputs, types)
        return [x.transpose(0, 2, 3, 1) if at in self._channels_first else x for at, x in enumerate(arrays)]

    def _require_loaded(self, call: str) -> None:
        if self._inference or self._training:
            raise OnertInvalidStateError(
                f"{call}() comes too late: the session is prepared. Make a new session"
            )

    def _for_inference(self, call: str) -> Inference:
        if self._inference is None:
            raise OnertInvalidStateError(f"{call}() needs a session on which prepare() was called")
        if self._pending is not None:
            raise OnertInvalidStateError(f"run_async() has not been waited for. Call wait() before {call}()")
        return self._inference

    def _for_training(self, call: str) -> Training:
        if self._training is None:
            raise OnertInvalidStateError(
                f"{call}() needs a session on which compile() or train_prepare() was called"
            )
        return self._training


def _bind(role: str, buffers: dict[int, Array], types: list[TensorType], index: int, buffer: Any) -> None:
    at = checked_index(role, index, len(types))
    buffers[at] = require_fit(f"{role} {at}", as_array(f"{role} {at}", buffer), types[at].shape)
