"""LoRA: gives a model adapters, merges them on export, and saves and loads them on their own."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, sqrt
from numbers import Real
from pathlib import Path

import numpy as np

from onert_train.adapt.adapter_files import read_any, write_any
from onert_train.adapt.identity import digest_of, named_constants, weight_digests
from onert_train.adapt.selectors import Trainable, select_weights
from onert_train.compiler.passes.low_rank import Kernels, Layout, factor_names, with_adapters
from onert_train.compiler.passes.values import combined, with_values
from onert_train.compiler.training.ties import with_ties
from onert_train.compiler.training.weights import find_weights, ties_of, with_copies
from onert_train.files.pages import PIECE, evict_pages
from onert_train.files.resident import present_limit
from onert_train.files.scratch import spilled
from onert_train.formats.state.adapter import LARGEST_FLOAT, MAX_RANK, Adapter
from onert_train.ir import FLOAT32, Array, Graph, Shape
from onert_train.ir.arguments import whole_number
from onert_train.ir.errors import Error, FileError, NonFiniteError, OptionError, UnsupportedError
from onert_train.ir.quantization import without_parameters
from onert_train.ir.types import ceil_div
from onert_train.model.metadata import class_counts
from onert_train.model.model import Model, as_path, require_model
from onert_train.ops.stored import stored_weights

_PIECE = 2**17  # Elements of a stored weight that are decoded at once.


def add_lora(
    model: Model, *, rank: int = 8, alpha: float | None = None, layers: Trainable = "all", seed: int = 0
) -> Model:
    """Returns the model with y = W x + (alpha / rank) B (A x) in its dense, matmul and 1x1 convolution layers.

    `layers` selects as `trainable` does. `alpha` is the rank unless given. B starts at zero, so the model
    computes what it did. A trainer trains the adapters and any new head, and its export merges them into W.
    """
    _require_plain(model)
    rank = whole_number("rank", rank, 1, MAX_RANK)
    if alpha is not None and not (isinstance(alpha, Real) and 0 < float(alpha) <= LARGEST_FLOAT):
        raise OptionError(f"alpha must be a number above 0, but is {alpha!r}")
    random = np.random.default_rng(whole_number("seed", seed, 0))
    layouts, factors = _selected_kernels(model, layers), {}
    for name, layout in layouts.items():
        (outputs, inputs), (a, b) = layout.shape, factor_names(name)
        # As in PEFT: the start of PyTorch's Linear, which is uniform within 1 / sqrt(inputs).
        factors[a] = (random.uniform(-1, 1, (rank, inputs)) / sqrt(inputs)).astype(FLOAT32)
        factors[b] = np.zeros((outputs, rank), FLOAT32)
    if present_limit() < inf:  # A trainer reads them once, into weights of its own.
        factors = spilled(factors)
    return _Adapted(model, rank, float(rank if alpha is None else alpha), layouts, factors, {}).model()


def save_adapter(model: Model, weights: Mapping[str, Array], path: Path) -> None:
    """Writes an adapter from what an export would be given: trained weights, statistics and activations' ranges."""
    source = _adapted_source(model)
    base, constants = source.base, named_constants(source.base.graph)
    factors, values = source.updated(weights)
    head = {name: real for name in base.added if (real := constants[name].real) is not None}
    adapter = Adapter(
        tensors={**head, **values, **factors},
        rank=source.rank,
        alpha=source.alpha,
        targets=list(source.layouts),
        base=weight_digests(base),
        head=base.changes.head_calls,
        classes=model.classes,
        preprocessing=dict(model.preprocessing),
    )
    write_any(adapter, model, path)


def load_adapter(model: Model, path: str | os.PathLike[str]) -> Model:
    """Applies a file that `Trainer.save_adapter` wrote, any new head included, to the original model."""
    _require_plain(model)
    adapter = read_any(model, as_path(path))
    if adapter.head and not model.changes.head_calls:
        from onert_train.adapt.heads import repeat_calls

        try:
            model = repeat_calls(model, adapter.head)
        except Error as error:
            raise FileError(
                f"{path} does not fit {model.name}, which cannot be given its head: {error}"
            ) from None
    if problem := _base_mismatch(model, adapter):
        raise FileError(f"{path} does not fit {model.name}: {problem}")
    kernels, values = _kernels(model, adapter.targets), dict(adapter.tensors)
    try:
        layouts = {name: kernels.layout(name) for name in adapter.targets}
    except UnsupportedError as error:
        raise FileError(f"{path} does not fit {model.name}: {error}. Save the adapter again") from None
    if problem := _tensor_mismatch(model, adapter, layouts):
        raise FileError(f"{path} does not fit {model.name}: {problem}. Save the adapter again")
    factors = {
        factor: values.pop(factor).astype(FLOAT32) for name in layouts for factor in factor_names(name)
    }
    adapted = _Adapted(model, adapter.rank, adapter.alpha, layouts, factors, values).model()
    classes = tuple(adapter.classes) or adapted.classes
    return replace(adapted, classes=classes, preprocessing=adapter.preprocessing or adapted.preprocessing)


@dataclass(frozen=True)
class _Adapted:
    """The source of a model with adapters."""

    base: Model
    rank: int
    alpha: float
    layouts: Mapping[str, Layout]
    factors: Mapping[str, Array]
    values: Mapping[str, Array]  # What an adapter's file has for the base's own weights and ranges.

    def model(self) -> Model:
        graph, added = self._adapt(self.base.graph), (*self.base.added, *self.factors)
        changes = self.base.changes._replace(added=added, has_adapters=True)
        return replace(self.base, graph=graph, source=self, changes=changes)

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        return self._adapt(self.base.source.trace(shapes))

    def export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        merged: Mapping[str, Array] = _Merged(self.trained(weights))
        if not self.base.file.exports_in_turn:
            merged = spilled(merged, in_memory=PIECE)
        self.base.source.export(with_copies(self.base.graph, merged), path, metadata)

    def metadata(self, name: str) -> bytes:
        return self.base.source.metadata(name)

    def updated(self, weights: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        """Returns `factors` and `values` after training."""
        others = {name: array for name, array in weights.items() if name not in self.factors}
        factors = {name: weights.get(name, array) for name, array in self.factors.items()}
        return factors, combined(self.base.graph, self.values, others)

    def trained(self, weights: Mapping[str, Array]) -> _Adapted:
        factors, values = self.updated(weights)
        return replace(self, factors=factors, values=values)

    def _adapt(self, graph: Graph) -> Graph:
        graph = with_values(graph, with_copies(self.base.graph, self.values))
        tied = with_ties(graph, ties_of(self.base.graph, self.layouts))
        return with_adapters(tied, self.layouts, self.factors, self.alpha / self.rank)


class _Merged(Mapping[str, Array]):
    """The base's changed weights. Each kernel is merged when it is read, so that an export need hold only one."""

    def __init__(self, source: _Adapted) -> None:
        self._source, graph = source, source.base.graph
        self._names, self._constants = (
            dict.fromkeys((*source.values, *source.layouts)),
            named_constants(graph),
        )
        self._stored = {graph.operands[at].name: x for at, x in stored_weights(graph).items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Array:
        source = self._source
        if (layout := source.layouts.get(name)) is None:
            return source.values[name]
        a, b = (source.factors[factor] for factor in factor_names(name))
        with np.errstate(over="ignore", invalid="ignore"):
            change = (source.alpha / source.rank * b) @ a
            if stored := self._stored.get(name):
                merged, step = layout.as_stored(change), ceil_div(_PIECE, stored.shape[1])
                for start in range(0, len(merged), step):
                    merged[start : start + step] += stored.rows(start, start + step)
                    evict_pages(stored.arrays)
            else:
                kernel = np.asarray(source.values.get(name, self._constants[name].real))
                if (own := self._constants[name].quantization) and name not in source.values:
                    kernel = own.dithered(kernel)  # Or all changes of less than half a step would be lost.
                merged = layout.added(kernel, change)
                evict_pages(x for x in [self._constants[name].data] if x is not None)
        if not np.isfinite([merged.min(initial=0), merged.max(initial=0)]).all():
            raise NonFiniteError(
                f"nothing was exported: merging its adapter makes {name!r} infinite or NaN. "
                "Train it again with a lower alpha or learning rate"
            )
        return merged


def with_trained(model: Model, weights: Mapping[str, Array]) -> Model:
    """Returns a model with adapters, given a trainer's weights."""
    trained = _adapted_source(model).trained(weights).model()
    return replace(trained, classes=model.classes, preprocessing=model.preprocessing)


def _kernels(model: Model, names: Collection[str]) -> Kernels:
    """Finds the kernels' layers. Merging changes a kernel's copies too, so their layers count as its own."""
    return Kernels(with_ties(model.graph, ties_of(model.graph, names)))


def largest_kernel(model: Model) -> int:
    """Counts the values of the largest kernel that an export merges."""
    return max(
        (layout.shape[0] * layout.shape[1] for layout in _adapted_source(model).layouts.values()), default=0
    )


def adapter_scale(model: Model) -> float:
    source = _adapted_source(model)
    return source.alpha / source.rank


def _adapted_source(model: Model) -> _Adapted:
    if not isinstance(source := model.whole_source, _Adapted):
        raise OptionError(
            f"{model.name} has no adapters to save. Give it some with ot.add_lora(model) before training, "
            "or save the whole model with export"
        )
    return source


def _require_plain(model: Model) -> None:
    if require_model(model).is_adapted:
        raise OptionError(
            f"{model.name} has adapters already. Start from the model without them, or export it, which merges "
            "them, and load that file"
        )


def _selected_kernels(model: Model, layers: Trainable) -> dict[str, Layout]:
    """Returns the selected kernels that can take an adapter. Only one that is asked for by name must."""
    chosen = select_weights(model, layers, for_adapters=True)
    kernels, layouts, reasons = _kernels(model, {weight.name for weight in chosen}), {}, []
    named = layers if isinstance(layers, list | tuple | set) else [layers]
    vocabulary = {x.name for x in model.graph.operands if x.role == "vocabulary"}
    for weight in sorted(chosen, key=lambda weight: weight.kind != "kernel"):
        is_named = any(isinstance(name, str) and name == weight.name for name in named)
        try:
            if weight.name in vocabulary and not is_named:
                raise UnsupportedError(
                    f"{weight.name!r} has a row for each token, and is adapted only by name"
                )
            if weight.name in model.added:
                raise UnsupportedError(f"{weight.name!r} is new, and trains whole")
            layouts[weight.name] = kernels.layout(weight.name)
        except UnsupportedError as error:
            if is_named:
                raise OptionError(
                    f"{weight.name!r} can take no adapter: {error}. Leave it out of `layers`"
                ) from None
            reasons.append(f" ({error})")
    if not layouts:
        raise OptionError(
            f"layers={layers!r} selects no kernel that can take an adapter{''.join(reasons[:1])}. Choose dense, "
            "matmul or 1x1 convolution layers, which `onert-train inspect` lists, or train without adapters"
        )
    return layouts


def _base_mismatch(model: Model, adapter: Adapter) -> str | None:
    """Says why the adapter is not this model's, and what to do."""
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


def _tensor_mismatch(model: Model, adapter: Adapter, layouts: Mapping[str, Layout]) -> str | None:
    """Says what in the adapter has no place in the model, or is missing from it."""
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
            span = new.scale.item() * (high - low)
            if not (0 < span <= LARGEST_FLOAT and low <= zero <= high and zero.is_integer()):
                return f"its range for {x.name!r} has the scale {new.scale:g} and the zero point {zero:g}"
    return None
