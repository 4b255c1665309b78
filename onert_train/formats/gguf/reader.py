"""Opens a GGUF file as a language model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onert_train.formats.gguf.architectures import EMBEDDING, Settings, settings_of
from onert_train.formats.gguf.decoder import INPUTS, Decoder, cache_shapes
from onert_train.formats.gguf.file import GgufFile, parse
from onert_train.formats.importing.tracing import blaming
from onert_train.ir import INT32, Array, Graph, Shape
from onert_train.ir.errors import FileError, GraphError, OptionError, UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.ir.types import UNKNOWN
from onert_train.model.model import FileInfo, Model

_FIRST_SHAPES = [(1, 2)] * len(INPUTS)
_DYNAMIC_SHAPES = ((UNKNOWN, UNKNOWN),) * len(INPUTS)


@dataclass(frozen=True)
class GgufSource:
    file: GgufFile
    settings: Settings

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        return Decoder(self.file, self.settings, shapes).graph()

    def export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        from onert_train.formats.gguf.export import export

        export(self.file, weights, path, metadata)

    def metadata(self, name: str) -> bytes:
        return self.file.text(name, "").encode()


def read(data: Array, path: Path, evaluate: HostEvaluator) -> Model:
    file = parse(data, path)
    if file.text("general.type", "model") == "adapter":
        raise FileError(
            f"{path} is an adapter. Open the model that it was trained on, and give this file as its adapter."
        )
    if (parts := file.integer("split.count", 1)) > 1:
        raise UnsupportedError(
            f"{path} is one of {parts} parts of a model. Join them with `llama-gguf-split --merge`."
        )
    source = GgufSource(file, settings_of(file))
    decoder = Decoder(file, source.settings, _FIRST_SHAPES)
    with blaming(path, faults=(GraphError,)):
        graph = decoder.graph()
    return Model(
        path.stem,
        graph,
        tuple(decoder.layers),
        source,
        _DYNAMIC_SHAPES,
        file=FileInfo(exports_in_turn=True, parsed=file),
    )


def gguf_of(model: Model) -> GgufFile | None:
    """Returns the file behind a model, unless that is of another format."""
    return model.file.parsed if isinstance(model.file.parsed, GgufFile) else None


def random_inputs(file: GgufFile, shape: Shape, random: np.random.Generator) -> list[Array]:
    """Draws whole sequences of tokens. Positions and ends that were random too would leave attention out."""
    tokens = random.integers(0, file.tensors[EMBEDDING].shape[0], shape, INT32)
    return [tokens, np.indices(shape, INT32)[1], np.full_like(tokens, shape[1])]


def generation_form(model: Model) -> Model:
    """Returns the model with a cache of keys and values, which gives logits for the last token only.

    `positions` and `ends` cover the past tokens and then the new ones. After them come each block's past keys and
    values, as [batch, heads, past, features]. Those of the new tokens follow the logits, in the same order.
    """
    if (file := gguf_of(model)) is None:
        raise OptionError(f"{model.name} cannot generate text. Use a language model in a .gguf file")
    settings, source = settings_of(file), model.whole_source
    graph = source.trace([(1, 1), (1, 2), (1, 2), *cache_shapes(settings, 1, 1)])
    dynamic_shapes = (*_DYNAMIC_SHAPES, *cache_shapes(settings, UNKNOWN, UNKNOWN))
    return replace(model, graph=graph, source=source, dynamic_shapes=dynamic_shapes)
