"""List a model's layers, what trains, and the memory that training needs."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import onert_train as ot
from onert_train.cli import optimizer, options, runtime, shapes, summary, watching
from onert_train.cli.display import field, say, table
from onert_train.cli.trial import Trial
from onert_train.observers.text import count, shortened, size
from onert_train.training.defaults import infer_losses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "onert-train inspect MODEL [options]"
    options.add_model(parser)
    shapes.add_step_arguments(parser)
    optimizer.add_arguments(parser)
    runtime.add_arguments(parser)
    watching.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    model = shapes.load_model(arguments)
    with watching.watchers(arguments) as watchers:
        _inspect(model, arguments, watchers)
    return 0


def _inspect(model: ot.Model, arguments: argparse.Namespace, watchers: watching.Watchers) -> None:
    summary.show_model(model)
    shapes.show_assumed(model, arguments)
    for operand, type in zip(model.graph.inputs, model.input_types, strict=True):
        field("Input", f"{model.graph.operands[operand].name}: {type}")
    for operand in model.graph.outputs:
        field("Output", f"{model.graph.operands[operand].name}: {model.graph.operands[operand].type}")
    if state := model.graph.types(before for before, _ in model.graph.state):
        total = size(sum(type.nbytes for type in state))
        field(
            "State", f"{count(len(state), 'variable')}, {total}", "each sample trains from the initial values"
        )

    weights = ot.list_weights(model)
    losses = options.given_losses(arguments) or infer_losses(model)
    try:
        trial = Trial(model, arguments, [loss.name for loss in losses])
        trainer = trial.trainer(watchers.compiling)
    except ot.Error:
        # The layers are what the user needs to make sense of the obstacles.
        _show_layers(model, {})
        _show_weights(weights, None)
        raise

    plan = trainer.plan
    _show_layers(model, plan.backends_by_layer)
    _show_weights(weights, trainer.weights)
    summary.show_losses(losses)
    summary.show_step(plan, arguments.optimizer, arguments.batch_size)
    summary.show_plan(trainer, weights, arguments.memory_budget)
    _show_reference(model, plan.backends_by_layer)
    say()
    summary.show_kinds(plan)
    if running := [*watchers.ranges, *watchers.timing]:
        trial.runner(running)()
        say()
        field("Watched", "one step on random data")


def _show_reference(model: ot.Model, backends: Mapping[int, Collection[str]]) -> None:
    kinds = Counter(layer.kind for layer in model.layers if "reference" in backends.get(layer.position, ()))
    if kinds:
        listed = ", ".join(f"{number} {kind}" for kind, number in kinds.most_common())
        field("Reference", listed, "these run in NumPy, wholly or in part, which is slower")


def _show_layers(model: ot.Model, backends: Mapping[int, Collection[str]]) -> None:
    graph = model.graph
    # A layer may become several operations; its result is that of the last.
    results = {operation.origin.position: operation.outputs for operation in graph.operations}
    rows = [
        (
            str(layer.position),
            layer.kind,
            ", ".join(map(str, graph.types(results.get(layer.position, ())))) or "-",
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
