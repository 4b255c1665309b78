"""Lowers the peak of live bytes by computing activations again instead of keeping them.

It works on a lowered graph, so a fused layer is recomputed as one kernel. A schedule lists the body's operations,
some more than once, and a reader always takes the latest computation of its operand.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from onert_train.compiler.costs import cost
from onert_train.ir import Graph, Operation, Stage
from onert_train.ops.movement import Reshape

# Each round aims this far below the present peak.
_STRIDE = 0.08
_LONGEST_CHAIN = 12
# The search ends after this many rounds without a new best, or once the body costs this many times as much.
_PATIENCE = 6
_MOST_COST = 3.0


class _Life(NamedTuple):
    value: int
    uses: list[int]  # Positions in the schedule. The first computes it.


class _Drop(NamedTuple):
    worth: float  # Bytes saved for each unit of cost.
    saved: int
    value: int
    before: int  # The position of its next reader.
    chain: list[int]  # The operations to run there.
    kept: set[int]  # What they read, which must therefore stay.


class Recomputation:
    def __init__(self, graph: Graph, stages: tuple[Stage, ...] = (Stage.BODY,)) -> None:
        self._graph, self._stages = graph, stages
        operations = graph.operations
        self.schedule = [
            at for at, each in enumerate(operations) if each.stage in stages and each.op.has_kernel
        ]
        self._reads = {at: [*dict.fromkeys(map(graph.viewed, operations[at].inputs))] for at in self.schedule}
        self._costs = {at: cost(graph, operations[at]) for at in self.schedule}
        self._bytes = {
            output: graph.operands[output].type.nbytes
            for at in self.schedule
            for output in operations[at].outputs[operations[at].op.overwrites :]
            if graph.operands[output].is_planned
        }
        outside = [x for each in operations if each.stage not in stages for x in each.inputs]
        self._lasting = {graph.viewed(operand) for operand in (*graph.outputs, *outside)}
        self._overwriter = {
            graph.viewed(x): at
            for at in self.schedule
            for x in operations[at].inputs[: operations[at].op.overwrites]
        }
        self._repeatable = {
            operations[at].outputs[0]: at
            for at in self.schedule
            if len(operations[at].outputs) == 1
            and operations[at].outputs[0] in self._bytes
            and operations[at].outputs[0] not in self._lasting
            and operations[at].outputs[0] not in self._overwriter
        }
        self.original_length = len(self.schedule)

    def peaks(self) -> Iterator[int]:
        """Changes `schedule` step by step, and gives each new lowest peak. The steps do not depend on any budget."""
        allowed, best, misses = _MOST_COST * sum(self._costs.values()), None, 0
        while (
            self.schedule
            and misses < _PATIENCE
            and sum(map(self._costs.__getitem__, self.schedule)) <= allowed
        ):
            lives = self._lives()
            live = self._live_bytes(lives)
            if best is None or max(live) < best:
                best, misses = max(live), 0
                yield best
            else:
                misses += 1
            if not self._relieve(lives, live.index(max(live)), _STRIDE * max(live)):
                return

    def _lives(self) -> list[_Life]:
        lives: list[_Life] = []
        latest: dict[int, list[int]] = {}
        for position, at in enumerate(self.schedule):
            for value in self._reads[at]:
                if value in latest:
                    latest[value].append(position)
            for value in self._graph.operations[at].outputs:
                if value in self._bytes:
                    latest[value] = [position]
                    lives.append(_Life(value, latest[value]))
        for value in self._lasting & latest.keys():
            latest[value].append(len(self.schedule) - 1)
        return lives

    def _live_bytes(self, lives: list[_Life]) -> list[int]:
        changes = [0] * (len(self.schedule) + 1)
        for value, uses in lives:
            changes[uses[0]] += self._bytes[value]
            changes[uses[-1] + 1] -= self._bytes[value]
        scratches = (self._graph.operations[at].scratch for at in self.schedule)
        return [
            live + (0 if scratch is None else self._graph.operands[scratch].type.nbytes)
            for live, scratch in zip(accumulate(changes), scratches, strict=False)
        ]

    def _relieve(self, lives: list[_Life], peak: int, wanted: float) -> bool:
        """Drops the cheapest values that merely wait at position `peak`, until `wanted` bytes are saved there."""
        waiting = {value: uses for value, uses in lives if uses[0] <= peak <= uses[-1]}
        drops = [
            drop
            for value, uses in waiting.items()
            if value in self._repeatable and peak not in uses
            if (drop := self._drop(value, next(use for use in uses if use > peak), waiting))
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

    def _drop(self, value: int, before: int, waiting: dict[int, list[int]]) -> _Drop | None:
        """Recomputes from the values that are live at the peak anyway, through any that are not."""
        chain, kept, pending = set[int](), set[int](), [value]
        while pending:
            at = self._repeatable.get(pending.pop())
            if at is None or len(chain) == _LONGEST_CHAIN:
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
            outputs = self._graph.operations[at].outputs
            if not outputs or outputs[0] not in self._repeatable or outputs[0] in needed:
                needed.difference_update(outputs)
                needed.update(self._reads[at])
                kept.append(at)
        self.schedule = kept[::-1]

    def graph(self, schedule: list[int]) -> Graph:
        """The schedule as a graph, with a new operand for each repeat."""
        graph, operands = self._graph, list(self._graph.operands)
        scheduled: list[Operation] = []
        latest: dict[int, int] = {}
        done: set[int] = set()

        def another(operand: int) -> int:
            operands.append(operands[operand])
            return len(operands) - 1

        def read(operand: int, reader: Operation) -> int:
            value = graph.viewed(operand)
            if value == operand or value not in latest:
                return latest.get(operand, operand)
            view, shape = another(operand), operands[operand].type.shape
            scheduled.append(
                reader._replace(op=Reshape(shape), inputs=(latest[value],), outputs=(view,), scratch=None)
            )
            return view

        views: dict[int, list[Operation]] = {}
        for each in graph.operations:
            if each.stage in self._stages and each.op.is_view:
                views.setdefault(graph.producer.get(graph.viewed(each.outputs[0]), -1), []).append(each)
        scheduled += [
            view._replace(stage=self._stages[0])
            for at, group in views.items()
            if at not in self._reads
            for view in group
        ]
        stage = self._stages[0]
        for at in schedule:
            operation = graph.operations[at]
            stage = max(stage, operation.stage)
            operation = operation._replace(stage=stage)
            operation = operation._replace(inputs=tuple([read(x, operation) for x in operation.inputs]))
            if at in done:
                latest[operation.outputs[0]] = another(operation.outputs[0])
                scratch = None if operation.scratch is None else another(operation.scratch)
                operation = operation._replace(outputs=(latest[operation.outputs[0]],), scratch=scratch)
            scheduled += [operation, *(view._replace(stage=stage) for view in views.pop(at, ()))]
            done.add(at)
        before = [each for each in graph.operations if each.stage < self._stages[0]]
        after = [each for each in graph.operations if each.stage > self._stages[-1]]
        return replace(graph, operands=tuple(operands), operations=(*before, *scheduled, *after)).pruned()
