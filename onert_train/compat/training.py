"""A model that is prepared for training with onert's settings: what the sessions and the command drive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import onert_train as ot
from onert_train.compat.config import Config
from onert_train.compat.records import traininfo
from onert_train.compat.settings import checked, resolved
from onert_train.compat.tensors import stored_types
from onert_train.compat.watching import Watchers
from onert_train.compiler.target import Target
from onert_train.files.atomic import replacing, staged_file
from onert_train.files.snapshots import map_file
from onert_train.formats.onert.checkpoint import OnertCheckpoint, write_checkpoint
from onert_train.formats.onert.circle_plus import training_metadata
from onert_train.formats.onert.constants import checkpoint_constants
from onert_train.ir import FLOAT32, Array, TensorType
from onert_train.ir.errors import FileError, OptionError
from onert_train.model.model import destination
from onert_train.optimizers import Optimizer
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.training.checkpoints.onert_files import is_onert_checkpoint, with_onert_weights
from onert_train.training.evaluation.evaluator import Evaluator

# onert trains no other weights. The last three are ONNX's names.
_TRAINED_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "Conv", "Gemm", "MatMul")
_LOSSES = {"mse": ot.losses.MeanSquaredError, "categorical_crossentropy": ot.losses.CategoricalCrossentropy}


class Training:
    """Holds a trainer or, if no weight trains, only an evaluator: onert allows that, and `ot.Trainer` does not."""

    def __init__(
        self, model: ot.Model, config: Config, info: traininfo, constants: Mapping[str, float]
    ) -> None:
        self._model, self._momentum = model, constants.get("momentum", 0.0)
        self._settings = settings = resolved(checked(info, model), model, constants)
        positions, graph = set(settings.trainable_ops), model.graph
        self._weights = [
            weight.name
            for weight in ot.list_weights(model)
            if not weight.frozen_because
            and any(layer.kind in _TRAINED_LAYERS and layer.position in positions for layer in weight.layers)
        ]
        self.input_types = [
            type.with_shape((settings.batch_size, *type.shape[1:]))
            for type in stored_types(graph, graph.inputs)
        ]
        self.output_types = [
            TensorType(FLOAT32, (settings.batch_size, *type.shape[1:])) for type in graph.types(graph.outputs)
        ]
        self._runtime = config.runtime(model)
        self._watchers = Watchers(config)
        self._runtime["observers"] = self._watchers.observers
        self._trainer = self._make_trainer(model)

    @property
    def trains(self) -> bool:
        return bool(self._weights)

    def step(self, inputs: Sequence[Array], expected: Sequence[Array]) -> list[float]:
        """Trains on a batch, and returns each output's loss from before the update."""
        if isinstance(self._trainer, Evaluator):
            return self.evaluate(inputs, expected)
        # A step reports only the sum.
        by_output = self.evaluate(inputs, expected) if len(expected) > 1 else None
        total = self._trainer.step(inputs, expected)
        self._watchers.note_run()
        return by_output or [total]

    def evaluate(self, inputs: Sequence[Array], expected: Sequence[Array]) -> list[float]:
        scores = self._trainer.evaluate(inputs, expected)
        self._watchers.note_run()
        return [scores.get(f"loss_{at}", scores["loss"]) for at in range(len(expected))]

    def predict(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self._trainer.predict(inputs)
        return outputs if isinstance(outputs, list) else [outputs]

    def save_checkpoint(self, path: Path) -> None:
        target = destination(path, self._model)
        if isinstance(self._trainer, Evaluator):
            weights = [data for _, data in checkpoint_constants(self._trainer.model)]
            moments = [[np.empty(0, np.float32)] * len(weights)] * (
                2 if self._settings.optimizer == "adam" else 0
            )
            write_checkpoint(OnertCheckpoint(weights, moments, 0), target)
        else:
            # onert's format has no place for a momentum.
            self._trainer.save_checkpoint(target, format="safetensors" if self._momentum else "onert")

    def load_checkpoint(self, path: Path) -> None:
        """Loads a checkpoint or changes nothing. As in onert, it may hold other values for frozen weights."""
        if isinstance(self._trainer, Evaluator):
            self._trainer = self._make_trainer(with_onert_weights(self._model, path))
            return
        try:
            self._trainer.load_checkpoint(path)
        except FileError:
            if not is_onert_checkpoint(path):
                raise
            # Frozen weights are compiled in, so other values need a new trainer.
            trainer = self._make_trainer(with_onert_weights(self._model, path))
            assert isinstance(trainer, ot.Trainer)
            trainer.load_checkpoint(path)
            self._trainer = trainer

    def export(self, path: Path, with_settings: bool = False) -> None:
        """Writes Circle under any name, unless the suffix names another format."""
        target, suffix = destination(path, self._model), path.suffix.lower()
        if with_settings and self._momentum:
            raise OptionError("a Circle+ file cannot record a momentum. Export a plain file")
        with staged_file(target) as placeholder:
            staged = placeholder if suffix in (".tflite", ".onnx") else placeholder.with_suffix(".circle")
            if isinstance(self._trainer, Evaluator):
                self._trainer.model.write(staged)
            else:
                self._trainer.export(staged)
            if with_settings:
                # These name the very operators that were asked for, which a trainer cannot tell from its weights.
                ot.load(staged).write(staged, metadata=training_metadata(self._settings))
            with replacing(target) as file:
                file.write(map_file(staged).data)

    def _make_trainer(self, model: ot.Model) -> ot.Trainer | Evaluator:
        settings = self._settings
        loss = _LOSSES[settings.loss](reduction=settings.reduction)
        if not self._weights:
            factory = ExecutorFactory(Target.parse(**self._runtime))
            return Evaluator.of(model, loss, factory, settings.batch_size)
        return ot.Trainer(
            model,
            loss=loss,
            optimizer=self._optimizer(),
            batch_size=settings.batch_size,
            trainable=self._weights,
            dropout=False,
            **self._runtime,
        )

    def _optimizer(self) -> Optimizer:
        settings = self._settings
        if settings.optimizer == "sgd":
            return ot.optimizers.SGD(settings.learning_rate, momentum=self._momentum)
        return ot.optimizers.Adam(
            settings.learning_rate, beta1=settings.beta1, beta2=settings.beta2, epsilon=settings.epsilon
        )
