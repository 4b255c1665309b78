"""Readings of attributes that several families of operators share."""

from __future__ import annotations

from onert_train.formats.importing.tracing import integers
from onert_train.formats.onnx.operators.node import Node
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ops.value import Value


def choice(node: Node, name: str, default: str, *others: str) -> str:
    chosen = node.string(name, default)
    if chosen not in (default, *others):
        raise UnsupportedError(f"its {name} is {chosen!r}, and not one of {', '.join((default, *others))}")
    return chosen


def listed(node: Node, name: str, given: Value | None) -> list[int]:
    """Integers that are an attribute in older opsets, and an input in newer ones."""
    return list(node.ints(name, ())) if given is None else integers(given, name)


def single(given: Value, role: str) -> int:
    numbers = integers(given, role)
    if len(numbers) != 1:
        raise ShapeError(f"the {role} must be one integer, not {given.type}")
    return numbers[0]
