"""Every stage between a model's graph and its memory plan, in order. No other module orders passes.

`make_trainable` and `split_frozen` give the graphs that a trainer compiles. `compile` then goes through:

| Stage         | Needs               | Leaves                                                             |
| ------------- | ------------------- | ------------------------------------------------------------------ |
| modes         | a graph as imported | dropout and batch statistics as plain operations, where they apply |
| `_simplified` | the backends        | unfused composites in parts, in the fastest form; once for a graph |
| integers      | the trained weights | frozen 8-bit layers as integer operations                          |
| `_trace`      | a micro-batch size  | the trainable graph (forward, loss, backward, update), placed      |
| `_lower`      | a replica count     | a candidate: fused kernels and their scratch, in linear order      |
| `plan`        | a candidate         | an artifact: op sequences, and a place in memory for each operand  |

Under a memory budget, `fit_budget` repeats the last three with other `Choices`. If nothing fits a limit, `page`
takes the place of `plan`. Verification comes last.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Concatenate, NamedTuple, ParamSpec
from weakref import WeakKeyDictionary, WeakSet

from onert_train.backends.contract import Team
from onert_train.backends.memory import REPLICA, SHARED
from onert_train.compiler.artifact import Artifact, Candidate, MemoryPlan, Paging
from onert_train.compiler.lowering.in_place import join_in_place, write_in_place
from onert_train.compiler.lowering.lowered_graph import LoweredGraph, add_scratch, optimize
from onert_train.compiler.lowering.micro_batches import Choices, can_run_replicas, fastest_choices, unpadded
from onert_train.compiler.lowering.order import linearize, precompute_setup, prepare_in_body, update_early
from onert_train.compiler.lowering.permutes import insert_permutes
from onert_train.compiler.lowering.placement import (
    backends_by_layer,
    decompose_unfused,
    integer_support,
    place,
)
from onert_train.compiler.lowering.sequences import find_sequences
from onert_train.compiler.memory.budget import fit_budget
from onert_train.compiler.memory.footprint import (
    GRADIENTS,
    PACKED,
    fixed_bytes,
    large_constants,
    with_arena,
    with_paging,
)
from onert_train.compiler.memory.half_precision import describe_format, roundable, save_in_16_bits
from onert_train.compiler.memory.plan import plan_memory
from onert_train.compiler.memory.planners import PLANNERS
from onert_train.compiler.memory.verifier import verify_no_races, verify_paging, verify_plan
from onert_train.compiler.passes.attention import recognise_attention, stop_blind_gradients
from onert_train.compiler.passes.constants import make_variables
from onert_train.compiler.passes.frozen import Halves, cut_off_frozen
from onert_train.compiler.passes.modes import inference_mode, with_batch_statistics, with_dropout
from onert_train.compiler.passes.output_layer import fuse_output_layer
from onert_train.compiler.passes.outputs import separate_outputs
from onert_train.compiler.passes.quantization import (
    with_master_weights,
    with_rounded_biases,
    with_variable_ranges,
    without_rounding,
)
from onert_train.compiler.passes.rebatch import rebatch
from onert_train.compiler.passes.simplify import simplify
from onert_train.compiler.passes.transformers import keep_batch_first, save_attention_weights
from onert_train.compiler.passes.transposes import put_channels_first
from onert_train.compiler.passes.unread_rows import skip_unread_rows
from onert_train.compiler.target import Target
from onert_train.compiler.training.interface import StepInterface
from onert_train.compiler.training.objective import Objective
from onert_train.compiler.training.trainable_graph import build_trainable_graph
from onert_train.ir import Graph, Storage, verify
from onert_train.ir.errors import DataError
from onert_train.ir.quantization import Quantization
from onert_train.ir.types import ceil_div
from onert_train.ops.composite import Composite
from onert_train.ops.quantization import FakeQuantize

Arguments = ParamSpec("Arguments")

# The passes that only save time or memory, and so may be named in `Target.skipped`.
OPTIONAL_PASSES = frozenset(
    {"simplify", "update_early", "fuse", "prepare_in_body", "recompute", "save_in_16_bits"}
    | {"fuse_output_layer", "join_in_place", "write_in_place", "run_in_integers"}
)

# Training, evaluation and prediction compile the same graph, and share its simple form while it lives.
# There is one for each set of composites that stay whole.
_SIMPLE_FORMS: WeakKeyDictionary[Graph, dict[frozenset[tuple[int, ...]], Graph]] = WeakKeyDictionary()
_ALREADY_SIMPLE: WeakSet[Graph] = WeakSet()


class Batch(NamedTuple):
    """The samples of one step, and how the layers treat them."""

    size: int = 1
    model_batch_size: int = 1  # The samples in one invocation of the graph.
    dropout: bool = False
    statistics: Sequence[int] = ()  # Their layers normalise by the batch's own statistics, and update these.


_ONE_INVOCATION = Batch()


def make_trainable(
    tied: Graph, weights: Sequence[int], statistics: Sequence[int], ranges: Mapping[str, Quantization] | None
) -> Graph:
    """Turns the weights, statistics and activation ranges into variables. Without `ranges`, nothing is rounded."""
    graph = with_master_weights(tied, weights, ranges is not None)
    graph = make_variables(graph, [*weights, *statistics])
    if ranges is None:
        return without_rounding(graph)
    return with_rounded_biases(with_variable_ranges(graph, ranges), tied)


def split_frozen(
    graph: Graph, target: Target, batch: Batch, kept_inputs: Sequence[int] = ()
) -> Halves | None:
    """Splits the graph into a frozen backbone and a trainable tail, if caching the features between them pays."""
    if batch.statistics or takes_dropout_keys(graph, batch):
        # Simplifying would fix these layers in inference mode.
        return cut_off_frozen(graph, batch.model_batch_size, batch.dropout, kept_inputs)
    variables = [at for at, x in enumerate(graph.operands) if x.storage is Storage.VARIABLE]
    halves = cut_off_frozen(_simplified(graph, target, variables), batch.model_batch_size, False, kept_inputs)
    _ALREADY_SIMPLE.update(halves or ())
    return halves


def takes_dropout_keys(graph: Graph, batch: Batch) -> bool:
    """Tells whether the compiled step has one more input, with a key for each sample."""
    return batch.dropout and with_dropout(graph, batch.model_batch_size).inputs != graph.inputs


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the cycle collector, which would scan large graphs again and again, and find no cycle in them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def compile(
    graph: Graph, objective: Objective | None, target: Target, batch: Batch = _ONE_INVOCATION
) -> Artifact:
    """Compiles a step, or inference if there is no objective. Allocates no tensor and generates no kernel."""
    if takes_dropout_keys(graph, batch):
        graph = with_dropout(graph, batch.model_batch_size)
    if objective is not None and batch.statistics:
        graph, statistics = with_batch_statistics(
            _whole_batch(graph, batch, "batch statistics need"), batch.statistics
        )
        objective = replace(objective, statistics=statistics if objective.update else ())
        batch = batch._replace(model_batch_size=batch.size)
    measured = [each.measured for each in objective.statistics] if objective else []
    trained = objective.weights if objective else ()
    graph = stop_blind_gradients(_simplified(target.show("model", graph), target, trained, measured), trained)
    if objective is not None and objective.relates_samples:
        graph = _whole_batch(graph, batch, "a loss that relates samples needs")
        batch = batch._replace(model_batch_size=batch.size)

    if "run_in_integers" not in target.skipped and any(
        isinstance(x.op, FakeQuantize) for x in graph.operations
    ):
        from onert_train.compiler.passes.integers import run_in_integers

        accepts = integer_support(graph, target)
        graph = run_in_integers(
            graph, trained, accepts, is_watched=target.shows_values, refuses_nan=objective is not None
        )
    is_bounded = target.memory_budget or target.memory_limit or target.constants_in_rom
    if objective is not None and objective.saved_activations == "float32" and not is_bounded:
        graph = save_attention_weights(graph)

    stages = _Stages(graph, objective, target, batch)
    artifact = fit_budget(stages.fastest(), stages.lower, stages.plan, stages.page, target)

    lowered, memory = artifact.lowered, artifact.memory
    verify(target.show("lowered", lowered.graph))
    verify_plan(lowered.graph, memory.places, {SHARED: memory.shared_bytes, REPLICA: memory.replica_bytes})
    verify_paging(lowered.graph, artifact.paging)
    verify_no_races(lowered.graph, memory.places, lowered.unordered)
    return artifact


class _Stages:
    """The stages that depend on `Choices`."""

    def __init__(self, graph: Graph, objective: Objective | None, target: Target, batch: Batch) -> None:
        self._graph, self._objective, self._target, self._batch = graph, objective, target, batch
        self._invocations = ceil_div(batch.size, batch.model_batch_size)
        self._format = objective.saved_activations if objective else "float32"
        self._traced: dict[tuple[int, bool], tuple[Graph, StepInterface | None] | None] = {}
        self._lowered: dict[Choices, Candidate | None] = {}

    def fastest(self) -> Candidate:
        """Returns the candidate to take if memory allows."""
        choices = fastest_choices(place(self._graph, self._target), self._invocations, self._target)
        return next(filter(None, map(self.lower, choices)))

    def lower(self, choices: Choices) -> Candidate | None:
        """Returns the candidate for these choices, or None if the step cannot run that way."""
        if not self._target.pads:
            choices = unpadded(choices, self._invocations)
        plain = choices._replace(packs_late=False, sets_up_late=False)
        if plain not in self._lowered:
            self._lowered = {plain: self._lower(plain)}  # A search asks for each twice in a row.
        if (candidate := self._lowered[plain]) is None or not choices.packs_late:
            return candidate
        frozen = large_constants(candidate.graph) if choices.sets_up_late else ()
        graph = self._optional(prepare_in_body, candidate.graph, choices.optimizer_in_backward, frozen)
        sizes = fixed_bytes(graph, self._target, choices.replicas, candidate.micro_batches)
        return replace(candidate, choices=choices, graph=graph, fixed_bytes=sizes)

    def _trace(
        self, invocations: int, optimizer_in_backward: bool
    ) -> tuple[Graph, StepInterface | None] | None:
        """Returns the placed graph of one micro-batch."""
        objective, target = self._objective, self._target
        update = objective.update if objective else None
        if optimizer_in_backward and (update is None or update.accumulates or update.is_all_or_nothing):
            return None
        if (graph := rebatch(self._graph, invocations)) is None:
            return None
        if objective is None:
            return place(separate_outputs(graph), target), None
        objective = replace(objective, optimizer_in_backward=optimizer_in_backward)
        samples, weights = invocations * self._batch.model_batch_size, objective.weights

        def with_fused_losses(forward: Graph) -> Graph:
            return decompose_unfused(self._optional(fuse_output_layer, forward, weights), target, weights)

        step = build_trainable_graph(graph, objective, samples, with_fused_losses)
        # Gradient rules may emit composites too.
        return place(target.show("trainable", decompose_unfused(step.graph, target)), target), step.interface

    def _lower(self, choices: Choices) -> Candidate | None:
        target, key = self._target, (choices.invocations, choices.optimizer_in_backward)
        if key not in self._traced:
            self._traced = {key: self._trace(*key)}  # Replica counts share it.
        if (traced := self._traced[key]) is None:
            return None
        placed, interface = traced
        graph = linearize(placed)
        if choices.replicas > 1 and not can_run_replicas(graph, target):
            return None
        if choices.optimizer_in_backward:
            graph = self._optional(update_early, graph)
        # Decided on the plain operations, which fusion hides.
        may_round = roundable(graph, self._format)
        used = {operation.backend for operation in target.show("placed", graph).operations}
        if channels_first := {name for name in used if target.backends[name].channels_first}:
            graph = target.show(
                "layouts", linearize(place(put_channels_first(graph, channels_first), target))
            )
        if any(map(target.space_of, used)):
            graph = target.show("permutes", linearize(insert_permutes(graph, target.space_of)))
        team, used = Team(target.threads, choices.replicas), {each.backend for each in graph.operations}
        contexts = {name: backend.context(team) for name, backend in target.backends.items() if name in used}
        graph = optimize(graph, contexts, target)
        graph = with_setup = add_scratch(graph, contexts)
        if target.constants_in_rom:
            graph = precompute_setup(graph)
        micro_batches = max(ceil_div(self._invocations, choices.invocations), choices.replicas)
        return Candidate(
            choices=choices,
            graph=graph,
            contexts=contexts,
            invocations=self._invocations,
            micro_batches=micro_batches,
            interface=interface,
            backends_by_layer=backends_by_layer(placed),
            roundable=may_round,
            fixed_bytes=fixed_bytes(graph, target, choices.replicas, micro_batches),
            with_setup=with_setup if target.constants_in_rom else None,
        )

    def plan(self, candidate: Candidate, schedule: Sequence[int] = ()) -> Artifact:
        """Plans a candidate's memory. A `schedule` lists its operations with those to recompute repeated."""
        graph, choices, target = candidate.graph, candidate.choices, self._target
        if schedule:
            from onert_train.compiler.memory.recompute import recompute

            graph = self._optional(recompute, graph, schedule, choices.scheduled_stages)
        lowered, memory = self._allot(graph, candidate)
        if candidate.roundable:
            halved = self._allot(
                self._optional(save_in_16_bits, graph, candidate.roundable, target), candidate
            )
            lowered, memory = min((lowered, memory), halved, key=lambda each: each[1].replica_bytes)
        return self._artifact(candidate, lowered, memory, Paging())

    def page(self, candidate: Candidate, schedule: Sequence[int], goal: int) -> Artifact:
        """Plans as `plan` does, and pages what should bring the peak down to `goal`."""
        from onert_train.compiler.memory.paging import page

        graph, target = candidate.graph, self._target
        fixed = with_paging(candidate.fixed_bytes, graph, target, Paging())
        if schedule:
            from onert_train.compiler.memory.recompute import recompute

            graph = self._optional(recompute, graph, schedule, candidate.choices.scheduled_stages)
        if candidate.roundable:
            graph = self._optional(save_in_16_bits, graph, candidate.roundable, target)
        room = goal - sum(fixed.values()) + fixed[GRADIENTS] + fixed[PACKED] + sum(target.pageable.values())
        in_place = self._optional(write_in_place, graph, candidate.contexts)
        graph, paging = page(graph, in_place, candidate, target.pageable, room)
        candidate = replace(
            candidate,
            contexts={**candidate.contexts, "builtin": target.backends["builtin"].context(Team(1, 1))},
            fixed_bytes=with_paging(
                fixed_bytes(graph, target, 1, candidate.micro_batches), graph, target, paging
            ),
        )
        return self._artifact(candidate, *self._allot(graph, candidate), paging)

    def _artifact(
        self, candidate: Candidate, lowered: LoweredGraph, memory: MemoryPlan, paging: Paging
    ) -> Artifact:
        choices = candidate.choices
        return Artifact(
            kind=self._objective.kind if self._objective else "inference",
            target=self._target,
            choices=choices,
            lowered=lowered,
            memory=memory,
            interface=candidate.interface,
            model_inputs=len(self._graph.inputs),
            micro_batches=candidate.micro_batches,
            bytes_by_kind=with_arena(candidate.fixed_bytes, memory, choices.replicas),
            backends_by_layer=candidate.backends_by_layer,
            savings=describe_format(lowered.graph, self._format),
            with_setup=candidate.with_setup,
            paging=paging,
        )

    def _allot(self, graph: Graph, candidate: Candidate) -> tuple[LoweredGraph, MemoryPlan]:
        target, is_linear = self._target, self._target.executor == "linear"
        graph = self._optional(join_in_place, graph)
        if is_linear:
            graph = self._optional(write_in_place, graph, candidate.contexts)
        team = Team(target.threads, candidate.choices.replicas)
        lowered = LoweredGraph(graph, find_sequences(graph, target), candidate.contexts, team, is_linear)
        return lowered, plan_memory(graph, PLANNERS[target.planner], lowered.unordered)

    def _optional(
        self,
        run: Callable[Concatenate[Graph, Arguments], Graph],
        graph: Graph,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Graph:
        assert run.__name__ in OPTIONAL_PASSES
        return graph if run.__name__ in self._target.skipped else run(graph, *args, **kwargs)


def _whole_batch(graph: Graph, batch: Batch, reason: str) -> Graph:
    invocations, spare = divmod(batch.size, batch.model_batch_size)
    if spare or (whole := rebatch(graph, invocations)) is None:
        raise DataError(
            f"{reason} all {batch.size} samples in one run, and the model takes "
            f"{batch.model_batch_size}. Export it with a dynamic batch size"
            + (", or keep the stored statistics" if batch.statistics else "")
        )
    return whole


def _simplified(
    graph: Graph, target: Target, trained: Sequence[int], also_needed: Sequence[int] = ()
) -> Graph:
    parts = decompose_unfused(graph, target, trained)
    if "simplify" in target.skipped:
        return inference_mode(parts)
    if graph in _ALREADY_SIMPLE:
        return parts
    forms = _SIMPLE_FORMS.setdefault(graph, {})
    whole = frozenset(each.outputs for each in parts.operations if isinstance(each.op, Composite))
    if whole not in forms:
        wider = replace(parts, outputs=(*graph.outputs, *also_needed))
        forms[whole] = replace(simplify(wider), outputs=graph.outputs)
    # Both passes below take away values that layers give.
    if target.shows_values:
        return forms[whole]
    wider = replace(forms[whole], outputs=(*graph.outputs, *also_needed))
    shorter = skip_unread_rows(recognise_attention(wider, target, trained))
    if shorter is wider:
        return forms[whole]
    # Neither pass is worth the loss of micro-batches.
    candidates = (keep_batch_first(shorter), shorter, wider)
    best = next((each for each in candidates if rebatch(each, 2) is not None), shorter)
    return replace(best, outputs=graph.outputs)
