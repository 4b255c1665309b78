"""An account of what lowering decided."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TextIO

from onert_train.compiler.observer import Compiled, Observer
from onert_train.ir import Graph, Operation
from onert_train.ir.errors import OptionError
from onert_train.ir.text import count, layer_label, printable
from onert_train.observers.listing import arena
from onert_train.ops.layout import ChannelsFirst, Permute
from onert_train.ops.movement import Transpose


class Log(Observer):
    """Writes to `stream`, or to standard error. It leaves the compiled program as it would be without."""

    def __init__(self, stream: TextIO | None = None) -> None:
        if stream is not None and not hasattr(stream, "write"):
            raise OptionError(f"Log takes an open text file, but was given {stream!r}")
        self._stream = stream
        self._compilations = 0
        self._earlier = Graph((), (), (), ())

    def on_compile(self, stage: str, graph: Graph) -> None:
        if stage == "model":
            self._compilations += 1
            self._say(f"compilation {self._compilations}")
        phases = Counter(operation.phase.value for operation in graph.operations)
        counts = ", ".join(f"{number:,} {phase}" for phase, number in phases.items())
        self._say(f"  {stage}: {count(len(graph.operations), 'operation')} ({counts})")
        details = {
            "placed": _placement(graph),
            "layouts": _layouts(graph, self._earlier),
            "permutes": _permutes(graph),
            "lowered": _rewrites(graph, self._earlier),
        }
        self._list(details.get(stage, ()))
        self._earlier = graph

    def after_compile(self, compiled: Compiled) -> None:
        graph = compiled.graph
        self._say(f"  {compiled.kind} plan: {count(len(compiled.sequences), 'op sequence')}")
        for number, positions in enumerate(compiled.sequences):
            operations = [graph.operations[at] for at in positions]
            stages = "+".join(dict.fromkeys(operation.stage.name.lower() for operation in operations))
            members = f"{count(len(operations), 'operation')} of {_layers(operations)}"
            self._list([f"sequence {number} on {operations[0].backend}, {stages}: {members}"])
        self._list([*_shared(graph), arena(compiled)])

    def _list(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._say(f"    {line}")

    def _say(self, line: str) -> None:
        print(printable(line), file=self._stream or sys.stderr)


def _placement(graph: Graph) -> Iterator[str]:
    running = [operation for operation in graph.operations if operation.op.has_kernel]
    for backend in dict.fromkeys(operation.backend for operation in running):
        own = [operation for operation in running if operation.backend == backend]
        yield f"{backend} runs {count(len(own), 'operation')} of {_layers(own)}"


def _layouts(graph: Graph, earlier: Graph) -> Iterator[str]:
    changed = [operation for operation in graph.operations if isinstance(operation.op, ChannelsFirst)]
    yield f"NCHW for {count(len(changed), 'operation')} of {_layers(changed)}"
    for operation in graph.operations:
        if isinstance(operation.op, Transpose) and not _was_there(operation, earlier):
            source, result = graph.types((*operation.inputs, *operation.outputs))
            yield f"Transpose of %{operation.inputs[0]} from {source} to {result}, for {_purpose(operation)}"


def _was_there(operation: Operation, earlier: Graph) -> bool:
    old = earlier.definition(operation.outputs[0])
    return old is not None and isinstance(old.op, Transpose)


def _permutes(graph: Graph) -> Iterator[str]:
    for operation in graph.operations:
        if isinstance(op := operation.op, Permute):
            way = f"from {op.source or 'the host'} to {op.destination or 'the host'}"
            when = operation.stage.name.lower()
            yield f"Permute of {_tensor(graph, operation.inputs[0])} {way}, in the {when}, for {_purpose(operation)}"


def _rewrites(graph: Graph, earlier: Graph) -> Iterator[str]:
    """Describes the fusions: an operation has absorbed those whose results no longer exist."""
    for operation in graph.operations:
        for output in operation.outputs[:1]:
            names = [each.op.name for each in _absorbed(graph, earlier, output)]
            if len(names) > 1:
                yield f"{operation.backend} fuses {' + '.join(names)}, in {_purpose(operation)}"
            elif not names:
                yield f"{operation.backend} adds {operation.op.name}, for {_purpose(operation)}"
            elif operation.op.is_join:
                yield f"the inputs of {_purpose(operation)} are written in place"


def _shared(graph: Graph) -> Iterator[str]:
    for operand, at in graph.producer.items():
        writer = graph.operations[at]
        readers = [graph.operations[user] for user in graph.users[operand]]
        backends = {each.backend for each in readers if not isinstance(each.op, Permute)} - {writer.backend}
        if backends and not isinstance(writer.op, Permute):
            others = " and ".join(sorted(backends))
            yield f"{writer.backend} shares {_tensor(graph, operand)} with {others}, without a Permute"


def _tensor(graph: Graph, operand: int) -> str:
    return f"%{operand} {graph.operands[operand].type}"


def _purpose(operation: Operation) -> str:
    return f"{layer_label(operation.origin)} {operation.phase.value}"


def _layers(operations: Iterable[Operation]) -> str:
    """Lists layers, as in "@0-3, @7, loss"."""
    origins = {operation.origin for operation in operations}
    positions = {origin.position for origin in origins if origin.position >= 0}
    firsts = sorted(at for at in positions if at - 1 not in positions)
    lasts = sorted(at for at in positions if at + 1 not in positions)
    spans = [f"@{a}" if a == b else f"@{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    others = sorted({origin.kind for origin in origins if origin.position < 0})
    return ", ".join([*spans, *others]) or "no layer"


def _absorbed(graph: Graph, earlier: Graph, operand: int) -> Iterator[Operation]:
    if (operation := earlier.definition(operand)) is not None:
        for each in operation.inputs:
            if each not in graph.producer:
                yield from _absorbed(graph, earlier, each)
        yield operation
