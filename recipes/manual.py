"""Rewrites the manual's flag reference, API reference and operator tables from the package: make docs"""

from __future__ import annotations

import argparse
import inspect
import pkgutil
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from onert_train import cli, ops
from onert_train.backends.native.commands import LOWERINGS
from onert_train.backends.reference.registry import KERNELS
from onert_train.formats.onnx.operators import OPERATORS as ONNX
from onert_train.formats.tflite.operators import OPERATORS as TFLITE
from onert_train.ops.base import Differentiable

from .pages import DOCS, filled

MODULES = ("", ".tasks", ".data", ".losses", ".metrics", ".optimizers", ".observers", ".federated")

# The members that are public, with their signatures. Other classes show only their constructor.
METHODS = {
    "Model": "with_outputs with_classes with_preprocessing",
    "Session": "run reset",
    "Trainer": "step fit evaluate predict gradients set_weights save_checkpoint load_checkpoint save_adapter export",
    "Callback": "on_step on_epoch",
    "Builder": "input weight constant conv2d depthwise_conv2d dense max_pool average_pool pad concat finish",
    "Dataset": "split subset class_numbers",
    "Loss": "targets emit predictions",
    "Metric": "start add result",
    "Optimizer": "init update init_all update_all",
    "Observer": "before_run after_run before_layer after_layer on_compile after_compile",
    "MinMax": "save",
}
# The members that are public, by name alone. Users get these classes' instances, and construct only those above.
MEMBERS = {
    "Model": "name layers input_types classes preprocessing added",
    "Trainer": "weights steps history optimizer plan",
    "Builder": "relu relu6 sigmoid softmax flatten",
    "Value": "shape dtype rank apply reshape transpose sum mean sqrt exp log sign clip tanh sigmoid softplus softmax "
    "log_softmax max maximum minimum equal astype stop_gradient",
    "Weight": "name kind shape layers role frozen_because",
    "Dataset": "x y size classes preprocessing",
    "SampleView": "shape dtype",
    "Loss": "terms inputs relates_samples",
    "Output": "value logits spec",
    "OutputSpec": "name shape holds classes",
    "Result": "task trainer facts cautions history comparison is_held_out doubts written",
    "Job": "options fact caution",
    "Recipe": "options rates most_epochs",
    "Listener": "on_fact on_caution on_section on_result",
    "Step": "learning_rate number loss",
    "Event": "layer phase backend operations inputs outputs values results multiply_adds",
    "Compiled": "kind graph sequences offsets shared_bytes lane_bytes lanes",
}
CONSTRUCTED = ("Trainer", "Builder", "Listener")


def pages() -> dict[Path, str]:
    """Returns the up-to-date text of each page that has generated parts."""
    reference, operators = DOCS / "reference.md", DOCS / "operators.md"
    return {
        reference: filled(reference, {"flags": "\n\n".join(_flags()), "python": "\n\n".join(_python())}),
        operators: filled(operators, {"operators": "\n\n".join(_operators())}),
    }


def commands() -> Mapping[str, argparse.ArgumentParser]:
    """Returns the parser of each subcommand."""
    actions = cli.build_parser()._actions
    return next(each for each in actions if isinstance(each, argparse._SubParsersAction)).choices


def _flags() -> Iterator[str]:
    yield "\n".join(
        _item(f"`{name}`", _first_paragraph(parser.description)) for name, parser in commands().items()
    )
    yield "## Flags"
    takers = defaultdict(list)
    for name, parser in commands().items():
        for action in parser._actions:
            if action.option_strings and not action.dest.startswith("help"):
                flags = " ".join([", ".join(action.option_strings), _metavar(action)]).strip()
                takers[flags, (action.help or "") % vars(action)].append(name)
    groups = defaultdict(list)
    for (flags, meaning), names in takers.items():
        groups[", ".join(f"`{name}`" for name in names)].append(_item(f"`{flags}`", _code(meaning)))
    for title, items in groups.items():
        yield f"For {title}:"
        yield "\n".join(items)


def _metavar(action: argparse.Action) -> str:
    if action.nargs == 0:
        return ""
    name = str(action.metavar or "|".join(map(str, action.choices or [action.dest.upper()])))
    return f"[{name}]" if action.nargs == "?" else name


def _code(text: str) -> str:
    """Puts the flags of a help text in backticks, where they are not yet."""
    return re.sub(r"`[^`]*`|(--[a-z][\w-]*)", lambda found: f"`{found[1]}`" if found[1] else found[0], text)


def _python() -> Iterator[str]:
    for suffix in MODULES:
        module = import_module(f"onert_train{suffix}")
        yield f"### {module.__name__}"
        members = {name: getattr(module, name) for name in module.__all__}
        yield "\n".join(
            line for name, each in members.items() if callable(each) for line in _entry(name, each)
        )


def _entry(name: str, member: Any) -> Iterator[str]:
    is_error = inspect.isclass(member) and issubclass(member, Exception)
    is_given = is_error or (name in MEMBERS and name not in CONSTRUCTED)
    summary = _summary(member)
    if name in MEMBERS:
        summary += f" Has {', '.join(f'`{each}`' for each in MEMBERS[name].split())}."
    yield _item(f"`{name}{'' if is_given else _signature(member)}`", summary)
    for each in METHODS.get(name, "").split():
        method = getattr(member, each)
        yield _item(f"`{each}{_signature(method)}`", _summary(method), indent="  ")


def _signature(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain)).replace("'", '"')


def _summary(member: Any) -> str:
    """Returns the docstring's first paragraph."""
    text = _first_paragraph(member.__doc__)
    return "" if text.startswith(f"{member.__name__}(") else text  # A dataclass gets such a one by itself.


def _first_paragraph(text: str | None) -> str:
    return " ".join((text or "").strip().partition("\n\n")[0].split())


def _item(code: str, meaning: str, indent: str = "") -> str:
    return f"{indent}- {code}: {meaning.strip()}".rstrip(": ")


def _operators() -> Iterator[str]:
    formats: dict[str, Mapping[str, Any]] = {".tflite and .circle": TFLITE, "ONNX": ONNX}
    for title, operators in formats.items():
        own = [
            kind for kind, each in operators.items() if each.importer.__module__.startswith("onert_train.")
        ]
        yield f"## {title}"
        yield _listed(f"{len(own)} operators", own)
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        import_module(module.name)
    kinds = [kind for kind in KERNELS if kind.__module__.startswith(f"{ops.__name__}.")]
    yield "## The operations that they become"
    yield "Every operation runs on `reference`. `onert-train inspect` shows each layer's backend."
    yield _listed("Without a native kernel", (x.__name__ for x in kinds if not (x in LOWERINGS or x.is_view)))
    yield _listed(
        "Without a gradient, which matters only between a trainable weight and the loss",
        (kind.__name__ for kind in kinds if not _has_gradient(kind)),
    )


def _has_gradient(kind: type) -> bool:
    return issubclass(kind, Differentiable) and kind.gradient is not Differentiable.gradient


def _listed(title: str, names: Iterable[str]) -> str:
    return textwrap.fill(f"{title}: {', '.join(sorted(names))}.", 120)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
