"""Rewrites the manual's flag reference, API reference and operator tables from the package: make docs"""

from __future__ import annotations

import inspect
import pkgutil
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from onert_train import ops
from onert_train.backends.native.commands import LOWERINGS
from onert_train.backends.reference.registry import KERNELS
from onert_train.cli import COMMANDS, command_module
from onert_train.cli.flags.spelling import negated, with_flags
from onert_train.formats.onnx.operators import OPERATORS as ONNX
from onert_train.formats.tflite.operators import OPERATORS as TFLITE
from onert_train.ops.base import Differentiable
from onert_train.tasks.job.options import TABLE, flag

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
    "Job": "options fact caution once",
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


def _spelled(name: str) -> str:
    """Returns an option's flag as users write it."""
    return negated(name) if TABLE[name].default is True else flag(name)


def _flags() -> Iterator[str]:
    groups = defaultdict(list)
    for name, option in TABLE.items():
        groups[option.group].append(name)
    takers = Counter(name for command in map(command_module, COMMANDS) for name in command.FLAGS.names)
    ungrouped = [name for name in (*groups.pop("model"), *groups.pop("this command")) if name != "model"]
    own = [name for name in ungrouped if takers[name] < 3]  # These are described under their commands.
    for title in COMMANDS:
        command = command_module(title)
        flags = command.FLAGS
        whole = [group for group, names in groups.items() if set(names) <= set(flags.names)]
        apart = [name for name in flags.names if name in own or name in flags.help]
        rest = [x for x in flags.names if x != "model" and x not in apart and TABLE[x].group not in whole]
        taken = ", ".join([*(f"*{group}*" for group in whole), *(f"`{_spelled(name)}`" for name in rest)])
        yield f"**`{title}`**: {_first_paragraph(command.__doc__)} Takes {taken}."
        if apart:
            yield "\n".join(_flag(name, flags.help.get(name, TABLE[name].help)) for name in apart)
    yield "## Flags"
    for group, names in {**groups, "other": [name for name in ungrouped if name not in own]}.items():
        yield f"*{group.capitalize()}*"
        yield "\n".join(_flag(name, TABLE[name].help) for name in names)


def _flag(name: str, meaning: str) -> str:
    option = TABLE[name]
    is_negatable = not option.metavar and option.default is not False
    usage = f"{flag(name)}, {negated(name)}" if is_negatable else f"{flag(name)} {option.metavar}".strip()
    return _item(f"`{usage}`", _code(with_flags(meaning)) + " (may be repeated)" * option.repeats)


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
