"""A rebatched operation equals its copies, run one by one and concatenated."""

from itertools import product

import numpy as np

from onert_train.backends.reference import evaluate
from onert_train.ir import Op
from tests.ops.harness import assert_close, widened
from tests.ops.table import each_row

COPIES = 3


def batch_axes(types):
    """Every way to give each input a batch axis or to share it, but for sharing them all."""
    choices = product(*([None, *range(x.rank)] for x in types))
    return [axes for axes in choices if any(axis is not None for axis in axes)]


def check(sample, axes, rebatched, output_axis):
    draws = [widened(sample.arrays(seed)) for seed in range(COPIES)]
    runs = [[(draws[0] if axis is None else draw)[at] for at, axis in enumerate(axes)] for draw in draws]
    stacked = [
        parts[0] if axis is None else np.concatenate(parts, axis)
        for axis, parts in zip(axes, zip(*runs, strict=True), strict=True)
    ]
    separately = zip(*(evaluate(sample.op, run) for run in runs), strict=True)
    for together, parts in zip(evaluate(rebatched, stacked), separately, strict=True):
        assert_close(together, np.concatenate(parts, output_axis))


@each_row(lambda row: row.kind.rebatch is not Op.rebatch)
def test_rebatching_declines_or_keeps_the_copies_apart(row):
    accepted = 0
    for sample in row.samples:
        for axes in batch_axes(sample.types):
            if (answer := sample.op.rebatch(COPIES, axes, sample.types)) is None:
                continue
            accepted += 1
            try:
                check(sample, axes, *answer)
            except Exception as error:
                error.add_note(f"{sample} as {sample.op}, with batch axes {axes}, became {answer}")
                raise
    assert accepted, "the rule declined every sample, so nothing was compared"
