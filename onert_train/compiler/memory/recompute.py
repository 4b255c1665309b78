"""Lowers the peak of live bytes by computing activations again instead of keeping them.

It works on a lowered graph, so a fused layer is recomputed as one kernel. A schedule lists the body's operations,
some more than once, and a reader always takes the latest computation of its operand.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onert_train.backends.contract import BackendContext
from onert_train.compiler.costs import cost
from onert_train.compiler.liveness import find_lives, live_bytes, viewed_operands
from onert_train.ir import Graph, Operation, Stage
from onert_train.ops.movement import Reshape

# Each round aims this far below the present peak.
_STRIDE = 0.08
# Chains are this short while such remain. The longer ones reach across a transformer's block with its adapters.
_LONGEST_CHAINS = (12, 48)
# The search ends after this many rounds without a new best, or once the body costs this many times as much.
_PATIENCE = 6
_MOST_COST = 3.0


class _Drop(NamedTuple):
    worth: float  # Bytes saved for each unit of cost.
    saved: int
    value: int
    before: int  # The position of its next reader.
    chain: list[int]  # The operations to run there.
    kept: set[int]  # What they read, which must therefore stay.


class Recomputation:
    """Searches for schedules of the operations in `stages` with ever lower peaks."""

    def __init__(
        self,
        graph: Graph,
        stages: tuple[Stage, ...] = (Stage.BODY,),
        contexts: Mapping[str, BackendContext] | None = None,
    ) -> None:
        operands, owners = graph.operands, viewed_operands(graph)
        running = {at: x for at, x in enumerate(graph.operations) if x.stage in stages and x.op.has_kernel}
        self.schedule = list(running)
        self.original_length = len(running)
        self.added_cost = 0  # Of the repeats in `schedule`.
        self._reads = {at: [*{owners[x]: None for x in each.inputs}] for at, each in running.items()}
        self._costs = {at: cost(graph, each) for at, each in running.items()}
        self._outputs = {at: each.outputs for at, each in running.items()}
        self._bytes = {
            x: operands[x].type.nbytes
            for each in running.values()
            for x in each.outputs[each.op.overwrites :]
            if operands[x].is_planned
        }
        self._scratch = {
            at: operands[x.scratch].type.nbytes for at, x in running.items() if x.scratch is not None
        }
        self._steps = {
            at: (
                [x for x in self._reads[at] if x in self._bytes],
                [x for x in each.outputs if x in self._bytes],
            )
            for at, each in running.items()
        }
        self._overwritable = {
            at: found
            for at, each in running.items()
            if contexts and each.outputs and each.outputs[0] in self._bytes
            if (
                found := {
                    owners[x]
                    for x in contexts[each.backend].overwritable(graph, each)
                    if operands[x].type == operands[each.outputs[0]].type
                }
            )
        }
        outside = [x for each in graph.operations if each.stage not in stages for x in each.inputs]
        self._lasting = {owners[x] for x in (*graph.outputs, *outside)}
        self._overwriter = {
            owners[x]: at for at, each in running.items() for x in each.inputs[: each.op.overwrites]
        }
        repeatable = self._bytes.keys() - self._lasting - self._overwriter.keys()
        self._repeatable = {
            x: at for at, xs in self._outputs.items() if repeatable.issuperset(xs) for x in xs
        }

    def peaks(self) -> Iterator[int]:
        """Changes `schedule` step by step, and yields each new lowest peak. The steps depend on no budget."""
        original, best, misses = sum(self._costs.values()), None, 0
        while self.schedule and misses < _PATIENCE and original + self.added_cost <= _MOST_COST * original:
            lives, end = find_lives(map(self._steps.__getitem__, self.schedule)), len(self.schedule)
            latest = dict(lives)
            for value in self._lasting & latest.keys():
                latest[value].append(end - 1)
            blocks = [(self._bytes[value], uses[0], uses[-1]) for value, uses in lives]
            blocks += [(self._scratch[x], at, at) for at, x in enumerate(self.schedule) if x in self._scratch]
            live = live_bytes(blocks, end)
            # A result that takes its input's place must not hide the real peak.
            for at, nbytes in {
                uses[-1]: self._bytes[value]
                for value, uses in lives
                if value in self._overwritable.get(self.schedule[uses[-1]], ())
            }.items():
                live[at] -= nbytes
            peak = int(live.max())
            if best is None or peak < best:
                best, misses = peak, 0
                yield peak
            else:
                misses += 1
            if not any(self._relieve(lives, int(live.argmax()), _STRIDE * peak, x) for x in _LONGEST_CHAINS):
                return
            self.added_cost = sum(map(self._costs.__getitem__, self.schedule)) - original

    def _relieve(self, lives: list[tuple[int, list[int]]], peak: int, wanted: float, longest: int) -> bool:
        """Drops the cheapest values that merely wait at position `peak`, until `wanted` bytes are saved there."""
        waiting = {value: uses for value, uses in lives if uses[0] <= peak <= uses[-1]}
        drops = [
            drop
            for value, uses in waiting.items()
            if value in self._repeatable and peak not in uses
            if (drop := self._drop(value, next(use for use in uses if use > peak), waiting, longest))
        ]
        # Nothing can be computed again from a weight that has been updated by then.
        position_of = {at: position for position, at in enumerate(self.schedule)}
        expiry = {value: position_of[at] for value, at in self._overwriter.items()}
        drops = [
            drop
            for drop in drops
            if all(drop.before <= expiry.get(x, drop.before) for at in drop.chain for x in self._reads[at])
        ]
        chosen: list[_Drop] = []
        dropped: set[int] = set()
        kept: set[int] = set()
        for drop in sorted(drops, key=lambda drop: -drop.worth):
            if wanted > 0 and drop.value not in kept and dropped.isdisjoint(drop.kept):
                chosen.append(drop)
                dropped.add(drop.value)
                kept |= drop.kept
                wanted -= drop.saved
        self._insert(chosen)
        return bool(chosen)

    def _drop(self, value: int, before: int, waiting: dict[int, list[int]], longest: int) -> _Drop | None:
        """Recomputes from the values that are live at the peak anyway, through any that are not."""
        chain, kept, pending = set[int](), set[int](), [value]
        while pending:
            at = self._repeatable.get(pending.pop())
            if at is None or len(chain) == longest:
                return None
            if at not in chain:
                chain.add(at)
                kept.update(x for x in self._reads[at] if x in waiting)
                pending += [x for x in self._reads[at] if x in self._bytes and x not in waiting]
        worth = self._bytes[value] / sum(map(self._costs.__getitem__, chain))
        return _Drop(worth, self._bytes[value], value, before, sorted(chain), kept)

    def _insert(self, drops: list[_Drop]) -> None:
        chains: dict[int, set[int]] = {}
        for drop in drops:
            chains.setdefault(drop.before, set()).update(drop.chain)
        schedule: list[int] = []
        seen: set[int] = set()
        fresh: set[int] = set()  # Inserted now, so that a later repeat of the same can go.
        for position, at in enumerate(self.schedule):
            chain = sorted(chains.get(position, set()) - fresh)
            schedule += chain
            fresh.update(chain)
            if at in fresh and at in seen:
                fresh.discard(at)
            else:
                schedule.append(at)
            seen.add(at)
        # A computation whose readers all take a later one is left with none.
        needed, kept = set(self._lasting), []
        for at in reversed(schedule):
            outputs = self._outputs[at]
            if not outputs or outputs[0] not in self._repeatable or not needed.isdisjoint(outputs):
                needed.difference_update(outputs)
                needed.update(self._reads[at])
                kept.append(at)
        self.schedule = kept[::-1]


def recompute(graph: Graph, schedule: Sequence[int], stages: tuple[Stage, ...]) -> Graph:
    """Turns a schedule of the operations in `stages` into a graph, with a new operand for each repeat."""
    operands, owners = list(graph.operands), viewed_operands(graph)
    scheduled: list[Operation] = []
    latest: dict[int, int] = {}
    done: set[int] = set()

    def another(operand: int) -> int:
        operands.append(operands[operand])
        return len(operands) - 1

    def read(operand: int, reader: Operation) -> int:
        value = owners[operand]
        if value == operand or value not in latest:
            return latest.get(operand, operand)
        view, shape = another(operand), operands[operand].type.shape
        scheduled.append(
            reader._replace(op=Reshape(shape), inputs=(latest[value],), outputs=(view,), scratch=None)
        )
        return view

    views: dict[int, list[Operation]] = {}
    for each in graph.operations:
        if each.stage in stages and each.op.is_view:
            views.setdefault(graph.producer.get(graph.viewed(each.outputs[0]), -1), []).append(each)
    scheduled += [
        view._replace(stage=stages[0])
        for at, group in views.items()
        if at < 0 or graph.operations[at].stage not in stages
        for view in group
    ]
    stage = stages[0]
    for at in schedule:
        operation = graph.operations[at]
        stage = max(stage, operation.stage)
        if operation.stage is not stage:
            operation = operation._replace(stage=stage)
        if (inputs := tuple([read(x, operation) for x in operation.inputs])) != operation.inputs:
            operation = operation._replace(inputs=inputs)
        if at in done:
            latest.update({x: another(x) for x in operation.outputs})
            scratch = None if operation.scratch is None else another(operation.scratch)
            operation = operation._replace(
                outputs=tuple([latest[x] for x in operation.outputs]), scratch=scratch
            )
        scheduled += [operation, *(view._replace(stage=stage) for view in views.pop(at, ()))]
        done.add(at)
    before = [each for each in graph.operations if each.stage < stages[0]]
    after = [each for each in graph.operations if each.stage > stages[-1]]
    return replace(graph, operands=tuple(operands), operations=(*before, *scheduled, *after)).pruned()
