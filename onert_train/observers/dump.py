"""Writes each stage of each compilation as text and for Graphviz."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from onert_train.compiler.observer import Compiled, Observer
from onert_train.files.atomic import replacing
from onert_train.ir import Graph
from onert_train.ir.errors import FileError
from onert_train.observers.graphviz import dot
from onert_train.observers.listing import listing
from onert_train.observers.paths import absolute_path


class Dump(Observer):
    """Gives each compilation the next free `compilation-N` in `folder`, so nothing is overwritten."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._root = self._folder = absolute_path(folder)
        self._stages = 0
        with self._writing():
            self._root.mkdir(parents=True, exist_ok=True)

    def on_compile(self, stage: str, graph: Graph) -> None:
        if stage == "model":
            self._start_compilation()
        self._write(stage, graph, None)

    def after_compile(self, compiled: Compiled) -> None:
        self._write(f"{compiled.kind}-plan", compiled.graph, compiled)

    def _start_compilation(self) -> None:
        for number in count(1):
            with self._writing(), suppress(FileExistsError):
                self._folder, self._stages = self._root / f"compilation-{number}", 0
                self._folder.mkdir()
                return

    def _write(self, stage: str, graph: Graph, compiled: Compiled | None) -> None:
        self._stages += 1
        drawing = dot(stage, graph, compiled.sequences if compiled else ())
        for suffix, text in (("txt", listing(stage, graph, compiled)), ("dot", drawing)):
            with replacing(self._folder / f"{self._stages}-{stage}.{suffix}") as file:
                file.write(text.encode())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(
                f"cannot write dumps in {self._root}: {error.strerror}. Name a folder that is writable and has room."
            ) from None
