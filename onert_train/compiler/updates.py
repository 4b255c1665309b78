"""The update stage: has the optimizer emit its operations, and stores the results in their variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onert_train.ir import FLOAT32, Graph, Phase, Storage, TensorType
from onert_train.ops.step import Assign
from onert_train.ops.value import Tracer, Value
from onert_train.optimizers.base import RATE, STEP, Optimizer, Step, slot_variable


@dataclass(frozen=True, eq=False)
class Update:
    """What a step does with its gradients. A step is compiled once for each of these objects."""

    optimizer: Optimizer
    slots: Mapping[str, Mapping[str, TensorType]]  # The optimizer's state, by weight and slot.

    def emit(
        self, tracer: Tracer, inference: Graph, gradients: Mapping[int, Value], losses: Sequence[Value]
    ) -> None:
        tracer.phase = Phase.UPDATE
        scalar = TensorType(FLOAT32, ())
        step = Step(
            tracer.declare(Storage.VARIABLE, scalar, RATE), tracer.declare(Storage.VARIABLE, scalar, STEP)
        )
        for operand, gradient in gradients.items():
            weight, name = tracer.value(operand), tracer.operands[operand].name
            tracer.origin = inference.operations[inference.users[operand][0]].origin
            state = {
                slot: tracer.declare(Storage.VARIABLE, type, slot_variable(slot, name))
                for slot, type in self.slots[name].items()
            }
            start = len(tracer.operations)
            new_weight, new_state = self.optimizer.checked_update(weight, gradient, state, step)
            store_updates(
                tracer, [(weight, new_weight), *((state[slot], new_state[slot]) for slot in state)], start
            )


def store_updates(tracer: Tracer, updates: Sequence[tuple[Value, Value]], start: int) -> None:
    """Makes each variable take its new value. The optimizer emitted the operations from `start` on.

    To an optimizer every operation is pure. One that overwrites its input is left to do so only if the result is
    that variable's final value and nothing reads the old one later; otherwise it is given a copy.
    """
    emitted = tracer.operations[start:]
    del tracer.operations[start:]
    final = {old.index: new.index for old, new in updates}
    owner: dict[int, int] = {}
    last_read: dict[int, int] = {}
    for at, operation in enumerate(emitted):
        last_read.update({owner.get(operand, operand): at for operand in operation.inputs})
        if operation.op.is_view:
            owner[operation.outputs[0]] = owner.get(operation.inputs[0], operation.inputs[0])
    last_read.update({owner.get(new, new): len(emitted) for new in final.values()})

    stored = set()
    for at, operation in enumerate(emitted):
        inputs = list(operation.inputs)
        for position in range(operation.op.overwrites):
            if (
                final.get(inputs[position]) == operation.outputs[position]
                and last_read[inputs[position]] == at
            ):
                stored.add(inputs[position])
            else:
                inputs[position] = _copy(tracer.value(inputs[position])).index
        tracer.operations.append(operation._replace(inputs=tuple(inputs)))
    # A new value that is another variable's memory is copied before any of the assignments.
    pending = [
        (old, _copy(new) if owner.get(new.index, new.index) in final else new)
        for old, new in updates
        if old.index not in stored and old.index != new.index
    ]
    for old, new in pending:
        old.apply(Assign(), new)


def _copy(value: Value) -> Value:
    return value * 1
