"""The operation table: the `ROWS` of every module in `rows/`."""

from importlib import import_module
from pathlib import Path

import pytest

from onert_train.ops.base import Differentiable

ROWS = [
    row
    for path in sorted(Path(__file__).with_name("rows").glob("*.py"))
    for row in import_module(f"tests.ops.rows.{path.stem}").ROWS
]


def has_gradient(sample):
    """True if the operation has a gradient rule, and this sample takes real numbers to real numbers."""
    return (
        isinstance(sample.op, Differentiable)
        and type(sample.op).gradient is not Differentiable.gradient
        and any(x.is_float for x in sample.types)
        and sample.op.output_types(*sample.types)[0].is_float
    )


def each_sample(where=lambda sample: True):
    """Runs a test on `row, sample` for every sample that `where` accepts."""
    cases = [
        pytest.param(row, sample, id=f"{number}-{sample}".replace(" ", ""))
        for row in ROWS
        for number, sample in enumerate(row.samples)
        if where(sample)
    ]
    return pytest.mark.parametrize(("row", "sample"), cases)


def each_row(where=lambda row: True):
    return pytest.mark.parametrize(
        "row", [row for row in ROWS if where(row)], ids=lambda row: row.kind.__name__
    )
