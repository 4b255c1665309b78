"""What a backend gives the compiler, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from onert_train.backends.memory import Memory, Space
from onert_train.ir import Graph, Op, Operand, Operation, Stage, TensorType
from onert_train.ir.errors import OptionError
from onert_train.ops.rewriting import Rule, rewrite

# Runs an op sequence on these micro-batches: just one, unless the backend `runs_micro_batches`.
Kernel: TypeAlias = Callable[[range], None]


@dataclass(frozen=True)
class Team:
    """How the threads are shared out.

    `lanes` counts the replicas. Micro-batch `s` runs in replica `s % lanes`, and replicas run at once, each with
    its own activations and accumulators.
    """

    threads: int = 1
    lanes: int = 1  # Divides `threads`.

    def threads_for(self, stage: Stage) -> int:
        """Returns how many threads share the work of one operation."""
        return self.threads // self.lanes if stage is Stage.BODY else self.threads


class PartialGraph:
    """One backend's share of a graph, open to rewriting."""

    def __init__(self, graph: Graph, backend: str, watched: Iterable[int] = ()) -> None:
        self._backend = backend
        self._start_from(graph)
        # The caller, an observer or another backend reads these, so they must still be defined after a rewrite.
        self.external_operands = set(graph.outputs).union(
            watched, *(operation.inputs for operation in graph.operations if operation.backend != backend)
        )

    def _start_from(self, graph: Graph) -> None:
        self.graph, self.operands = graph, list(graph.operands)
        self.positions = [at for at, each in enumerate(graph.operations) if each.backend == self._backend]
        self._replacements: dict[int, Sequence[Operation]] = {}

    def rewrite(self, rules: Sequence[Rule]) -> None:
        """Applies rules to this backend's operations, from the last to the first. Positions change."""
        graph = rewrite(
            self.finish(),
            rules,
            backwards=True,
            scope=lambda operation: operation.backend == self._backend,
            external=self.external_operands,
        )
        self._start_from(graph.pruned())

    def add_operand(self, type: TensorType, name: str = "") -> int:
        self.operands.append(Operand(type, name=name))
        return len(self.operands) - 1

    def replace(self, position: int, *operations: Operation) -> None:
        """Puts `operations`, or nothing, in the place of one. Their stages are worked out afterwards."""
        self._replacements[position] = operations

    def finish(self) -> Graph:
        graph = self.graph
        if not self._replacements:
            return graph
        operations = [
            new for at, old in enumerate(graph.operations) for new in self._replacements.get(at, (old,))
        ]
        return Graph(tuple(self.operands), tuple(operations), graph.inputs, graph.outputs)


class BackendContext(ABC):
    """A backend's part in one compilation: it optimizes its share, then generates the kernels."""

    def __init__(self, team: Team) -> None:
        self.team = team

    def optimize(self, part: PartialGraph) -> None:  # noqa: B027 (optional)
        """Fuses operations and adds packing. What depends on weights alone then leaves the body."""

    def scratch_bytes(self, graph: Graph, operation: Operation) -> int:
        """Returns the working memory to plan for one operation, for all the threads that share it."""
        return 0

    def overwritable(self, graph: Graph, operation: Operation) -> Sequence[int]:
        """Returns the inputs that the kernel can write its output over, if they have the output's type."""
        return ()

    @abstractmethod
    def generate(self, graph: Graph, sequence: Sequence[Operation], memory: Memory) -> Kernel:
        """Binds an op sequence to its tensors. Views are left out of the sequence."""

    def wait(self, kernel: Kernel) -> None:  # noqa: B027 (optional)
        """Returns once the last call of one of its kernels has ended, if kernels run asynchronously."""


class Backend(ABC):
    name: ClassVar[str]
    # False if it only runs inference.
    trains: ClassVar[bool] = True
    # Where its tensors lie. None is the host's planned memory, which backends share without copies.
    space: Space | None = None
    # True if its convolutions and pools take [batch, channels, height, width], wrapped in `ChannelsFirst`.
    channels_first = False
    # True if a sequence may hold the whole body and the stages around it. Its kernel then runs the operations
    # before the body once, the body for every micro-batch in all the replicas, and the rest once.
    runs_micro_batches: ClassVar[bool] = False
    # True if its kernels keep within `Memory.resident_weights` as they read their `Op.streamed` inputs.
    evicts_pages: ClassVar[bool] = False

    def __init__(self, option: str = "") -> None:
        """Takes as `option` what follows a colon in the name that the user gave."""
        if option:
            raise OptionError(f"the backend {self.name} takes no options, but was given {option!r}")

    def in_bfloat16(self) -> Backend | None:
        """Returns this backend with its matmuls' factors rounded to bfloat16, or None without hardware for that."""
        return None

    @abstractmethod
    def refusal(self, op: Op, inputs: tuple[TensorType, ...]) -> str | None:
        """Says why this backend cannot run `op` on these types, or None if it can."""

    def allocated_bytes(self, graph: Graph, operation: Operation) -> int | None:
        """Bounds what a kernel allocates beyond its planned scratch. With None, a memory budget is refused."""
        return None

    @abstractmethod
    def context(self, team: Team) -> BackendContext: ...
