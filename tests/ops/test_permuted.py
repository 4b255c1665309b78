"""A `permuted` rule must commute with transposing the inputs and the output."""

import numpy as np

from onert_train.backends.reference import evaluate
from tests.ops.harness import assert_close
from tests.ops.table import each_sample


def rank(sample):
    return max((x.rank for x in sample.op.output_types(*sample.types)), default=0)


@each_sample(lambda sample: rank(sample) > 1 and sample.op.permuted(tuple(range(rank(sample)))) is not None)
def test_permuted(row, sample):
    order = (*range(1, rank(sample)), 0)
    arrays = sample.arrays()
    transposed = [x.reshape((1,) * (len(order) - x.ndim) + x.shape).transpose(order) for x in arrays]
    (got,), (plain,) = evaluate(sample.op.permuted(order), transposed), evaluate(sample.op, arrays)
    assert_close(got, np.transpose(plain, order))
