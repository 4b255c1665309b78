"""Finds sizes at which a file with dynamic dimensions can be traced, before any data says which are wanted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from onert_train.ir import Graph, Shape
from onert_train.ir.errors import ShapeError
from onert_train.ir.types import UNKNOWN

# 2 comes first: in a loop of one trip, the recurrent weights would meet only constants and look like none.
# The last ones are multiples of many frame and patch sizes.
_SIZES = (2, 1, *(2**power for power in range(2, 13)), 60, 224, 720, 16_000, 25_200)


def trace_at_any_size(
    trace: Callable[[Sequence[Shape]], Graph], declared: Sequence[Shape], signatures: Sequence[Shape]
) -> Graph:
    """Traces at the first sizes that fit. `signatures` have UNKNOWN on the dynamic dimensions."""
    hollow: list[Graph] = []
    for shapes in dict.fromkeys(_candidates(declared, signatures)):
        try:
            graph = trace(shapes)
        except ShapeError:
            continue
        if all(type.size for type in graph.types(graph.outputs)):
            return graph
        hollow.append(graph)
    if hollow:
        return hollow[0]
    if not any(UNKNOWN in signature[1:] or signature == (UNKNOWN,) for signature in signatures):
        return trace(next(_candidates(declared, signatures)))  # It fails again, and says why.
    return trace(signatures)


def _candidates(declared: Sequence[Shape], signatures: Sequence[Shape]) -> Iterator[tuple[Shape, ...]]:
    # Axis 0 is most often the batch, which changes nothing, so it is tried last.
    for first_axis in (1, 0):
        for size in _SIZES:
            yield tuple(
                tuple(
                    max(size, given) if axis >= first_axis and signature[axis] == UNKNOWN else given
                    for axis, given in enumerate(shape)
                )
                for shape, signature in zip(declared, signatures, strict=True)
            )
