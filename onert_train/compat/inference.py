"""A model that is prepared for inference, with onert's view of shapes and quantized tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import onert_train as ot
from onert_train.compat.config import Config
from onert_train.compat.tensors import resized, stored_types
from onert_train.compat.watching import Watchers, checked_path
from onert_train.ir import Array, Shape, TensorType
from onert_train.ir.types import fits

_TIMES = Path("exec_time.json")
_SESSIONS_KEPT = 4


class Inference:
    def __init__(self, model: ot.Model, config: Config, profiles: bool) -> None:
        self._model, self._runtime = model, config.runtime(model)
        backends, executor = self._runtime["backends"], self._runtime["executor"]
        threads = self._runtime["threads"]
        if profiles or config.is_on("PROFILING_MODE"):
            path = checked_path(config, "PROFILING_MODE", _TIMES)
            ot.measure(model, path, backends=backends, executor=executor, threads=threads)
        if config.is_on("USE_SCHEDULER"):
            if not _TIMES.exists():
                raise ot.Error(f"USE_SCHEDULER needs the times in {_TIMES}. Run once with PROFILING_MODE=1")
            self._runtime["placement"] = ot.schedule(
                model, _TIMES, backends=backends, executor=executor, threads=threads
            )
        self._watchers = Watchers(config)
        self._runtime["observers"] = self._watchers.observers
        self._session = ot.Session(model, **self._runtime)
        self._resized = lru_cache(_SESSIONS_KEPT)(self._resize)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        shapes = tuple([array.shape for array in inputs])
        session = self._session if self._differ_only_in_batch(shapes) else self._resized(shapes)
        outputs, graph = session.run(list(inputs)), self._model.graph
        self._watchers.note_run()
        schemes = [graph.operands[each].quantization for each in graph.outputs]
        return [scheme.stored(x) if scheme else x for scheme, x in zip(schemes, outputs, strict=True)]

    def output_types(self, shapes: Sequence[Shape]) -> list[TensorType]:
        model = self._model
        if model.dynamic_shapes or not self._differ_only_in_batch(shapes):
            graph = model.graph_at(shapes)
            return stored_types(graph, graph.outputs)
        own = model.input_types[0].shape if shapes else ()
        runs = shapes[0][0] // own[0] if own and own[0] else 1
        types = stored_types(model.graph, model.graph.outputs)
        return [
            x.with_shape((x.shape[0] * runs, *x.shape[1:])) if x.rank and not x.is_dynamic else x
            for x in types
        ]

    def _differ_only_in_batch(self, shapes: Sequence[Shape]) -> bool:
        return all(
            fits(shape[1:], x.shape[1:]) for shape, x in zip(shapes, self._model.input_types, strict=True)
        )

    def _resize(self, shapes: Sequence[Shape]) -> ot.Session:
        return ot.Session(resized(self._model, shapes), **self._runtime)
