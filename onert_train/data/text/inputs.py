"""Tells which of a model's inputs take the tokens' ids, their mask and their types."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from onert_train.data.naming import listed, words_in
from onert_train.ir import Graph
from onert_train.ir.errors import DataError, FileError
from onert_train.model.metadata import Vocabulary
from onert_train.model.model import Model
from onert_train.ops.indexing import Gather

_FEWEST_POSITIONS = 16
# The first that has a word of an input's name: "token_type_ids" holds types.
_ROLES = {
    "mask": {"mask", "masks"},
    "types": {"type", "types", "segment", "segments"},
    "positions": {"position", "positions"},
    "ids": {"ids", "id", "tokens", "token", "word", "words"},
}


def takes_tokens(model: Model) -> bool:
    """Tells whether the inputs are rows of one length, which some table's rows are looked up by."""
    shapes = {type.shape for type in model.input_types}
    is_rows = len(shapes) == 1 and len(shapes.pop()) == 2 and len(model.input_types) <= len(_ROLES)
    return is_rows and bool(table_rows(model, model.graph.inputs))


def vocabulary_of(model: Model) -> Vocabulary | None:
    with suppress(FileError):
        return model.file.convention.vocabulary() if model.file.convention else None
    return None


def input_roles(model: Model) -> list[str]:
    """Returns a key of `_ROLES` for each input, by its name in the metadata or else in the graph."""
    graph, vocabulary = model.graph, vocabulary_of(model)
    names = [graph.operands[each].name for each in graph.inputs]
    if len(names) == 1:
        return ["ids"]
    for spellings in (vocabulary.inputs if vocabulary else (), names):
        roles = [
            next((role for role, words in _ROLES.items() if words.intersection(words_in(name))), "")
            for name in spellings
        ]
        if len(set(roles) - {""}) == len(names) and "ids" in roles:
            return roles
    raise DataError(
        f"cannot tell which of the model's inputs {listed(names)} take ids, mask and types. Export it with the "
        "names input_ids, attention_mask and token_type_ids, or give arrays of tokens in an .npz."
    )


def mask_name(model: Model) -> str | None:
    roles, graph = input_roles(model), model.graph
    return graph.operands[graph.inputs[roles.index("mask")]].name if "mask" in roles else None


def table_rows(model: Model, inputs: Sequence[int]) -> int:
    """Returns the rows of the largest table that is looked up by these operands, or 0."""
    reached = model.graph.downstream(inputs)
    return max((rows for indices, rows in _lookups(model.graph) if indices in reached), default=0)


def position_count(graph: Graph, length: int) -> int:
    """Returns the graph's `length`, or less if it looks up each position in a shorter table."""
    varying = graph.downstream(graph.inputs)
    shapes = ((graph.operands[x].type.shape, rows) for x, rows in _lookups(graph) if x not in varying)
    # A table of a few rows holds types of token, or the sizes of a shape.
    found = [
        rows for shape, rows in shapes if shape in ((length,), (1, length)) and rows >= _FEWEST_POSITIONS
    ]
    return min([length, *found])


def _lookups(graph: Graph) -> Iterator[tuple[int, int]]:
    """Yields the indices, and the number of rows, of each lookup in a constant table."""
    varying = graph.downstream(graph.inputs)
    for each in graph.operations:
        if isinstance(each.op, Gather) and each.inputs[0] not in varying:
            yield each.inputs[1], graph.operands[each.inputs[0]].type.shape[each.op.axis]
