"""Comparisons, logic and selection."""

from __future__ import annotations

from onert_train.backends.reference.registry import kernels
from onert_train.ops import comparison

kernels(
    {
        comparison.Less: lambda xp, op, a, b: a < b,
        comparison.LessEqual: lambda xp, op, a, b: a <= b,
        comparison.Equal: lambda xp, op, a, b: a == b,
        comparison.And: lambda xp, op, a, b: a & b,
        comparison.Or: lambda xp, op, a, b: a | b,
        comparison.Not: lambda xp, op, x: ~x,
        comparison.Select: lambda xp, op, condition, a, b: xp.where(condition, a, b),
    }
)
