"""The labels, normalisation and sample rate in TFLITE_METADATA, which MediaPipe and the Task Library obey."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from onert_train.formats.tflite.metadata import schema
from onert_train.formats.tflite.metadata.detector import Decoding, read_decoding
from onert_train.formats.tflite.metadata.editor import MetadataEditor, label_files, units
from onert_train.formats.tflite.metadata.ultralytics import Description
from onert_train.formats.wire.flatbuffer import Record
from onert_train.ir import Array, TensorType
from onert_train.ir.errors import FileError, ShapeError
from onert_train.model.metadata import (
    Convention,
    Metadata,
    Vocabulary,
    as_preprocessing,
    is_same,
    normalization,
    warn,
    without_background,
)
from onert_train.ops.detection import post_process


@dataclass(frozen=True, eq=False)
class TFLiteMetadata(Convention):
    subgraph: int = 0

    def read(self) -> Metadata:
        if description := Description.of(self.entries):
            fits = not self.new_heads and self.fits(len(description.classes), 0)
            is_plain = self.scaled_input == 0 and not self.graph.operands[self.graph.inputs[0]].quantization
            return Metadata(description.classes if fits else (), {"scale": 1 / 255} if is_plain else {})
        if not self.entries.get(schema.ENTRY):
            return Metadata()
        editor, at = MetadataEditor(self.entries, self.subgraph), self.scaled_input
        if not self._is_described(editor.main):
            return Metadata()
        labels = self._labels(editor)
        named = [names for at, names in labels.items() if self.output in (None, at)]
        rows = None if at is None else self._applied(editor.main["inputs"][at])
        preprocessing = {} if rows is None else as_preprocessing(rows)
        if (audio := _audio(editor.main)) and audio["sample_rate"] and audio["channels"] <= 1:
            preprocessing["sample_rate"] = audio["sample_rate"]
        return Metadata(named[0] if len(named) == 1 else (), preprocessing)

    def vocabulary(self) -> Vocabulary | None:
        editor = MetadataEditor(self.entries, self.subgraph)
        inputs = editor.main["inputs"]
        for unit in (
            *editor.main["input_process_units"],
            *(x for each in inputs for x in each["process_units"]),
        ):
            if (kind := schema.TOKENIZERS.get(unit["options_type"])) and (options := unit["options"]):
                content = b"".join(map(editor.content, options["vocab_file"][:1]))
                pattern = options["delim_regex_pattern"] if kind == "regex" else ""
                return Vocabulary(kind, content, pattern or "", tuple(each["name"] or "" for each in inputs))
        return None

    def rewritten(self, own: Metadata, suffix: str, dropped: list[str]) -> Mapping[str, bytes]:
        if (description := Description.of(self.entries)) and own.classes and not self.has_new_outputs:
            return {} if own.classes == description.classes else description.with_classes(own.classes)
        try:
            editor = MetadataEditor(self.entries, self.subgraph, dropped)
        except FileError:
            dropped += [schema.ENTRY] if self.new_heads else []
            return dict.fromkeys(self.entries if self.new_heads else (), b"")
        if not editor.model and suffix == ".tflite" and (channels := self._classified_channels(own)):
            editor.describe_image_model(
                channels, "segmenter" if "mask_values" in own.preprocessing else "classifier"
            )
        elif not editor.model and suffix == ".tflite" and self._classifies_waveforms(own):
            editor.describe_sound_classifier()
        elif not editor.model and suffix == ".tflite" and (order := self._detection_order(own)):
            editor.describe_detector(order)
        elif self.has_new_outputs and editor.main:
            editor.replace_outputs()
        if self._is_described(editor.main):
            self._state_classes(editor, own.classes)
            self._state_input(editor, own.preprocessing)
        elif self.new_heads and editor.main:
            editor.drop_all()
        return editor.finish(own.classes, bool(self.new_heads))

    @cached_property
    def decoding(self) -> Decoding | None:
        """Returns how MediaPipe turns the two outputs into boxes, if the metadata says so and it fits them."""
        types = self.graph.types(self.graph.outputs)
        with suppress(FileError, ShapeError):
            is_raw = [type.rank for type in types] == [3, 3]
            if is_raw and (found := read_decoding(MetadataEditor(self.entries, self.subgraph).main)):
                offsets, scores = (types[at] for at in found.outputs)
                op = replace(found.op, classes=scores.shape[-1])  # A new head may have changed them.
                op.infer(offsets, scores, TensorType.of(found.anchors))
                return found._replace(op=op)
        return None

    def _is_described(self, main: Record) -> bool:
        inputs_fit = len(main["inputs"]) == len(self.graph.inputs)
        return inputs_fit and len(main["outputs"]) == len(self.graph.outputs)

    def _labels(self, editor: MetadataEditor) -> dict[int, tuple[str, ...]]:
        """Returns the names in each output's first label file, which is the default one, where they fit."""
        found = {}
        for at, tensor in enumerate(editor.main["outputs"]):
            names = [name for file in label_files(tensor)[:1] for name in editor.lines(file)]
            while names and not names[-1] and not self.fits(len(names), at):
                names.pop()
            names = list(without_background(names, self.graph))
            if self.fits(len(names), at) and at not in self.new_heads:
                found[at] = tuple(name or str(number) for number, name in enumerate(names))
        return found

    def _state_classes(self, editor: MetadataEditor, classes: tuple[str, ...]) -> None:
        labels, outputs = self._labels(editor), editor.main["outputs"]
        fitting = [at for at in range(len(outputs)) if self.fits(len(classes), at)]
        # Names go to the output that was chosen, or else to the only one that they can be meant for.
        meant = [at for at in labels if at in fitting or not classes] or fitting
        targets = [self.output] if self.output is not None else meant if len(meant) == 1 else []
        for at, tensor in enumerate(outputs):
            names = classes if at in targets and at in fitting else ()
            is_float = self.graph.operands[self.graph.outputs[at]].type.is_float
            if len(names) == 2 and self.fits(1, at) and is_float:
                names = names[1:]  # One unit gives the probability of the second class.
            if at in self.new_heads:
                editor.forget_scores(tensor, self.graph.operands[self.graph.outputs[at]].type.shape)
                editor.set_labels(tensor, names)
            elif at in targets and (names or not classes) and labels.get(at, ()) not in (names, classes):
                editor.set_labels(tensor, names)

    def _state_input(self, editor: MetadataEditor, preprocessing: Mapping[str, Any]) -> None:
        if (audio := _audio(editor.main)) and type(rate := preprocessing.get("sample_rate")) is int:
            audio["sample_rate"] = rate
        if (at := self.scaled_input) is None:
            return
        tensor, own = editor.main["inputs"][at], normalization(preprocessing)
        if preprocessing.get("channel_order") == "bgr" and _is_image(tensor):
            editor.forget_colors(tensor)
        if own is None:
            return
        applied, is_stated = self._applied(tensor), bool(units(tensor, schema.NORMALIZATION))
        if is_stated and applied is not None and is_same(own, applied) and np.allclose(own, applied):
            return
        # Applications apply one value, or one for each entry of the last axis.
        sizes = (1, *self.graph.operands[self.graph.inputs[at]].type.shape[-1:])
        if _is_image(tensor) and np.ptp(own, axis=1).any():
            warn(
                "MediaPipe refuses a mean or std for each channel. If it is to run the export, tune with one of each"
            )
        editor.set_normalization(tensor, own if own.shape[1] in sizes else None)

    def _classified_channels(self, own: Metadata) -> int:
        """Returns the image's channels for an image classifier or segmenter of which all is known, or else 0."""
        if self.subgraph or len(self.graph.inputs) != 1 or len(self.graph.outputs) != 1:
            return 0
        x, y = self.graph.types((*self.graph.inputs, *self.graph.outputs))
        if (
            x.rank != 4
            or not y.is_float
            or y.rank < 2
            or (set(y.shape[1:-1]) - {1} and "mask_values" not in own.preprocessing)
        ):
            return 0
        # A spectrogram has one channel too.
        is_colored = x.shape[3] == 3 and 1 not in x.shape[1:]
        is_image = x.shape[3] in (1, 3) if "resize" in own.preprocessing else is_colored
        is_scaled = x.dtype == np.uint8 or normalization(own.preprocessing) is not None
        is_rgb = own.preprocessing.get("channel_order") != "bgr"
        return x.shape[3] if is_image and is_scaled and is_rgb and self.fits(len(own.classes), 0) else 0

    def _classifies_waveforms(self, own: Metadata) -> bool:
        """Tells whether the model is a classifier of plain waveforms, of which all is known."""
        ends = self.graph.types((*self.graph.inputs, *self.graph.outputs))
        is_plain = own.preprocessing.keys() - {"duration", "silence_db"} == {"sample_rate"}
        is_simple = not self.subgraph and len(ends) == 2 and all(each.is_float for each in ends)
        return is_plain and is_simple and self.fits(len(own.classes), 0)

    def _detection_order(self, own: Metadata) -> list[int]:
        """Returns which result of an SSD's post-processing each output is, if all is known of the model."""
        last, inputs = post_process(self.graph), self.graph.types(self.graph.inputs)
        if (
            self.subgraph
            or len(inputs) != 1
            or not last
            or sorted(last.outputs) != sorted(self.graph.outputs)
        ):
            return []
        is_rgb = inputs[0].shape[3:] == (3,) and own.preprocessing.get("channel_order") != "bgr"
        is_known = is_rgb and own.classes and normalization(own.preprocessing) is not None
        return [last.outputs.index(each) for each in self.graph.outputs] if is_known else []

    def _applied(self, tensor: Record) -> Array | None:
        """Returns the normalisation that the scaled input really gets in an application."""
        options = [unit["options"] for unit in units(tensor, schema.NORMALIZATION)]
        stated = normalization(options[0] or {}) if options else None
        own = self.graph.operands[self.graph.inputs[self.scaled_input or 0]].quantization
        if not (own and own.dtype.itemsize == own.scale.size == 1 and _is_image(tensor)):
            return stated
        # MediaPipe and the Task Library copy pixels into uint8, whatever is stated. They take no int8, so there
        # the stated values are quantized, unless they are plainly not meant for the input's range.
        raw = np.array([[own.zero_point.item() - np.iinfo(own.dtype).min], [1 / own.scale.item()]])
        is_meant = own.dtype == np.int8 and stated is not None and np.allclose(stated[1], raw[1], 0.5)
        return stated if is_meant else raw


def _audio(main: Record) -> Record | None:
    """Returns the AudioProperties of the only input."""
    content = main["inputs"][0]["content"] if len(main["inputs"]) == 1 else None
    return (
        content["content_properties"]
        if content and content["content_properties_type"] == schema.AUDIO
        else None
    )


def _is_image(tensor: Record) -> bool:
    return bool(tensor["content"]) and tensor["content"]["content_properties_type"] == schema.IMAGE
