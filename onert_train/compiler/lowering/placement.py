"""Chooses a backend for each operation, or explains everything that stands in the way."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from onert_train.backends.memory import STREAMED_BYTES
from onert_train.compiler.passes.modes import inference_mode
from onert_train.compiler.target import Target
from onert_train.ir import Graph, Op, Operation, Origin, Phase, TensorType
from onert_train.ir.errors import OptionError, UnsupportedError
from onert_train.ops.base import Unsupported
from onert_train.ops.composite import Composite, decompose

if TYPE_CHECKING:
    from onert_train.compiler.passes.integers import Accepts

_LAYERS_LISTED = 4


def place(graph: Graph, target: Target) -> Graph:
    """Gives each operation the backend that it has, or that the user chose for its layer, or the first that can."""
    operations: list[Operation] = []
    backend_of: dict[int, str] = {}
    chosen = _chosen_backends(graph, target)
    preferred, able = list(target.backends), dict[object, str]()
    for operation in graph.operations:
        op, wanted = operation.op, operation.backend or (chosen and chosen.get(operation.origin))
        candidates = [wanted, *preferred] if wanted else preferred
        if op.is_view:
            # No kernel runs; staying with its input keeps the view from splitting a sequence or a fusion.
            backend = backend_of.get(operation.inputs[0], candidates[0])
        else:
            if op.overwrites and (earlier := backend_of.get(operation.inputs[0])):
                # A copy must not be overwritten in the original's stead.
                space = target.space_of(earlier)
                candidates = [earlier, *(name for name in candidates if target.space_of(name) == space)]
            key = op, graph.types(operation.inputs), *candidates
            if not (backend := able.get(key, "")):
                backend = able[key] = _first_able(graph, operation, candidates, target) or ""
        for output in operation.outputs:
            backend_of[output] = backend
        operations.append(operation if operation.backend == backend else operation._replace(backend=backend))
    if not all(operation.backend for operation in operations):
        refuse(unrunnable(graph, target), target.purpose)
    return graph.with_operations(operations)


def decompose_unfused(graph: Graph, target: Target, trained: Collection[int] = ()) -> Graph:
    """Replaces each composite by its parts, unless the first backend that can run it takes it whole.

    One that depends on a `trained` operand stays whole only if it has a gradient rule for that input.
    """
    chosen, active = _chosen_backends(graph, target), graph.downstream(trained) if trained else set()

    def is_fused(graph: Graph, operation: Operation) -> bool:
        op, types = operation.op, graph.types(operation.inputs)
        assert isinstance(op, Composite)
        covered = op.differentiated if op.has_gradient else 0
        if trained and covered is not None and not all(map(is_frozen, operation.inputs[covered:])):
            return False
        wanted = chosen.get(operation.origin)
        if trained and not all(map(is_frozen, operation.inputs)):
            operation = operation._replace(op=op.for_training())
        for name in [wanted, *target.backends] if wanted else target.backends:
            if _first_able(graph, operation, [name], target):
                return True
            parts = decompose(op.sample(types))
            if all(x.op.is_view or _first_able(parts, x, [name], target) for x in parts.operations):
                break
        return False

    def is_frozen(x: int) -> bool:
        # Nothing is known of the operands inside another composite's parts.
        return x < len(graph.operands) and x not in active

    return decompose(graph, is_fused)


def integer_support(graph: Graph, target: Target) -> Accepts:
    """Returns the test of whether the backend that a layer is bound for takes an integer operation in its stead."""
    chosen = _chosen_backends(graph, target)

    def accepts(origin: Origin, op: Op, inputs: tuple[TensorType, ...]) -> bool:
        if origin in chosen and target.placement.keys().isdisjoint((origin.position, origin.kind)):
            return False  # It is placed by the name of a float operation.
        if target.memory_budget is not None and any(
            x.nbytes > STREAMED_BYTES for x in inputs[1:2] if inputs[2:]
        ):
            return False  # As floats, such a weight is read a part at a time, and never copied.
        return target.backends[chosen.get(origin, next(iter(target.backends)))].refusal(op, inputs) is None

    return accepts


def backends_by_layer(placed: Graph) -> dict[int, tuple[str, ...]]:
    backends: dict[int, dict[str, None]] = {}
    for operation in placed.operations:
        if operation.origin.position >= 0 and not operation.op.is_view:
            backends.setdefault(operation.origin.position, {})[operation.backend] = None
    return {position: tuple(names) for position, names in backends.items()}


def _first_able(graph: Graph, operation: Operation, names: Iterable[str], target: Target) -> str | None:
    types = graph.types(operation.inputs)
    for name in names:
        if target.backends[name].refusal(operation.op, types) is None:
            return name
    return None


def _chosen_backends(graph: Graph, target: Target) -> dict[Origin, str]:
    """Reads the placement. A layer's position beats its kind, which beats the name of one of its operations."""
    chosen: dict[Origin, str] = {}
    for operation in graph.operations if target.placement else ():
        origin = operation.origin
        keys: tuple[int | str, ...] = (
            origin.position,
            origin.kind,
            operation.op.name if operation.phase is Phase.FORWARD else "",
        )
        if backend := next(filter(None, map(target.placement.get, keys)), None):
            chosen.setdefault(origin, backend)
    return chosen


def check_placement(graph: Graph, layers: Sequence[Origin], target: Target) -> None:
    """Refuses a placement that names nothing in the model, or a backend that cannot do what it is given."""
    kinds = dict.fromkeys(layer.kind for layer in layers)
    known = {*range(len(layers)), *kinds, "loss", *(operation.op.name for operation in graph.operations)}
    for key in target.placement.keys() - known:
        raise OptionError(
            f"the placement names {key!r}, but the model's operators are 0 to {len(layers) - 1}, "
            f"of the kinds {', '.join(kinds)}"
        )
    graph = inference_mode(graph)
    chosen, activations = _chosen_backends(graph, target), graph.downstream(graph.inputs)
    for operation in graph.operations:
        name = chosen.get(operation.origin)
        if name and operation.op.has_kernel and not activations.isdisjoint(operation.inputs):
            refusal = target.backends[name].refusal(operation.op, graph.types(operation.inputs))
            if refusal:
                raise OptionError(f"{operation} is placed on {name}, which {refusal}; place it elsewhere")


def unrunnable(graph: Graph, target: Target) -> list[tuple[Origin, str]]:
    """Lists each layer that no selected backend can run, and why."""
    unsupported_reasons, graph = [], inference_mode(graph)
    selected = {name: backend for name, backend in target.backends.items() if name != "builtin"}
    can_run: dict[object, bool] = {}
    for operation in graph.operations:
        key = op, types = operation.op, graph.types(operation.inputs)
        if key not in can_run:
            can_run[key] = op.is_view or _first_able(graph, operation, target.backends, target) is not None
        if isinstance(op, Unsupported):
            unsupported_reasons.append((operation.origin, op.reason))
        elif not can_run[key]:
            refusals = "; ".join(f"{name} {b.refusal(op, types)}" for name, b in selected.items())
            has_fallback = target.purpose == "run" and "reference" not in target.backends
            hint = " (add 'reference' to the backends as a fallback)" if has_fallback else ""
            unsupported_reasons.append(
                (operation.origin, f"{op.name} of {', '.join(map(str, types))}: {refusals}{hint}")
            )
    return unsupported_reasons


def refuse(unsupported_reasons: Iterable[tuple[Origin, str]], verb: str) -> None:
    """Raises one error for all the unsupported layers, if there are any."""
    by_reason: dict[tuple[str, str], dict[Origin, None]] = {}
    for origin, reason in unsupported_reasons:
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
    lines.append("Convert the model again without these operators.")
    raise UnsupportedError("\n".join(lines))
