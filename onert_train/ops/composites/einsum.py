"""Einstein summation, as matmuls from left to right."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod

from onert_train.ir.errors import ShapeError
from onert_train.ops.composites.shapes import take_range
from onert_train.ops.matmul import MatMul
from onert_train.ops.value import Value

_TERM = re.compile(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?")
_UNNAMED = "76543210"  # Labels for the axes that "..." stands for, which line up from the right.


def einsum(equation: str, factors: Sequence[Value]) -> Value:
    terms, result = _parse(equation, factors)
    sizes: dict[str, int] = {}
    for x, term in zip(factors, terms, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise ShapeError(f"an axis of {equation!r} has both the sizes {sizes[label]} and {size}")
    x, labels = _simplified(factors[0], terms[0], result + "".join(terms[1:]))
    for position in range(1, len(terms)):
        needed = result + "".join(terms[position + 1 :])
        x, labels = _contract(
            x, labels, *_simplified(factors[position], terms[position], labels + needed), needed
        )
    return x.transpose(map(labels.index, result))


def _parse(equation: str, factors: Sequence[Value]) -> tuple[list[str], str]:
    """Returns one label for each axis of each factor, and of the result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    written = left.split(",")
    misfit = ShapeError(f"the equation {equation!r} does not fit {', '.join(str(x.type) for x in factors)}")
    if len(written) != len(factors) or not all(map(_TERM.fullmatch, [*written, result])):
        raise misfit
    terms = [
        term.replace("...", _UNNAMED[len(_UNNAMED) - (x.rank - len(term) + 3) :])
        for term, x in zip(written, factors, strict=True)
    ]
    used = "".join(terms)
    if not arrow:
        result = "..." + "".join(
            sorted(label for label in used if label.isalpha() and used.count(label) == 1)
        )
    result = result.replace("...", "".join(label for label in _UNNAMED if label in used))
    if [len(term) for term in terms] != [x.rank for x in factors] or len(set(result) & set(used)) < len(
        result
    ):
        raise misfit
    return terms, result


def _simplified(x: Value, labels: str, needed: str) -> tuple[Value, str]:
    """Takes the diagonal where a label repeats, and sums the axes that nothing else needs."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = labels.index(label), labels.rindex(label)
            others, size = [axis for axis in range(x.rank) if axis not in pair], x.shape[pair[0]]
            square = x.transpose([*others, *pair]).reshape([*(x.shape[axis] for axis in others), size * size])
            x = take_range(square, len(others), range(0, size * size, size + 1))
            labels = "".join(labels[axis] for axis in others) + label
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.sum(summed), "".join(label for label in labels if label in needed)


def _contract(a: Value, of_a: str, b: Value, of_b: str, needed: str) -> tuple[Value, str]:
    batch = "".join(label for label in of_a if label in of_b and label in needed)
    inner = "".join(label for label in of_a if label in of_b and label not in needed)
    rows = "".join(label for label in of_a if label not in of_b)
    columns = "".join(label for label in of_b if label not in of_a)
    in_a, in_b = dict(zip(of_a, a.shape, strict=True)), dict(zip(of_b, b.shape, strict=True))
    depth = [in_b[label] if in_a[label] == 1 else in_a[label] for label in inner]

    def matrix(x: Value, labels: str, outer: str) -> Value:
        moved = x.transpose(map(labels.index, batch + outer + inner))
        kept = moved.shape[: len(batch + outer)]
        return moved.broadcast_to((*kept, *depth)).reshape(
            (*kept[: len(batch)], prod(kept[len(batch) :]), prod(depth))
        )

    y = matrix(a, of_a, rows).apply(MatMul(transpose_b=True), matrix(b, of_b, columns))
    shape = (*y.shape[:-2], *(in_a[label] for label in rows), *(in_b[label] for label in columns))
    return y.reshape(shape), batch + rows + columns
