"""A file's entry points, and the weights that they have in common."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from onert_train.formats.tflite.parsing.file import File, item
from onert_train.formats.tflite.parsing.schema import ABSENT
from onert_train.formats.tflite.subgraph import Subgraphs
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir.errors import OptionError
from onert_train.model.metadata import ENTRY


def signatures(file: File) -> dict[str, int]:
    """Returns each signature's subgraph, in the file's order."""
    return {table["signature_key"]: table["subgraph_index"] for table in file.model["signature_defs"]}


def entry_point(file: File, signature: str | None) -> int:
    known = signatures(file)
    if signature is None:
        return next(iter(known.values()), 0)
    if not isinstance(signature, str) or signature not in known:
        listed = f"Choose from {', '.join(map(repr, known))}" if known else "It has none; leave the name out"
        raise OptionError(f"the model has no signature {signature!r}. {listed}.")
    return known[signature]


def signature_of(file: File, entry: int) -> str | None:
    """Returns what `entry_point` takes for this subgraph: None if it is the default."""
    names = (name for name, subgraph in signatures(file).items() if subgraph == entry)
    return None if entry == entry_point(file, None) else next(names)


def own_entry_name(file: File, entry: int) -> str:
    """Names our metadata entry. Each signature has its own, since it may have its own classes."""
    signature = signature_of(file, entry)
    return ENTRY if signature is None else f"{ENTRY}/{signature}"


def twins(file: File) -> dict[str, list[str]]:
    """Maps each constant to those that are the same weight in the other signatures.

    The converter gives each signature its own tensors, often under new names. It also lets equal constants share
    a buffer, so a twin must have the same name or the same use as well.
    """
    entries = dict.fromkeys(signatures(file).values())
    if len(entries) < 2:
        return {}
    subgraphs = Subgraphs(file)
    groups: list[dict[Hashable, list[str]]] = []
    uses: dict[str, set[Hashable]] = {}
    for entry in entries:
        groups.append(defaultdict(list))
        for name, its_uses in _uses(subgraphs, entry).items():
            subgraph, index = file.constants[name]
            tensor = file.tensors[subgraph][index]
            groups[-1][tensor.span, tensor.type].append(name)
            uses[name] = its_uses

    def spelled(name: str) -> str:
        subgraph, index = file.constants[name]
        return str(file.tensors[subgraph][index].table["name"])

    def twin(name: str, own: list[str], others: list[str]) -> str | None:
        if named := [other for other in others if spelled(other) == spelled(name) != ""]:
            return named[0]
        # Among several with one use, the first pairs with the first, and so on.
        ours, theirs = ([each for each in side if uses[each] & uses[name]] for side in (own, others))
        return theirs[ours.index(name)] if len(ours) == len(theirs) else None

    found: dict[str, list[str]] = defaultdict(list)
    for group in groups:
        for key, names in group.items():
            for name in names:
                matches = (twin(name, names, other.get(key, [])) for other in groups if other is not group)
                found[name] += [match for match in matches if match not in (None, name, *found[name])]  # type: ignore[misc]
    return found


def _uses(subgraphs: Subgraphs, entry: int) -> dict[str, set[Hashable]]:
    """Maps each constant under an entry point to which operators read it, where, and beside which kernels."""
    uses: dict[str, set[Hashable]] = defaultdict(set)
    reached = [entry]
    for index in reached:
        subgraph = subgraphs[index]
        for layer in subgraph.layers:
            fields = layer.options.layout.fields if isinstance(layer.options, Table) else ()
            called = (layer.options[field] for field in fields if field.endswith("subgraph_index"))
            reached += [each for each in called if each not in reached]
            inputs = {
                at: item(subgraph.tensors, x, "tensor") for at, x in enumerate(layer.inputs) if x != ABSENT
            }
            for position, tensor in inputs.items():
                if tensor.span:
                    kernels = tuple([x.span for x in inputs.values() if x.span and x.type.rank > 1])
                    uses[tensor.name].add((layer.origin.kind, position, kernels))
    return uses
