"""Stores an optimizer's results in their variables, without a copy wherever that is safe."""

from __future__ import annotations

from collections.abc import Sequence

from onert_train.ops.step import Assign
from onert_train.ops.value import Tracer, Value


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
