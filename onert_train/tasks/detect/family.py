"""What the detection task needs to know of one family of detectors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from onert_train.ir import Array
from onert_train.losses import Loss
from onert_train.model.model import Model


class Detector(ABC):
    """One model's detection head. A family is a subclass, and an entry in `FAMILIES` of task.py.

    Boxes are (top, left, bottom, right), in fractions of the model's input.
    """

    name: ClassVar[str]
    # Defaults for `finetune`'s keywords that say how the family takes images, such as resize and scale.
    options: Mapping[str, Any] = {}
    rates: Sequence[float] = (3e-4,)  # As in `Recipe`.
    classes: int  # Without any background.
    outputs: Sequence[str | int]  # Where the loss attaches, as `Model.with_outputs` takes them.

    @classmethod
    @abstractmethod
    def of(cls, model: Model) -> Self | None:
        """Recognises a model that still has its file's outputs. Returns None for another family's."""

    @abstractmethod
    def with_classes(self, model: Model, names: Sequence[str], seed: int) -> Model:
        """Returns the model with these classes. Those that `model.classes` names too keep their weights."""

    @abstractmethod
    def loss(self, class_weights: Array, most: int) -> Loss:
        """Makes a loss on `outputs`, whose predictions are those outputs. Each class's boxes have a weight.

        Its one target is `boxes`, [most, 5]: the class and the box, padded with class -1.
        """

    @abstractmethod
    def detect(self, outputs: Sequence[Array]) -> Array:
        """Turns one image's `outputs` into what the application gets: rows of class, box and score, best first."""

    @abstractmethod
    def listed(self, outputs: Sequence[Array]) -> Array:
        """Does the same for the file's own outputs."""
