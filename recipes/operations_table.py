"""Rewrites the tables of docs/operations.md from the registries: python recipes/operations_table.py"""

from __future__ import annotations

import pkgutil
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from onert_train import ops
from onert_train.backends.native.commands import LOWERINGS
from onert_train.backends.reference.registry import KERNELS
from onert_train.formats.onnx.operators import OPERATORS as ONNX
from onert_train.formats.tflite.operators import OPERATORS as TFLITE
from onert_train.ir import Op
from onert_train.ops.base import Differentiable

PAGE = Path(__file__).parents[1] / "docs" / "operations.md"
MARK = "<!-- The rest is written by recipes/operations_table.py. -->\n"


def page() -> str:
    """The page as it should be."""
    sections = [*_format(".tflite and .circle", TFLITE), *_format("ONNX", ONNX), *_operations()]
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(f"\n{each}\n" for each in sections)


def _format(title: str, operators: Mapping[str, Any]) -> Iterator[str]:
    families = defaultdict(list)
    for kind, operator in sorted(operators.items()):
        if operator.importer.__module__.startswith("onert_train."):  # Not those of other packages.
            families[_family(operator.importer)].append(kind)
    yield f"## {title}"
    yield f"{sum(map(len, families.values()))} operators."
    yield _table(("Family", "Operators"), ((name, ", ".join(families[name])) for name in sorted(families)))


def _operations() -> Iterator[str]:
    for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        import_module(module.name)
    kinds = [kind for kind in KERNELS if kind.__module__.startswith(f"{ops.__name__}.")]
    rows = [
        (_family(kind), kind.__name__, _mark(_has_gradient(kind)), _mark(kind in LOWERINGS or kind.is_view))
        for kind in kinds
    ]
    yield "## The operations that they become"
    yield textwrap.fill(
        "Each runs on `reference`. A native kernel may take only some types and axes, and `native` also has fused "
        "kernels of its own. An operation without a gradient is an obstacle only where one must pass through it.",
        120,
    )
    yield _table(("Family", "Operation", "Gradient", "Native kernel"), sorted(rows))


def _has_gradient(kind: type[Op]) -> bool:
    return issubclass(kind, Differentiable) and kind.gradient is not Differentiable.gradient


def _family(member: Any) -> str:
    return str(member.__module__).rpartition(".")[2].capitalize()


def _mark(holds: bool) -> str:
    return "yes" if holds else "no"


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


if __name__ == "__main__":
    PAGE.write_text(page())
