"""The flags that change a model before it trains: its classes, its head and its adapters."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import onert_train as ot
from onert_train.cli import options
from onert_train.cli.display import field
from onert_train.data.naming import ClassIndex
from onert_train.data.tables.label_files import read_class_names
from onert_train.ir.errors import OptionError
from onert_train.ir.text import count, shortened


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("changing the model")
    head = group.add_mutually_exclusive_group()
    head.add_argument(
        "--new-head", action="store_true", help="replace the last layer, for the data's classes"
    )
    head.add_argument(
        "--add-classes", action="store_true", help="keep the model's classes, and add the data's other ones"
    )
    add_class_names(group)
    group.add_argument(
        "--lora",
        type=options.at_least(1),
        metavar="RANK",
        help="train low-rank adapters beside frozen weights; --export merges them",
    )
    group.add_argument("--lora-alpha", type=options.positive, metavar="X", help="(default: the rank)")
    group.add_argument(
        "--lora-layers", type=options.selectors, metavar="WHICH", help="as for --trainable (default: all)"
    )
    group.add_argument("--save-adapter", type=Path, metavar="FILE", help="write the adapters on their own")


def add_class_names(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--class-names",
        type=_class_names,
        metavar="NAMES",
        help="of the model's present classes, in order: with commas, or a file of them (default: as saved)",
    )


def _class_names(text: str) -> Sequence[str]:
    if "," in text and not os.path.isfile(text):  # noqa: PTH113 (Path.is_file fails on a long list)
        return options.names(text)
    is_file = os.path.lexists(text) or Path(text).suffix
    return read_class_names(Path(text)) if is_file else options.names(text)


def add_adapter(group: argparse._ActionsContainer) -> None:
    group.add_argument("--adapter", type=Path, metavar="FILE", help="apply what --save-adapter wrote")


def named(model: ot.Model, arguments: argparse.Namespace) -> ot.Model:
    return model.with_classes(arguments.class_names) if arguments.class_names else model


def with_head(model: ot.Model, classes: Sequence[str], arguments: argparse.Namespace) -> ot.Model:
    if not (arguments.new_head or arguments.add_classes):
        return model
    flag = "--new-head" if arguments.new_head else "--add-classes"
    if not classes:
        raise OptionError(f"{flag} needs labels that are class names or numbers, and these are real values.")
    if arguments.new_head:
        field("Head", f"new, for {len(classes):,} classes")
        return ot.replace_head(model, classes, seed=arguments.seed)
    width = model.graph.operands[model.graph.outputs[0]].type.shape[-1]
    numbers = list(map(str, range(width)))
    if not model.classes and set(numbers).isdisjoint(classes) and not all(map(str.isdecimal, classes)):
        raise OptionError(
            f"the model does not name its {width} classes, so it is not known which of the data's are new. "
            "Name them with --class-names, in the order of the output."
        )
    # Labels that are all numbers are positions, unless the model's names are numbers too.
    are_positions = all(map(str.isdecimal, classes)) and not any(map(str.isdecimal, model.classes))
    old = numbers if are_positions or not model.classes else model.classes
    index = ClassIndex(old)
    found = {name: index.find(name, "the data") for name in classes}
    if not (new := [name for name, number in found.items() if number < 0]):
        raise OptionError("--add-classes finds no class in the data that the model lacks. Leave it out.")
    if (absent := [old[at] for at in sorted({*range(len(old))} - {*found.values()})]) and not arguments.force:
        raise OptionError(
            f"the data has no samples of {shortened(', '.join(map(repr, absent)))}, so training would make the model "
            "forget them, unnoticed by the guard. Add some samples of every class to keep; --force goes on without."
        )
    field(
        "Head", f"keeps its {width:,} classes, and gains {len(new):,}: {shortened(', '.join(map(repr, new)))}"
    )
    return ot.add_classes(model, new, seed=arguments.seed)


def with_adapters(model: ot.Model, arguments: argparse.Namespace) -> ot.Model:
    if not arguments.lora:
        if arguments.lora_alpha or arguments.lora_layers or arguments.save_adapter:
            raise OptionError("--lora-alpha, --lora-layers and --save-adapter need adapters. Add --lora 8.")
        return model
    layers, alpha = arguments.lora_layers or "all", arguments.lora_alpha or arguments.lora
    adapted = ot.add_lora(model, rank=arguments.lora, alpha=alpha, layers=layers, seed=arguments.seed)
    kernels = (len(adapted.added) - len(model.added)) // 2
    field("LoRA", f"rank {arguments.lora}, alpha {alpha:g}, on {count(kernels, 'kernel')}")
    return adapted
