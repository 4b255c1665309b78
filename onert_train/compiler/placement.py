"""Chooses a backend for each operation, or explains everything that stands in the way."""

from __future__ import annotations

from collections.abc import Iterable

from onert_train.compiler.options import Options
from onert_train.ir import Graph, Operation, Origin
from onert_train.ir.errors import UnsupportedError
from onert_train.ops.base import Unsupported

_LAYERS_LISTED = 4


def place(graph: Graph, options: Options) -> Graph:
    """Gives each operation the first backend that can run it."""
    operations: list[Operation] = []
    backend_of: dict[int, str] = {}
    for operation in graph.operations:
        if operation.op.is_view:
            # No kernel runs; staying with its input keeps the view from splitting a sequence or a fusion.
            backend = backend_of.get(operation.inputs[0]) or next(iter(options.backends))
        else:
            backend = _first_able(graph, operation, options) or ""
        backend_of.update(dict.fromkeys(operation.outputs, backend))
        operations.append(operation._replace(backend=backend))
    if not all(operation.backend for operation in operations):
        refuse(unrunnable(graph, options), "run")
    return graph.with_operations(operations)


def _first_able(graph: Graph, operation: Operation, options: Options) -> str | None:
    types = graph.types(operation.inputs)
    for name, backend in options.backends.items():
        if backend.refusal(operation.op, types) is None:
            return name
    return None


def unrunnable(graph: Graph, options: Options) -> list[tuple[Origin, str]]:
    """Each layer that no selected backend can run, and why."""
    obstacles = []
    for operation in graph.operations:
        op, types = operation.op, graph.types(operation.inputs)
        if isinstance(op, Unsupported):
            obstacles.append((operation.origin, op.reason))
        elif not op.is_view and _first_able(graph, operation, options) is None:
            refusals = "; ".join(f"{name} {b.refusal(op, types)}" for name, b in options.backends.items())
            hint = (
                "" if "reference" in options.backends else " (add 'reference' to the backends as a fallback)"
            )
            obstacles.append(
                (operation.origin, f"{op.name} of {', '.join(map(str, types))}: {refusals}{hint}")
            )
    return obstacles


def refuse(obstacles: Iterable[tuple[Origin, str]], verb: str) -> None:
    """Raises one error for all the obstacles, if there are any."""
    by_reason: dict[tuple[str, str], dict[Origin, None]] = {}
    for origin, reason in obstacles:
        by_reason.setdefault((origin.kind, reason), {})[origin] = None
    if not by_reason:
        return
    lines = [f"the model cannot be {verb}:"]
    for (kind, reason), origins in by_reason.items():
        first, *others = origins
        more = ", ".join(str(origin.position) for origin in others[:_LAYERS_LISTED])
        more += ", ..." if len(others) > _LAYERS_LISTED else ""
        lines.append(
            f"  {first}: {reason}" + (f"; {len(others)} more {kind} likewise ({more})" if others else "")
        )
    lines.append(
        "docs/operations.md lists what is supported; convert the model again without these operators."
    )
    raise UnsupportedError("\n".join(lines))
