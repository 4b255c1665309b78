"""The table covers every operation, and each row is about its own operation."""

import pkgutil
from importlib import import_module

import onert_train.ops
from onert_train.backends.reference.registry import KERNELS
from onert_train.ir import Op
from onert_train.ops.base import Unsupported
from onert_train.ops.composite import Composite
from onert_train.ops.composites.recurrent import RecurrentGradient, SavingRecurrent
from onert_train.ops.control import Deferred, If, NonZero, While, WhileGradient
from onert_train.ops.detection import DetectionPostProcess
from onert_train.ops.elementwise import StopGradient
from onert_train.ops.external import JaxCall
from onert_train.ops.layout import ChannelsFirst, Permute, Reshaped
from onert_train.ops.quantization import FakeHalf, FakeQuantize
from tests.ops.table import ROWS, each_row, has_gradient

# These mark a place, or wrap or move what others compute. The tests of lowering and of optax run them.
NO_ARITHMETIC = {WhileGradient, Unsupported, ChannelsFirst, Permute, Reshaped, JaxCall}
# `builtin` runs these, and the tests of control flow and of dynamic shapes hold them against LiteRT.
NO_ARITHMETIC |= {If, While, Deferred, NonZero}
# The tests of detection hold it against LiteRT.
NO_ARITHMETIC |= {DetectionPostProcess}
# Only `native` has these, and its tests hold them against the unrolled layers.
NO_ARITHMETIC |= {SavingRecurrent, RecurrentGradient}


def concrete_operations():
    """Those in `onert_train.ops` that have a kernel, or that nothing derives from."""
    modules = pkgutil.walk_packages(onert_train.ops.__path__, "onert_train.ops.")
    kinds = {
        kind
        for module in modules
        for kind in vars(import_module(module.name)).values()
        if isinstance(kind, type) and issubclass(kind, Op) and kind.__module__ == module.name
    }
    bases = {base for kind in kinds for base in kind.__mro__[1:]}
    leaves = {kind for kind in kinds - bases if not issubclass(kind, Composite)}  # Their parts have the rows.
    return (leaves | kinds.intersection(KERNELS)) - NO_ARITHMETIC


def test_every_operation_has_exactly_one_row():
    assert sorted(row.kind.__name__ for row in ROWS) == sorted(
        kind.__name__ for kind in concrete_operations()
    )


@each_row()
def test_samples_are_of_the_rows_operation(row):
    assert {type(sample.op) for sample in row.samples} == {row.kind}
    assert all(type(sample.op) is row.kind for sample, _ in row.rejects)


# These gradients are conventions, not slopes.
@each_row(
    lambda row: any(map(has_gradient, row.samples)) and row.kind not in (FakeQuantize, FakeHalf, StopGradient)
)
def test_a_gradient_rule_has_a_sample_for_finite_differences(row):
    assert any(sample.smooth and has_gradient(sample) for sample in row.samples)
