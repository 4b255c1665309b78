"""A graph in Graphviz's dot language."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from zlib import crc32

from onert_train.ir import Graph, Operation, Phase, Storage
from onert_train.ir.text import layer_label, printable, shortened
from onert_train.observers.listing import given_operands

_NAME_WIDTH = 28
# By name, so that a backend keeps its colour from one drawing to the next.
_BACKEND_COLOURS = {
    "": "#ffffff",
    "native": "#a6cee3",
    "reference": "#b2df8a",
    "xla": "#fdbf6f",
    "builtin": "#d9d9d9",
}
_OTHER_COLOURS = ("#cab2d6", "#fb9a99", "#8dd3c7", "#fccde5")
_PHASE_COLOURS = {Phase.FORWARD: "#000000", Phase.BACKWARD: "#b2182b", Phase.UPDATE: "#6a3d9a"}
_STORAGE_STYLES = {
    Storage.INPUT: "shape=ellipse, penwidth=2",
    Storage.CONSTANT: 'shape=note, color="#808080", fontcolor="#606060"',
    Storage.VARIABLE: 'shape=cylinder, style=filled, fillcolor="#ffff99"',
    Storage.ACCUMULATOR: "shape=cylinder, style=dashed",
}


def dot(title: str, graph: Graph, sequences: Sequence[Sequence[int]] = ()) -> str:
    lines = [
        f"graph [label={_label(title)}, labelloc=t, fontname=Helvetica, ranksep=0.3];",
        "node [fontname=Helvetica, fontsize=11];",
        "edge [fontname=Helvetica, fontsize=9];",
        *_nodes(graph),
        *_clusters(graph, sequences),
        *_edges(graph),
    ]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _nodes(graph: Graph) -> Iterator[str]:
    for index in given_operands(graph):
        type, storage, name = graph.operands[index][:3]
        label = _label(f"{storage.value} %{index}", shortened(name, _NAME_WIDTH), str(type))
        yield f"operand{index} [label={label}, {_STORAGE_STYLES[storage]}];"
    for at, operation in enumerate(graph.operations):
        yield f"operation{at} [{_operation_style(operation)}];"
    for at, output in enumerate(graph.outputs):
        label = _label(f"output {at}", shortened(graph.operands[output].name, _NAME_WIDTH))
        yield f"output{at} [label={label}, shape=ellipse, peripheries=2];"


def _operation_style(operation: Operation) -> str:
    backend, layer = operation.backend, operation.origin
    fill = _BACKEND_COLOURS.get(backend) or _OTHER_COLOURS[crc32(backend.encode()) % len(_OTHER_COLOURS)]
    label = _label(
        operation.op.name,
        f"{layer_label(layer)} {shortened(layer.name, _NAME_WIDTH)}",
        ", ".join(filter(None, (operation.phase.value, backend))),
    )
    border = _PHASE_COLOURS[operation.phase]
    return f'label={label}, shape=box, style="rounded,filled", fillcolor="{fill}", color="{border}"'


def _clusters(graph: Graph, sequences: Sequence[Sequence[int]]) -> Iterator[str]:
    for number, positions in enumerate(sequences):
        label = _label(f"sequence {number} on {graph.operations[positions[0]].backend}")
        members = " ".join(f"operation{at};" for at in positions)
        style = 'labeljust=l, fontsize=10, style=dashed, color="#808080"'
        yield f"subgraph cluster{number} {{ graph [label={label}, {style}]; {members} }}"


def _edges(graph: Graph) -> Iterator[str]:
    readers = [(f"operation{at}", each.inputs, each.phase) for at, each in enumerate(graph.operations)]
    readers += [(f"output{at}", (output,), Phase.FORWARD) for at, output in enumerate(graph.outputs)]
    for reader, operands, phase in readers:
        for index in operands:
            style = f'color="{_PHASE_COLOURS[phase]}"'
            if index in graph.producer:
                label = _label(f" %{index} {graph.operands[index].type}")
                yield f"operation{graph.producer[index]} -> {reader} [{style}, label={label}];"
            else:
                yield f"operand{index} -> {reader} [{style}];"


def _label(*lines: str) -> str:
    """Escapes backslashes and HTML entities, which Graphviz interprets even between quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'
