"""The loss contract: a list of terms over a model's outputs and the loss's own targets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from onert_train.ir import Shape
from onert_train.ir.errors import OptionError
from onert_train.ops.outputs import without_axis
from onert_train.ops.value import Value

Kind: TypeAlias = Literal["regression", "categorical", "binary"]
Per: TypeAlias = Literal["sample", "batch"] | Callable[..., Any]


class Term(NamedTuple):
    """One summand of a loss: the sum of its values over the batch, divided by a count.

    `per` is "sample" for the number of samples, "batch" for no division, or a function that counts in the targets,
    given one NumPy array each. Unless the loss relates samples, it may get a batch in pieces. A count of 0 divides
    by 1.
    """

    name: str
    per: Per = "sample"


class Target(NamedTuple):
    """An array that the user gives with each sample."""

    name: str
    shape: Shape = ()  # Of one sample.
    dtype: Any = "float32"
    bounds: tuple[int, int] | None = None  # Data outside them is refused...
    ignored: int | None = None  # ...but for this value.
    like_output: int | None = None  # It may be stacked and, without bounds, quantized as this output is.


class OutputSpec(NamedTuple):
    """What is known of a model's output before any operation is emitted."""

    name: str
    shape: Shape  # Of one sample.
    holds: str = "unknown"  # Or "logits", or "probabilities".
    activation: str | None = None  # As in `OutputInfo`, or "softmax along another axis".
    class_axis: int = -1  # Counted from the end.

    @property
    def classes(self) -> int:
        return self.shape[self.class_axis]

    @property
    def label_shape(self) -> Shape:
        return without_axis(self.shape, self.class_axis)


@dataclass(frozen=True)
class Output:
    """A model's output for a micro-batch, as [samples, ...]."""

    spec: OutputSpec
    value: Value
    # What its softmax or sigmoid was applied to, or else the value itself. None for bare probabilities.
    logits: Value | None = None
    _moved: dict[int, Value] = field(default_factory=dict, repr=False)

    def classes_last(self, x: Value) -> Value:
        """Moves the class axis of `x`, which is laid out as this output is, to the end."""
        if x.index not in self._moved:
            axes, axis = tuple(range(x.rank)), self.spec.class_axis
            self._moved[x.index] = x.transpose((*without_axis(axes, axis), axes[axis]))
        return self._moved[x.index]


class Loss(ABC):
    """A sum of terms. A subclass sets `terms`, and defines `targets` and `emit`."""

    terms: Sequence[Term] = (Term("loss"),)
    inputs: Sequence[int | str] = ()  # The model's inputs that it reads, by position or name.
    # True runs each batch as one micro-batch. False vouches that no sample's values depend on another sample,
    # and None has that proved.
    relates_samples: bool | None = None
    samples_per_class = 1  # So many of a class share a batch. The class is the first target.
    reads_logits = True  # False saves the analysis of what the outputs hold.
    # It decides which metrics apply by name. Only a loss with one output and one target has a kind.
    kind: Kind | None = None
    ignore_label: int | None = None

    @cached_property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        """Declares the arrays that the user gives as `y`."""

    @abstractmethod
    def emit(
        self, outputs: Sequence[Output], targets: Sequence[Value], inputs: Sequence[Value]
    ) -> Sequence[Value]:
        """Emits each term's values. Like all the arguments, they have the samples along axis 0."""

    def predictions(self, outputs: Sequence[Output], inputs: Sequence[Value]) -> Sequence[Value]:
        """Emits what metrics are given, with the samples along axis 0."""
        return [output.value for output in outputs]

    def derived(self, loss: float) -> dict[str, float]:
        """Returns further scores that follow from the loss over all the data, such as the perplexity."""
        return {}

    def checked(self, term: object, samples: int) -> Value:
        """Returns what was emitted for a term, if that has the samples along axis 0."""
        if not isinstance(term, Value):
            raise OptionError(
                f"the loss {self.name} must return a value made from its arguments, not {term!r}"
            )
        if term.shape[:1] != (samples,):
            raise OptionError(
                f"the loss {self.name} must give each sample's loss, as a rule from that sample alone. Leave axis 0 "
                "as it is, as in (output - target).mean(-1); the trainer averages over the batch"
            )
        return term


class OutputLoss(Loss):
    """One term on one output, which it sees as rows along the last axis. A model with several gets one each.

    The reduction "mean" averages the rows' losses over the batch, and "sum" adds them.
    """

    kind: Kind = "regression"
    relates_samples: bool | None = False

    def __init__(self, *, reduction: str = "mean") -> None:
        if reduction not in ("mean", "sum"):
            raise OptionError(f"the reduction must be 'mean' or 'sum', but is {reduction!r}")
        self.reduction = reduction
        self.terms = (Term("loss", "sample" if reduction == "mean" else "batch"),)

    @abstractmethod
    def rows(self, output: Output, target: Value) -> Value:
        """Emits the loss of each row."""

    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        return [Target(outputs[0].name, outputs[0].shape, like_output=0)]

    def emit(
        self, outputs: Sequence[Output], targets: Sequence[Value], inputs: Sequence[Value]
    ) -> Sequence[Value]:
        rows = self.rows(outputs[0], targets[0])
        return [row_mean(rows) if self.terms[0].per == "sample" else rows]


def row_mean(rows: Value) -> Value:
    """Averages over all axes but the samples'."""
    return rows if rows.type.size == rows.shape[0] else rows.reshape((rows.shape[0], -1)).mean(1)
