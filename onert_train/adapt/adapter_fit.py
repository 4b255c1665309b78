"""Says why an adapter does not fit a model."""

from __future__ import annotations

from collections.abc import Mapping

from onert_train.adapt.identity import digest_of, named_constants
from onert_train.compiler.passes.low_rank import Layout, factor_names
from onert_train.compiler.training.weights import find_weights
from onert_train.formats.state.adapter import Adapter
from onert_train.formats.state.adapter_fields import LARGEST_FLOAT
from onert_train.ir.quantization import without_parameters
from onert_train.model.metadata import class_counts
from onert_train.model.model import Model


def difference(model: Model, adapter: Adapter) -> str | None:
    """Why the adapter is not this model's, and what to do."""
    constants, advice = named_constants(model.graph), "Give the model that it was trained on"
    for name, digest in adapter.base.items():
        if name in constants and digest_of(constants[name]) != digest:
            return f"the model has other values in {name!r}. {advice}, and not a merged export"
    missing = [name for name in adapter.base if name not in constants]
    if list(model.changes.head_calls) != adapter.head:
        return (
            f"the model has a new head, and the adapter has {'another' if adapter.head else 'none'}. {advice}"
        )
    return f"the model has no weight {missing[0]!r}. {advice}, with the same signature" if missing else None


def misfit(model: Model, adapter: Adapter, layouts: Mapping[str, Layout]) -> str | None:
    """What in the adapter has no place in the model, or is missing from it."""
    constants, tensors = named_constants(model.graph), adapter.tensors
    shapes = {name: x.type.shape for name, x in constants.items() if x.type.is_float or x.quantization}
    needed = [name for name in model.added if name in shapes]
    for name, layout in layouts.items():
        (outputs, inputs), (a, b) = layout.shape, factor_names(name)
        shapes |= {a: (adapter.rank, inputs), b: (outputs, adapter.rank)}
        needed += [a, b]
    if missing := [name for name in needed if name not in tensors]:
        return f"it lacks {missing[0]!r}"
    weights, inner = without_parameters(tensors), {weight.name for weight in find_weights(model.graph)}
    for name, array in tensors.items():
        wanted = shapes.get(name, array.shape if name in inner else None) if name in weights else ()
        if wanted is None:
            return f"the model has no weight {name!r}"
        if array.shape != wanted:
            return f"its {name!r} has the shape {list(array.shape)}, and not {list(wanted)}"
    if adapter.classes and len(adapter.classes) not in class_counts(model.graph):
        return f"it names {len(adapter.classes)} class(es), and the model has another number"
    for x in model.graph.operands:
        if (own := x.quantization) and not own.scale.ndim and (new := own.updated(tensors)) is not own:
            (low, high), zero = own.levels, new.zero_point.item()
            if not (
                0 < new.scale.item() * (high - low) <= LARGEST_FLOAT
                and low <= zero <= high
                and zero.is_integer()
            ):
                return f"its range for {x.name!r} has the scale {new.scale:g} and the zero point {zero:g}"
    return None
