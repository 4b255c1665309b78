"""The update stage: has the optimizer emit its operations, and stores the results in their variables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add

from onert_train.ir import FLOAT32, Graph, Origin, Phase, Storage, TensorType
from onert_train.ops.step import Accumulate, Assign
from onert_train.ops.value import Tracer, Value
from onert_train.optimizers.base import Optimizer, Step, clipped

# The names of variables that are not weights. No file gives a tensor a name with a NUL in it.
RATE = "\0learning rate"
STEP = "\0step"
PENDING = "\0pending batches"


def state_variable(key: str) -> str:
    return f"\0optimizer/{key}"


def pending_variable(weight: str) -> str:
    return f"\0pending/{weight}"


@dataclass(frozen=True, eq=False)
class Update:
    """What a step does with its gradients. A step is compiled once for each of these objects."""

    optimizer: Optimizer
    weights: Mapping[str, TensorType]
    state: Mapping[str, TensorType]  # The optimizer's, by key.
    accumulates: bool = False  # The gradients join the pending sum, whose mean is what the optimizer sees.
    applies: bool = True  # False if that is all.
    # A step that fails must leave every weight, which rules out the optimizer in backward.
    is_all_or_nothing: bool = False
    rate_factors: Mapping[str, float] = field(default_factory=dict)  # By weight, where that is not 1.

    def emit(
        self, tracer: Tracer, inference: Graph, gradients: Mapping[int, Value], losses: Sequence[Value]
    ) -> None:
        tracer.phase = Phase.UPDATE
        tracer.origin = Origin(-1, "optimizer", type(self.optimizer).__name__)
        named = {inference.operands[operand].name: gradient for operand, gradient in gradients.items()}
        if self.accumulates:
            pending = _scalar(tracer, PENDING)
            for name, like in self.weights.items():
                # At these input shapes a weight may be unused, and its sum must still start afresh and be applied.
                gradient = (
                    named[name]
                    if name in named
                    else pending.lift(0).astype(like.dtype).broadcast_to(like.shape)
                )
                total = tracer.declare(Storage.VARIABLE, gradient.type, pending_variable(name))
                named[name] = total.apply(Accumulate(), gradient, pending)
            if not self.applies:
                return
            batches = pending + 1
            named = {name: total / batches.astype(total.dtype) for name, total in named.items()}
        variables = {
            operand.name: tracer.value(index)
            for index, operand in enumerate(inference.operands)
            if operand.storage is Storage.VARIABLE
        }
        step = Step(_scalar(tracer, RATE), _scalar(tracer, STEP), reduce(add, losses).reshape(()))
        weights = {
            name: variables[name] if name in variables else tracer.declare(Storage.VARIABLE, type, name)
            for name, type in self.weights.items()
        }
        self._apply(tracer, weights, named, step)

    def _apply(
        self, tracer: Tracer, weights: Mapping[str, Value], gradients: Mapping[str, Value], step: Step
    ) -> None:
        optimizer, start = self.optimizer, len(tracer.operations)
        state = {
            key: tracer.declare(Storage.VARIABLE, type, state_variable(key))
            for key, type in self.state.items()
        }
        gradients = clipped(gradients, optimizer.clip_value, optimizer.clip_norm)
        result = optimizer.update_groups(weights, gradients, state, step, self.rate_factors)
        updates = [
            (old[key], old[key].lift(value))
            for old, new in zip((weights, state), result, strict=True)
            for key, value in new.items()
        ]
        store_updates(tracer, updates, start)


def _scalar(tracer: Tracer, name: str) -> Value:
    return tracer.declare(Storage.VARIABLE, TensorType(FLOAT32, ()), name)


def store_updates(tracer: Tracer, updates: Sequence[tuple[Value, Value]], start: int) -> None:
    """Makes each variable take its new value. The optimizer emitted the operations from `start` on.

    To an optimizer every operation is pure. One that overwrites its input is left to do so only if the result is
    that variable's final value and nothing reads the old one later; otherwise it is given a copy.
    """
    emitted = tracer.operations[start:]
    del tracer.operations[start:]
    end = len(emitted)
    final = {old.index: new.index for old, new in updates}
    owner: dict[int, int] = {}
    last_read: dict[int, int] = {}
    for at, operation in enumerate(emitted):
        last_read.update({owner.get(operand, operand): at for operand in operation.inputs})
        if operation.op.is_view:
            owner[operation.outputs[0]] = owner.get(operation.inputs[0], operation.inputs[0])
    last_read.update({owner.get(new, new): end for new in final.values()})

    def is_variable(value: Value) -> bool:
        return owner.get(value.index, value.index) in final

    # Each variable is assigned as soon as it can be, so that the new values never pile up.
    made_at = {output: at for at, operation in enumerate(emitted) for output in operation.outputs}
    due: dict[int, list[tuple[Value, Value]]] = defaultdict(list)
    for old, new in updates:
        ready = end if is_variable(new) else made_at.get(new.index, end)
        if old.index != new.index:
            due[max(ready, last_read.get(old.index, 0))].append((old, new))

    stored = set()
    for at, operation in enumerate(emitted):
        tracer.origin, inputs = operation.origin, list(operation.inputs)
        for position, operand in enumerate(inputs[: operation.op.overwrites]):
            if final.get(operand) == operation.outputs[position] and last_read[operand] == at:
                stored.add(operand)
            else:
                inputs[position] = _copy(tracer.value(operand)).index
        tracer.operations.append(operation._replace(inputs=tuple(inputs)))
        for old, new in due[at]:
            if old.index not in stored:
                old.apply(Assign(), new)
    # A new value that is another variable's memory is copied before any of the last assignments.
    for old, new in [(old, _copy(new) if is_variable(new) else new) for old, new in due[end]]:
        old.apply(Assign(), new)


def _copy(value: Value) -> Value:
    return value * 1
