"""Computes an activation's slope with its result, so that the backward pass only multiplies by it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from onert_train.backends.native.commands import Command, Site, integers, lowers, reals
from onert_train.ir import Op, TensorType
from onert_train.ops.maths import Activation, Gelu, HardSwish, LeakyRelu, Silu, Slope
from onert_train.ops.rewriting import Match, Replacement, Rewriter, Rule


@dataclass(frozen=True)
class WithSlope(Op):
    """x to `activation` of x, and its slope there."""

    activation: Activation

    @property
    def name(self) -> str:
        return self.activation.name

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        return x, x


def _take_slope(rewriter: Rewriter, match: Match) -> Replacement:
    """Moves the first Slope that follows an activation of the same input up into it."""
    own, graph = match.operation, rewriter.graph
    op = own.op.activation if isinstance(own.op, Slope) else own.op
    assert isinstance(op, Activation)
    readers = (graph.operations[at] for at in graph.users[own.inputs[0]])
    later = (each for each in readers if (each.backend, each.stage) == (own.backend, own.stage))
    result = next((each for each in later if each.op == op), None)
    slope = next((each for each in later if each.op == Slope(op)), None)
    if result is None or slope is None or result.outputs[0] in rewriter.external:
        return None
    if own is result:
        return own._replace(op=WithSlope(op), outputs=(*result.outputs, *slope.outputs))
    return [] if own is slope else None


SLOPE_RULE = Rule((Activation, Slope), _take_slope)


def _kernel(op: Activation) -> tuple[str, float]:
    match op:
        case Silu(beta):
            return "silu", beta
        case LeakyRelu(alpha):
            return "leaky_relu", alpha
        case Gelu(approximate):
            return "tanh_gelu" if approximate else "gelu", 0
    return "hard_swish", 0


@lowers(Gelu, Silu, HardSwish, LeakyRelu, Slope, WithSlope)
def activate(op: Activation | Slope | WithSlope, site: Site) -> Iterator[Command]:
    kernel, factor = _kernel(op if isinstance(op, Activation) else op.activation)
    size = prod(site.out_shape)
    y = None if isinstance(op, Slope) else (site.out, 0)
    slope = None if isinstance(op, Activation) else (site.outputs[-1], 0)
    yield Command(
        kernel, [y, slope, *site.whole_inputs()], integers(size) + reals(factor), 3 * size, writes=2
    )
