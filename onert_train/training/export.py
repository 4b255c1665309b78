"""Writes what an engine has trained: the whole model, behind the guard, or only its adapters."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from onert_train.compiler.training.weights import with_copies
from onert_train.data.batching import Samples
from onert_train.files.atomic import staged_file
from onert_train.ir import Array
from onert_train.ir.errors import OptionError, WorseModelError
from onert_train.loading import load_export
from onert_train.metrics.base import MetricList
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.training.engine import Engine
from onert_train.training.evaluation.evaluator import Evaluator
from onert_train.training.evaluation.guard import Comparison, compare


def export_model(
    engine: Engine,
    target: Path,
    *,
    calibration: Any = None,
    validation: Any = None,
    metrics: MetricList = (),
    monitor: str | None = None,
    force: bool = False,
    circle_plus: bool = False,
) -> Comparison | None:
    """Writes the model. With `validation`, a staged file is first scored against the original."""
    engine.require_source_unchanged()
    metadata, comparison = _circle_plus_metadata(engine) if circle_plus else {}, None
    if validation is None and (metrics or monitor):
        raise OptionError("metrics and monitor are for scoring the export, which needs `validation` too")
    with engine.lock, ExitStack() as stack:
        engine.state.require_finite("nothing was exported")
        ranges = _ranges(engine, calibration)
        factory = stack.enter_context(engine.parked())  # It moves the weights, so they are read afterwards.
        constants = with_copies(engine.model.graph, {**engine.state.constants(), **ranges})
        if validation is not None:
            with staged_file(target) as staged:
                engine.model.write(staged, constants, metadata)
                comparison = compare_file(engine, factory, staged, validation, metrics, monitor)
            factory.make_room()
            if comparison.is_worse and not force:
                raise WorseModelError(
                    f"{target} was not written: on the validation data it has {comparison}. Try a lower "
                    "learning rate, fewer trainable layers or early stopping; `force=True` writes it anyway",
                    comparison,
                )
        engine.require_source_unchanged()
        engine.model.write(target, constants, metadata)
    return comparison


def export_adapter(engine: Engine, target: Path) -> None:
    from onert_train.adapt.lora import save_adapter

    engine.require_source_unchanged()
    with engine.lock:
        engine.state.require_finite("nothing was saved")
        engine.factory.make_room()
        save_adapter(engine.model, {**engine.state.constants(), **_ranges(engine)}, target)


def compare_file(
    engine: Engine,
    factory: ExecutorFactory,
    path: Path,
    validation: Any,
    metrics: MetricList,
    monitor: str | None,
) -> Comparison:
    """Opens an exported file, and scores it and the engine's original model on the same batches."""
    batches = engine.loader(validation).tracked("comparing with the original")
    factory = factory.beside(observers=(), placement={})
    original, exported = (
        Evaluator.of(model, engine.losses, factory, engine.batch_size)
        for model in (engine.model, load_export(path, engine.model))
    )
    return compare(original, exported, batches, metrics, monitor)


def _ranges(engine: Engine, calibration: Any = None) -> dict[str, Array]:
    spec = None if calibration is None else engine.steps.for_inputs(calibration).spec
    samples = None if spec is None else Samples((spec.inputs, calibration))
    return engine.calibration.ranges(spec, samples)


def _circle_plus_metadata(engine: Engine) -> Mapping[str, bytes]:
    from onert_train.formats.onert.circle_plus import training_metadata
    from onert_train.training.checkpoints.onert_files import training_info

    settings = engine.losses, engine.optimizer, engine.batch_size, list(engine.state.weights)
    return training_metadata(training_info(engine.model, *settings))
