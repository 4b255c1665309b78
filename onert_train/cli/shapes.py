"""The flag that gives sizes to a model whose file leaves some open."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace

import onert_train as ot
from onert_train.cli import options
from onert_train.cli.display import caution
from onert_train.ir import Shape
from onert_train.ir.errors import OptionError
from onert_train.ir.types import UNKNOWN, fits, shown


def named_shape(text: str) -> tuple[str, Shape]:
    name, _, sizes = text.rpartition("=")
    words = sizes.split("x")
    if not all(word.isdecimal() and int(word) for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1x100x40 or audio=1x16000")
    return name, tuple(map(int, words))


def add_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--input-shape",
        type=named_shape,
        action="append",
        default=[],
        metavar="[NAME=]SHAPE",
        help="for an input with open sizes, such as 1x100x40; repeat it, with names or numbers, for several",
    )


def add_step_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The flags that describe a training step where there is no data."""
    group = parser.add_argument_group("training")
    options.add_objective(group, default_loss="chosen from the model")
    options.add_batch_size(group)
    add_argument(group)
    options.add_modes(group)
    return group


def load_model(arguments: argparse.Namespace) -> ot.Model:
    """The model with the signature, shapes and outputs that were given, by whichever flags the command has."""
    model = ot.load(arguments.model, signature=arguments.signature)
    if given := getattr(arguments, "input_shape", None):
        model = replace(model, graph=model.graph_at(_shapes(model, given)))
    if adapter := getattr(arguments, "adapter", None):
        model = ot.load_adapter(model, adapter)
    outputs = getattr(arguments, "outputs", None)
    return model.with_outputs(outputs) if outputs else model


def _shapes(model: ot.Model, given: Sequence[tuple[str, Shape]]) -> list[Shape]:
    shapes = [type.shape for type in model.graph.types(model.graph.inputs)]
    for name, shape in given:
        at = _position(model, name)
        allowed = model.input_types[at].shape
        if not fits(shape, allowed):
            raise OptionError(
                f"--input-shape gives input {at} the shape {shown(shape)}, but the file says {shown(allowed)}. "
                "Only open sizes can change, and --batch-size sets the number of samples."
            )
        model.input_types[at].with_shape(shape).check()
        shapes[at] = shape
    return shapes


def show_assumed(model: ot.Model, arguments: argparse.Namespace) -> None:
    if not arguments.input_shape and any(UNKNOWN in type.shape[1:] for type in model.input_types):
        caution(
            "The file leaves input sizes open, and these are only some that fit. --input-shape sets them."
        )


def _position(model: ot.Model, name: str) -> int:
    names = [model.graph.operands[operand].name for operand in model.graph.inputs]
    for at, full in enumerate(names):
        short = full.removeprefix("serving_default_").removesuffix(":0")
        if name in (full, short, str(at)) or (not name and len(names) == 1):
            return at
    raise OptionError(
        f"--input-shape must name one of the inputs {names}, or give its number, as in 0=1x100x40"
    )
