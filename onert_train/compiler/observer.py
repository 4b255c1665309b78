"""The interface through which observers watch compilation and runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from onert_train.ir import Array, Graph, Origin, TensorType


@dataclass(frozen=True)
class Event:
    """One kernel call: consecutive operations of one layer, phase and backend, on one micro-batch of the batch."""

    layer: Origin
    phase: str  # "forward", "backward" or "update".
    backend: str
    operations: tuple[str, ...]  # Their names.
    inputs: tuple[TensorType, ...]  # What they take from other kernels, weights included.
    outputs: tuple[TensorType, ...]  # What they give to other kernels.
    # The arrays of `outputs`. Call it in `after_layer` only, and copy what you keep.
    values: Callable[[], list[Array]] = field(repr=False, compare=False)
    # The positions among `outputs` of what the model's layer itself gives. Complete only with `needs_values`.
    results: tuple[int, ...] = ()
    multiply_adds: int = 0  # Of its convolutions and matrix products.


@dataclass(frozen=True)
class Compiled:
    """The outcome of one compilation."""

    kind: str  # As in `before_run`.
    graph: Graph
    sequences: tuple[tuple[int, ...], ...]  # For each kernel, the positions of its operations.
    offsets: Mapping[int, tuple[str, int]]  # For each operand in the arena: "shared" or "lane", and bytes.
    shared_bytes: int
    lane_bytes: int
    lanes: int


class Observer:
    """Override what you need. The Parallel executor calls the layer methods from several threads at once."""

    # True keeps backends from fusing one layer into the next, so that each layer's result can be seen.
    needs_values = False

    @property
    def watches_layers(self) -> bool:
        """Tells whether a layer method is overridden. If none is, the step runs as it would unobserved."""
        kind = type(self)
        return kind.before_layer is not Observer.before_layer or kind.after_layer is not Observer.after_layer

    def on_compile(self, stage: str, graph: Graph) -> None:
        """Is shown the graph after each stage of each compilation, of which "model" is the first."""

    def after_compile(self, compiled: Compiled) -> None:
        """Receives the op sequences and the memory plan of a finished compilation."""

    def before_run(self, kind: str, inputs: list[Array]) -> None:
        """Runs as a batch starts. `kind` is "inference", "training", "evaluation" or "gradients"."""

    def after_run(self) -> None:
        """Runs when the batch has ended, even if by an error."""

    def before_layer(self, event: Event) -> None:
        """Runs just before a kernel."""

    def after_layer(self, event: Event) -> None:
        """Runs once the kernel's results are complete, on an asynchronous backend too."""
