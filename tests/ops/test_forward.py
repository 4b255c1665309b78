"""Shape rules and reference kernels, against the oracles."""

import re

import pytest

from onert_train.backends.reference import evaluate
from onert_train.ir import TensorType
from onert_train.ir.errors import ShapeError
from tests.ops.harness import assert_close, oracle_outputs, widened
from tests.ops.table import ROWS, each_sample


@each_sample()
def test_shape_rule_gives_the_oracles_types(row, sample):
    inferred = sample.op.output_types(*map(TensorType.of, widened(sample.arrays())))
    assert list(inferred) == [TensorType.of(y) for y in oracle_outputs(row, sample)]


@pytest.mark.parametrize(
    ("sample", "message"), [rejection for row in ROWS for rejection in row.rejects], ids=str
)
def test_shape_rule_rejects(sample, message):
    with pytest.raises(ShapeError, match=re.escape(message)):
        sample.op.output_types(*sample.types)


@each_sample()
def test_reference_kernel_matches_the_oracle(row, sample):
    for arrays in (sample.arrays(), widened(sample.arrays())):
        before = [x.tobytes() for x in arrays]
        for actual, expected in zip(evaluate(sample.op, arrays), oracle_outputs(row, sample), strict=True):
            assert_close(actual, expected)
        assert [x.tobytes() for x in arrays] == before, "a reference kernel must not change its inputs"
