"""List a model's layers, the tasks that it allows, what trains, and the memory that training needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import onert_train as ot
from onert_train.cli.commands.trial import (
    TRIAL_FLAGS,
    Trial,
    open_for_training,
    show_kinds,
    state_step,
)
from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say, table
from onert_train.formats.exporting.weights import stored_type
from onert_train.ir import Graph, Shape
from onert_train.ir.text import count, shortened, size
from onert_train.ops.composite import outlined
from onert_train.ops.quantization import FLOAT16
from onert_train.ops.stored import stored_weights
from onert_train.tasks.job import facts, limit, setup
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import names_in
from onert_train.tasks.table import allowed_tasks
from onert_train.tasks.task import loss_choices

_CLASSES_SHOWN = 10


FLAGS = Flags("onert-train inspect MODEL [options]", [*TRIAL_FLAGS, *names_in("observers")])


def run(job: Job) -> int:
    return limit.keep(job, _run)


def _run(job: Job) -> int:
    model = open_for_training(job)
    limit.settle(job)
    with setup.watching(job) as watchers:
        _inspect(model, job, watchers)
    return 0


def _inspect(model: ot.Model, job: Job, watchers: setup.Watchers) -> None:
    for operand, type in zip(model.graph.inputs, model.input_types, strict=True):
        _show_tensor(job, "Input", model.graph, operand, type.shape)
    for operand in model.graph.outputs:
        _show_tensor(job, "Output", model.graph, operand, model.graph.operands[operand].type.shape)
    _show_quantization(job, model.graph)
    _show_metadata(job, model)
    if state := model.graph.types(before for before, _ in model.graph.state):
        total = size(sum(type.nbytes for type in state))
        job.fact(
            "State", f"{count(len(state), 'variable')}, {total}", "each sample trains from the initial values"
        )
    for number, task in enumerate(allowed_tasks(model)):
        job.fact("" if number else "Tasks", task.name, task.data)

    weights = ot.list_weights(model)
    losses = loss_choices(job, model)
    try:
        trial = Trial(job, model, losses)
        trainer = trial.trainer(watchers.compiling)
    except ot.Error:
        # The layers are what the user needs to make sense of the error.
        _show_layers(model, {})
        _show_weights(weights, None)
        raise

    plan = trainer.plan
    limit.commit(job)
    _show_layers(model, plan.backends_by_layer)
    _show_weights(weights, trainer.weights)
    facts.state_losses(job, losses)
    state_step(job, plan)
    facts.state_trained(job, trainer, weights)
    facts.state_memory(job, plan)
    _show_reference(job, model, plan.backends_by_layer)
    say()
    show_kinds(plan)
    if running := [*watchers.ranges, *watchers.timing]:
        del trainer  # The next one takes its place in memory.
        trial.runner(running)()
        say()
        job.fact("Watched", "one step on random data")


def _show_tensor(job: Job, label: str, graph: Graph, operand: int, shape: Shape) -> None:
    x, stored, meaning = graph.operands[operand], stored_type(graph, operand).with_shape(shape), ""
    if (own := x.quantization) and not stored.is_float and not own.scale.ndim:
        low, high = own.bounds
        meaning = f"scale {own.scale:.6g}, zero point {own.zero_point:.0f}: real values from {low:.4g} to {high:.4g}"
    job.fact(label, f"{x.name}: {stored}", meaning)


def _show_quantization(job: Job, graph: Graph) -> None:
    weights, activations, varying = set(), set(), graph.downstream(graph.inputs)
    for at, x in enumerate(graph.operands):
        if (own := x.quantization) and at in varying:
            activations.add(own.dtype.name)
        elif own and x.type.rank > 1:
            bits = " in 7 bits" if own.is_reduced else ""
            weights.add(f"{own.dtype.name}{bits} per {'channel' if own.scale.ndim else 'tensor'}")
        elif x.name and x.data is not None and x.type.dtype == FLOAT16:
            weights.add("float16")
    if stored := Counter(weight.op.storage for weight in stored_weights(graph).values()):
        listed_types = ", ".join(f"{number} {storage}" for storage, number in stored.most_common())
        job.fact("Stored", listed_types, "these matrices stay in the file, and only adapters tune them")
    if weights or activations:
        listed = (" and ".join(sorted(each)) or "float" for each in (weights, activations))
        job.fact("Quantized", "weights: {}; activations: {}".format(*listed), "an export keeps this scheme")


def _show_metadata(job: Job, model: ot.Model) -> None:
    if classes := model.classes:
        more = ", ..." if len(classes) > _CLASSES_SHOWN else ""
        job.fact("Classes", f"{len(classes):,}: {', '.join(map(shortened, classes[:_CLASSES_SHOWN]))}{more}")
    if model.preprocessing:
        job.fact(
            "Preprocess", "; ".join(f"{key} {_shown(value)}" for key, value in model.preprocessing.items())
        )


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return shortened(",".join(map(_shown, value)))
    return f"{value:g}" if isinstance(value, float) else shortened(str(value))


def _show_reference(job: Job, model: ot.Model, backends: Mapping[int, Collection[str]]) -> None:
    kinds = Counter(layer.kind for layer in model.layers if "reference" in backends.get(layer.position, ()))
    if kinds:
        listed = ", ".join(f"{number} {kind}" for kind, number in kinds.most_common())
        job.fact("Reference", listed, "these run in NumPy, wholly or in part, which is slower")


def _show_layers(model: ot.Model, backends: Mapping[int, Collection[str]]) -> None:
    graph = outlined(model.graph)
    # A layer may become several operations; its result is that of the last.
    results = {operation.origin.position: operation.outputs for operation in graph.operations}
    rows = [
        (
            str(layer.position),
            layer.kind,
            ", ".join(str(stored_type(graph, x)) for x in results.get(layer.position, ())) or "-",
            "+".join(backends.get(layer.position, ())) or "-",
            shortened(layer.name),
        )
        for layer in model.layers
    ]
    say()
    table(("#", "Operator", "Output", "Backend", "Name"), rows, right=(0,))
    say()


def _show_weights(weights: Sequence[ot.Weight], trained: Collection[str] | None) -> None:
    def status(weight: ot.Weight) -> str:
        if trained is not None and weight.name in trained:
            return "yes"
        if weight.frozen_because:
            return f"no: {weight.frozen_because}"
        return "-" if trained is None else "no: not selected"

    rows = [
        (
            ",".join(str(layer.position) for layer in weight.layers),
            weight.kind,
            str(list(weight.shape)),
            shortened(weight.name),
            status(weight),
        )
        for weight in weights
    ]
    if rows:
        table(("#", "Weight", "Shape", "Name", "Trains"), rows, right=(0,))
        say()
