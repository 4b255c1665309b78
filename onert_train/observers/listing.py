"""A graph as text."""

from __future__ import annotations

from dataclasses import fields

from onert_train.compiler.observer import Compiled
from onert_train.ir import Graph, Op, Operation, Storage
from onert_train.ir.text import count, layer_label, printable, shortened, size


def listing(title: str, graph: Graph, compiled: Compiled | None = None) -> str:
    lines = [f"{title}: {count(len(graph.operations), 'operation')}"]
    if compiled is not None:
        lines.append(arena(compiled))
    lines.append("")
    for index in given_operands(graph):
        operand = graph.operands[index]
        name = f" {operand.name!r}" if operand.name else ""
        lines.append(f"{operand.storage.value} {_typed(graph, index, compiled)}{name}")
    lines.append("")
    starts = {each[0]: number for number, each in enumerate(compiled.sequences)} if compiled else {}
    for at, operation in enumerate(graph.operations):
        if at in starts:
            lines.append(f"sequence {starts[at]} on {operation.backend}:")
        lines.append("  " * bool(starts) + _statement(graph, operation, compiled))
    lines += ["", "return " + ", ".join(f"%{output}" for output in graph.outputs)]
    return "".join(f"{printable(line)}\n" for line in lines)


def given_operands(graph: Graph) -> list[int]:
    """Lists the operands in use that no operation defines."""
    used = {*graph.inputs, *graph.outputs, *(x for operation in graph.operations for x in operation.inputs)}
    return [index for index in sorted(used) if graph.operands[index].storage is not Storage.COMPUTED]


def arena(compiled: Compiled) -> str:
    total = compiled.shared_bytes + compiled.lanes * compiled.lane_bytes
    replicas = f"{count(compiled.lanes, 'replica')} of {size(compiled.lane_bytes)}"
    return f"arena: {size(total)}, as {size(compiled.shared_bytes)} shared and {replicas}"


def _statement(graph: Graph, operation: Operation, compiled: Compiled | None) -> str:
    outputs = ", ".join(_typed(graph, output, compiled) for output in operation.outputs)
    arguments = ", ".join([*(f"%{operand}" for operand in operation.inputs), *_attributes(operation.op)])
    remarks = [f"{layer_label(operation.origin)} {shortened(operation.origin.name)!r}", operation.phase.value]
    if operation.backend:
        remarks += [operation.stage.name.lower(), operation.backend]
    return f"{outputs}{' = ' * bool(outputs)}{operation.op.name}({arguments})  # {', '.join(remarks)}"


def _typed(graph: Graph, index: int, compiled: Compiled | None) -> str:
    operand = graph.operands[index]
    place = operand.space and f" on {operand.space}"
    if compiled is not None and index in compiled.offsets:
        place = " at {}+{}".format(*compiled.offsets[index])
    return f"%{index}: {operand.type}{place}"


def _attributes(op: Op) -> list[str]:
    """Shows the attributes that are data and differ from their defaults."""
    values = [(field, getattr(op, field.name)) for field in fields(op)]
    return [
        f"{field.name}={_attribute(value)}"
        for field, value in values
        if not callable(value) and _attribute(value) != _attribute(field.default)
    ]


def _attribute(value: object) -> str:
    if isinstance(value, Graph):
        return f"<graph of {count(len(value.operations), 'operation')}>"
    if isinstance(value, Op):
        return f"{value.name}({', '.join(_attributes(value))})"
    if type(value) is tuple:
        return f"({', '.join(map(_attribute, value))})"
    return repr(value) if isinstance(value, str) else shortened(str(value), 120)
