"""Opens a job's model, and says where it runs and what watches it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onert_train.compiler.observer import Observer
from onert_train.ir import Shape
from onert_train.ir.errors import OptionError
from onert_train.ir.text import count
from onert_train.ir.types import fits, shown
from onert_train.loading import load
from onert_train.model.model import Model, require_model
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.saving import check_destination
from onert_train.training.trainer import Trainer


def open_model(job: Job) -> Model:
    """Opens the model with the signature, shapes, adapter, outputs and class names that were given."""
    options = job.options
    if isinstance(options.model, Path):
        model = load(options.model, signature=options.signature, cache=False)
    elif options.signature is not None:
        raise OptionError("`signature` is for a path, and this model is open already. Give it to ot.load.")
    else:
        model = require_model(options.model)
    if options.input_shape:
        model = replace(model, graph=model.graph_at(_shapes(model, options.input_shape)))
    if options.adapter:
        from onert_train.adapt.lora import load_adapter

        model = load_adapter(model, options.adapter)
    if options.outputs:
        model = model.with_outputs(options.outputs)
    return model.with_classes(options.class_names) if options.class_names else model


def _shapes(model: Model, given: Mapping[str, Shape]) -> list[Shape]:
    shapes = [type.shape for type in model.graph.types(model.graph.inputs)]
    # A shape with no name serves all the inputs, if the file declares them alike.
    if "" in given and len({type.shape for type in model.input_types}) == 1:
        given = dict.fromkeys(map(str, range(len(shapes))), given[""]) | {k: x for k, x in given.items() if k}
    for name, shape in given.items():
        at = _position(model, name)
        allowed = model.input_types[at].shape
        if not fits(shape, allowed):
            raise OptionError(
                f"`input_shape` gives input {at} the shape {shown(shape)}, but the file says {shown(allowed)}. "
                "Only dynamic dimensions can change, and `batch_size` sets the number of samples."
            )
        model.input_types[at].with_shape(shape).check()
        shapes[at] = shape
    return shapes


def _position(model: Model, name: str) -> int:
    names = [model.graph.operands[operand].name for operand in model.graph.inputs]
    for at, full in enumerate(names):
        short = full.removeprefix("serving_default_").removesuffix(":0")
        if name and name in (full, short, str(at)):
            return at
    raise OptionError(
        f"`input_shape` must name one of the inputs {names}, or give its number, as in 0=1x100x40"
    )


def with_adapters(job: Job, model: Model) -> Model:
    options = job.options
    if not options.lora:
        if options.lora_alpha or options.lora_layers or (options.save_adapter and not model.is_adapted):
            raise OptionError("`lora_alpha`, `lora_layers` and `save_adapter` need adapters. Add `lora=8`.")
        return model
    from onert_train.adapt.lora import add_lora

    layers, alpha = options.lora_layers or "all", options.lora_alpha or options.lora
    adapted = add_lora(model, rank=options.lora, alpha=alpha, layers=layers, seed=options.seed)
    kernels = (len(adapted.added) - len(model.added)) // 2
    job.fact("LoRA", f"rank {options.lora}, alpha {alpha:g}, on {count(kernels, 'kernel')}")
    return adapted


def one_or_each(losses: Sequence[Any]) -> Any:
    """Unwraps a single loss, which serves every output."""
    return losses[0] if len(losses) == 1 else list(losses)


def make_trainer(job: Job, model: Model, losses: Sequence[Any], optimizer: Any, **runtime: Any) -> Trainer:
    settings = ("batch_size", "seed", "non_finite", "batch_norm", "dropout", "saved_activations")
    return Trainer(
        model,
        loss=one_or_each(losses),
        optimizer=optimizer,
        trainable=job.trainable,
        rate_factors=job.options.lr_factor,
        **job.options.pick(*settings),
        **runtime,
    )


def runtime_keywords(job: Job, model: Model, losses: Sequence[Any]) -> dict[str, Any]:
    """Places the operators of a trainer with these losses, or of a session if there are none."""
    chosen = dict(job.options.place or {})
    if path := job.options.schedule:
        from onert_train.training.scheduling import schedule

        scheduled = schedule(model, path, **workload(job, losses))
        shares = Counter(scheduled.values()).items()
        listed = ", ".join(f"{count(number, 'operator')} on {name}" for name, number in shares)
        job.fact("Schedule", listed, f"by the times in {path}")
        chosen.update(scheduled.items())
    return {
        "placement": chosen,
        **job.resources,
        **job.options.pick("executor", "planner", "sequence_limit", "precision"),
    }


def workload(job: Job, losses: Sequence[Any]) -> dict[str, Any]:
    """Returns the keywords that `measure` and `schedule` must agree on."""
    shared = {name: getattr(job.options, name) for name in ("backends", "batch_size", "executor", "threads")}
    return {"loss": one_or_each(losses) or None, "trainable": job.trainable, **shared}


class Watchers(NamedTuple):
    compiling: list[Observer]  # These leave the step as it is.
    ranges: list[Observer]
    timing: list[Observer]

    @property
    def all(self) -> list[Observer]:
        return [*self.compiling, *self.ranges, *self.timing]


@contextmanager
def watching(job: Job) -> Iterator[Watchers]:
    """Makes the observers that the options ask for. What they recorded is kept if the block fails."""
    options = job.options
    if not (options.minmax or options.trace or options.verbose or options.dump):
        yield Watchers([], [], [])
        return
    from onert_train.observers import Dump, Log, MinMax, Trace

    ranges = MinMax()
    check_destination(job, "minmax", ranges.save)
    check_destination(job, "trace")
    compiling: list[Observer] = [Log()] if options.verbose else []
    compiling += [Dump(options.dump)] if options.dump else []
    try:
        yield Watchers(
            compiling,
            [ranges] if options.minmax else [],
            [Trace(options.trace)] if options.trace else [],
        )
    finally:
        if options.minmax and ranges.overall != ({}, {}):
            ranges.save(options.minmax)
            job.fact("Ranges", str(options.minmax))
    if options.trace:
        job.fact("Trace", str(options.trace), "ui.perfetto.dev opens it")
    if options.dump:
        job.fact("Dumps", str(options.dump), "dot -Tsvg -O draws a .dot file")
