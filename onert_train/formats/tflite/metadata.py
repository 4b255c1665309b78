"""Reads the labels and the normalisation in TFLITE_METADATA."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from onert_train.formats.tflite import metadata_schema as schema
from onert_train.formats.tflite.archive import ARCHIVE, unzipped
from onert_train.formats.tflite.flatbuffer import Document, Layout, Table
from onert_train.ir import Array
from onert_train.ir.convention import Convention, as_preprocessing, normalization
from onert_train.ir.errors import FileError
from onert_train.ir.notes import Notes

Tree: TypeAlias = dict[str, Any]  # A table's fields that are present.


@dataclass(frozen=True, eq=False)
class TFLiteMetadata(Convention):
    subgraph: int = 0

    def read(self) -> Notes:
        main, at = self.main(self.tree()), self.scaled_input
        if main is None:
            return Notes()
        files = unzipped(self.entries.get(ARCHIVE, b""))
        named = [names for at in range(len(main["outputs"])) if (names := self.labels(main, at, files))]
        rows = None if at is None else self.applied(main["inputs"][at])
        return Notes(named[0] if len(named) == 1 else (), {} if rows is None else as_preprocessing(rows))

    def tree(self) -> Tree:
        if not (content := self.entries.get(schema.ENTRY)):
            return {}
        if content[4:8] != schema.IDENTIFIER:
            raise FileError(f"{schema.ENTRY} does not have the identifier {schema.IDENTIFIER.decode()}")
        return _tree(Document(np.frombuffer(content, np.uint8)).root(schema.MODEL))

    def main(self, tree: Tree) -> Tree | None:
        """Returns the part about our subgraph, if that has an entry for each input and each output."""
        main: Tree = next(iter(tree.get("subgraphs", [])[self.subgraph :]), {})
        counts = [len(main.get(side, ())) for side in ("inputs", "outputs")]
        return main if counts == [len(self.graph.inputs), len(self.graph.outputs)] else None

    def labels(self, main: Tree, output: int, files: dict[str, bytes]) -> tuple[str, ...]:
        """Returns the names in the output's first label file, which is the default one, if they fit it."""
        first = label_files(main["outputs"][output])[:1]
        names = lines(files.get(first[0].get("name", ""), b"")) if first else []
        while names and not names[-1] and not self.fits(len(names), output):
            names.pop()
        fits = self.fits(len(names), output)
        return tuple(name or str(number) for number, name in enumerate(names)) if fits else ()

    def applied(self, tensor: Tree) -> Array | None:
        """Returns the normalisation that the scaled input really gets in an application."""
        stated = normalization(next(iter(units(tensor, schema.NORMALIZATION)), {}).get("options", {}))
        raw = self.raw_pixels
        if raw is None or tensor.get("content", {}).get("content_properties_type") != schema.IMAGE:
            return stated
        # MediaPipe and the Task Library copy pixels into uint8, whatever is stated. They take no int8, so there
        # the stated values are quantized, unless they are plainly not meant for the input's range.
        if self._quantization.dtype == np.uint8 or stated is None:
            return raw
        return stated if np.allclose(stated[1], raw[1], 0.5) else raw

    @property
    def raw_pixels(self) -> Array | None:
        """The normalisation that results if pixels fill the 256 levels of a quantized input."""
        own = self._quantization
        if not own or own.dtype.itemsize != 1 or own.scale.size != 1:
            return None
        return np.array([[own.zero_point.item() - np.iinfo(own.dtype).min], [1 / own.scale.item()]])

    @property
    def _quantization(self) -> Any:
        return self.graph.operands[self.graph.inputs[self.scaled_input or 0]].quantization


def label_files(tensor: Tree) -> list[Tree]:
    types = (schema.AXIS_LABELS, schema.VALUE_LABELS)
    return [file for file in tensor.get("associated_files", ()) if file.get("type") in types]


def units(tensor: Tree, *tags: int) -> list[Tree]:
    return [unit for unit in tensor.get("process_units", ()) if unit.get("options_type") in tags]


def lines(content: bytes) -> list[str]:
    text = content.decode("utf-8-sig", "replace").removesuffix("\n")
    return [line.strip() for line in text.split("\n")] if text else []


def _tree(table: Table) -> Tree:
    tree: Tree = {}
    for name, field in table.layout.fields.items():
        if table.locate(name) is None:
            continue
        value = table[name]
        if field.kind == "opaque":
            layout = dict(enumerate(schema.UNIONS[name], 1)).get(table[f"{name}_type"], Layout(name))
            value = table.union(name, layout)
        if isinstance(value, Table):
            value = _tree(value)
        elif isinstance(field.kind, list):
            value = list(map(_tree, value))
        elif isinstance(value, range):
            table.document.spend(len(value))
            value = bytes(table.document.memory[value.start : value.stop])
        tree[name] = value
    return tree
