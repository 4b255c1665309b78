"""What the server and every node must have alike before their weights may be averaged."""

from __future__ import annotations

import json
import zlib
from base64 import b64decode
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np

from onert_train.adapt.identity import digest_of, named_constants
from onert_train.adapt.lora import adapter_scale
from onert_train.compiler.training.weights import find_weights
from onert_train.data import Dataset
from onert_train.data.naming import folded, listed
from onert_train.data.preprocessing import Preprocessing
from onert_train.ir.errors import OptionError
from onert_train.model.model import Model
from onert_train.training.trainer import Trainer

# Strategies change values, and pass names on. So the terms travel as the name of an empty array.
PREFIX = "onert_train.terms="

_SCALING, _TOKENIZER = "scaling", "tokenizer_json"
# These say how a node's own files are laid out, or what a run found, and not what the model is fed.
_LOCAL = {
    *("label_column", "label_separator", "ignore_columns", "group_column", "text_column", "encoding", "hop"),
    *("mask_values", "normal_label", "silence_db", "multi_label", "anomaly_threshold", "embedding"),
}
# Arrays do not state these, as images do.
_USUAL = {_SCALING: [[1.0], [0.0]], "resize": "stretch", "channel_order": "rgb"}
_FROM_SHAPE = ("size", "channels")
_DIGITS = 16
_PEER_DIGITS = 4  # Enough to notice a mistake, and too few to single out what they stand for.


class Refusal(OptionError):
    """An error whose message quotes nothing of a node's data, so that the server may have it."""


@dataclass(frozen=True)
class Terms:
    """What the arrays' values mean. Empty classes and absent settings are not known, unless there is a task."""

    frozen: str  # A digest of the weights that do not travel.
    lora_scale: float = 0
    classes: Sequence[str] = ()
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    task: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)  # What the task's recipe found by trials.

    @staticmethod
    def of(trainer: Trainer, data: object = None) -> Terms:
        model, travelling = trainer.engine.model, trainer.engine.state.constants().keys()
        classes, settings = model.classes, dict(model.preprocessing)
        if isinstance(data, Dataset):
            classes, settings = data.classes or classes, dict(data.preprocessing) or settings
            if not Preprocessing.parse(settings).has_scaling:
                settings["scale"] = 1  # Its reader has left the values as they are.
        if isinstance(recorded := settings.get(_TOKENIZER), str):
            settings[_TOKENIZER] = _tokenizer_digest(recorded)
        lora_scale = adapter_scale(model) if model.is_adapted else 0
        return Terms(_frozen_digest(model, travelling), lora_scale, classes, settings)

    @staticmethod
    def among(names: Collection[str]) -> Terms | None:
        """Returns None for arrays that `get_arrays` did not make."""
        for name in names:
            if name.startswith(PREFIX):
                with suppress(ValueError, TypeError):
                    return Terms(**json.loads(name.removeprefix(PREFIX)))
                raise OptionError(
                    "the arrays' terms cannot be read. Give the server and the nodes the same onert-train"
                )
        return None

    @property
    def name(self) -> str:
        return PREFIX + json.dumps(asdict(self), sort_keys=True, separators=(",", ":"))

    def adopted_by(self, model: Model) -> dict[str, Any]:
        """Returns the model's preprocessing with the server's laid over it, as a node's readers take it."""
        settings = {name: value for name, value in self.preprocessing.items() if name != _TOKENIZER}
        return Preprocessing.parse(settings).with_defaults(model.preprocessing)

    def require(self, own: Terms, who: str) -> None:
        """Raises `Refusal` unless `own` fits these terms, which are the server's."""
        if cause := self._other_model(own) or self._other_classes(own) or self._other_preprocessing(own):
            raise Refusal(f"{who} {cause}")

    def left_open(self, own: Terms) -> dict[str, Any]:
        """Returns what a node knows and the server does not, on which only nodes can agree among themselves."""
        stated = _compared(self.preprocessing)
        found = {
            name: value
            for name, value in _compared(own.preprocessing).items()
            if name not in (*stated, *_FROM_SHAPE) and value != _USUAL.get(name)
        }
        return found | (
            {"classes": list(map(folded, own.classes))} if own.classes and not self.classes else {}
        )

    def _other_model(self, own: Terms) -> str:
        if self.task and own.task and own.task != self.task:
            return f"has another task than the server's, {self.task}. Give both the same `task`"
        if own.lora_scale != self.lora_scale:
            return (
                f"scales its adapters otherwise than the server, whose alpha / rank is {self.lora_scale:g}. "
                "Give both the same rank and alpha"
            )
        if own.frozen != self.frozen:
            return (
                "has other frozen weights than the server. Give both the same release of the model file, "
                "and the same `seed` if a new head or an adapter is frozen"
            )
        return ""

    def _other_classes(self, own: Terms) -> str:
        ours, theirs = list(map(folded, own.classes)), list(map(folded, self.classes))
        if not ours or ours == theirs or not (theirs or self.task):
            return ""
        if not theirs:
            return "names its classes, and the server only numbers them. Give the server `class_names`"
        how = "its classes in another order" if sorted(ours) == sorted(theirs) else "other classes"
        return f"has {how} than the server: {listed(self.classes)}. Give its model those, in that order"

    def _other_preprocessing(self, own: Terms) -> str:
        theirs = _compared(self.preprocessing)
        for name, value in _compared(own.preprocessing).items():
            if value != theirs.get(name, value):
                shown = {key: x for key, x in self.preprocessing.items() if _group(key) == name}
                which = "tokenizer" if name == _TOKENIZER else f"preprocessing, {json.dumps(shown):.300},"
                return f"lacks the server's {which} and has another. Give both the same"
        if self.task and (unstated := self.left_open(own)):
            return (
                f"has a setting {min(unstated)!r} in its preprocessing, and the server has none. "
                "Give both the same options, and data of the same kind"
            )
        return ""


def peer_key(unstated: Mapping[str, Any]) -> str:
    """Names a metric. Flower's strategies refuse to aggregate replies whose metrics have different names."""
    return f"agreed-{_digest(json.dumps(unstated, sort_keys=True).encode())[:_PEER_DIGITS]}"


def _frozen_digest(model: Model, travelling: Collection[str]) -> str:
    constants = named_constants(model.graph)
    names = {weight.name for weight in find_weights(model.graph) if not weight.tie}
    frozen = sorted(names.intersection(constants).difference(travelling))
    return _digest(json.dumps([(name, digest_of(constants[name])) for name in frozen]).encode())


def _tokenizer_digest(recorded: str) -> str:
    with suppress(ValueError, zlib.error):  # Builds of zlib deflate one text differently.
        return _digest(zlib.decompress(b64decode(recorded)))
    return _digest(recorded.encode())


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:_DIGITS]


def _group(name: str) -> str:
    return _SCALING if name in Preprocessing.names() else name


def _compared(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps what decides the model's inputs, with the scaling as a factor and a shift, however it was spelt."""
    given = Preprocessing.parse(settings)
    found = {name: json.loads(json.dumps(x)) for name, x in given.others.items() if name not in _LOCAL}
    if given.has_scaling:
        mean, std = np.array(given.mean or [0.0]), np.array(given.std or [1.0])
        parts = (given.scale or 1) / std, ((given.offset or 0) - mean) / std
        rounded = ([float(f"{x:.5g}") + 0 for x in part] for part in parts)
        found[_SCALING] = [part[:1] if len(set(part)) == 1 else part for part in rounded]
    return found
