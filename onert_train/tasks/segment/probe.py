"""Linear classifiers of pixels, on the frozen features below a segmenter's last layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from onert_train.adapt.selectors import list_weights
from onert_train.data import Dataset, SampleView
from onert_train.data.masks.decoding import IGNORED
from onert_train.formats.exporting.editor import BIAS, KERNEL
from onert_train.ir import FLOAT32, Array, Graph, Operation
from onert_train.ir.types import ceil_div
from onert_train.model.model import Model
from onert_train.ops.convolution import Conv2D, Conv2DInputGradient
from onert_train.ops.movement import Transpose
from onert_train.runtime.session import Session
from onert_train.tasks.recipe.logistic import fit_logistic
from onert_train.tasks.recipe.pieces import Pieces
from onert_train.tasks.recipe.probe import MOST_PIXELS

_MOST_IMAGES, _MOST_VALUES = 64, 1 << 21
_NEIGHBOURS = 8  # So many adjacent pixels tell little more than one.
_ENOUGH = 0.8  # Of what is known of upright images must hold for changed ones.
# Of [height, width, ...]. A quarter turn needs a square.
_CHANGES: dict[str, Callable[[Array], Array]] = {
    "flip": np.fliplr,
    "turn": lambda x: np.rot90(x, 1 if x.shape[0] == x.shape[1] else 2),
}


class _Pixels(NamedTuple):
    features: Pieces
    places: Array  # From -1 to 1, down and across.
    labels: Array


def _last_layer(graph: Graph) -> Operation | None:
    layers = (
        x for x in reversed(graph.pruned().operations) if isinstance(x.op, Conv2D | Conv2DInputGradient)
    )
    return next(layers, None)


class Probe:
    def __init__(self, model: Model, classes: int, runtime: Mapping[str, Any], seed: int) -> None:
        self._model, self._classes, self._seed = model, classes, seed
        self._layer = _last_layer(model.graph)
        assert self._layer
        below = replace(model.graph, outputs=self._layer.inputs[:1], state=()).pruned()
        self._open = partial(Session, replace(model, graph=below, dynamic_shapes=(), classes=()), **runtime)
        self._width = model.graph.operands[self._layer.inputs[0]].type.shape[-1]

    def _pixels(self, data: Dataset, change: Callable[[Array], Array] = lambda x: x) -> _Pixels:
        """Draws labelled pixels from images that are spread over the data."""
        [x], [y], random, parts = data.x, data.y, np.random.default_rng(self._seed), []
        rows = range(0, data.size, ceil_div(data.size, _MOST_IMAGES))
        each = max(min(MOST_PIXELS, _MOST_VALUES // self._width) // len(rows), 1)
        each = min(each, ceil_div(prod(y.sample_shape), _NEIGHBOURS))

        def drawn() -> Iterator[Array]:
            session = self._open()  # Its arena is gone before any fit.
            for row in rows:
                [features] = session.run([_changed(x, row, change)])[0]
                mask = change(y[row : row + 1][0])
                places = random.random((each, 2), np.float32)
                labels, features = (a[tuple((places * a.shape[:2]).astype(int).T)] for a in (mask, features))
                is_kept = (labels != IGNORED) & np.isfinite(features).all(1)
                parts.append((2 * places[is_kept] - 1, labels[is_kept]))
                yield features[is_kept]

        return _Pixels(Pieces(drawn(), self._classes), *map(np.concatenate, zip(*parts, strict=True)))

    def symmetries(self, data: Dataset) -> list[str]:
        """Finds the changes after which images and masks still look like the data.

        Half of the images teach a classifier what each class looks like and where it lies. It must know the other
        half nearly as well mirrored, or turned, as upright: true of aerial tiles, but not of a sky or a left lane.
        """
        if data.size < 4:
            return []
        taught, tested = (data.subset(np.arange(first, data.size, 2)) for first in (0, 1))
        known = self._pixels(taught)
        if len(np.unique(known.labels)) < 2:
            return []
        spread = known.features.moments()[1] / 2 or 1

        def described(pixels: _Pixels) -> Iterator[Array]:
            for rows, x in pixels.features:
                yield np.hstack([x, spread * pixels.places[rows], spread * pixels.places[rows] ** 2])

        weights = 1 / np.maximum(np.bincount(known.labels, minlength=self._classes), 10)
        zeros = np.zeros((self._classes, self._width + 4), FLOAT32)
        fit = fit_logistic(Pieces(described(known), self._classes), known.labels, weights, zeros, zeros[:, 0])

        def lead(pixels: _Pixels) -> float:
            """Returns the mean recall, less that of guessing."""
            answers = [each for x in described(pixels) for each in (x @ fit.kernel.T + fit.bias).argmax(1)]
            is_right = np.array(answers, int) == pixels.labels
            recalls = [is_right[pixels.labels == label].mean() for label in np.unique(pixels.labels)]
            return (sum(recalls) - 1) / max(len(recalls), 1)

        upright, found = lead(self._pixels(tested)), []
        for kind, change in _CHANGES.items():  # Turns with mirrorings include those from left to right.
            if upright <= 0 or lead(self._pixels(tested, change)) < _ENOUGH * upright:
                break
            found.append(kind)
        return found

    def head(self, data: Dataset, class_weights: Array | None) -> dict[str, Array]:
        """Fits the layer that `replace_head` made. Every tap of a larger kernel gets an equal share."""
        assert self._layer
        op, pixels = self._layer.op, self._pixels(data)
        assert isinstance(op, Conv2D | Conv2DInputGradient)
        added = [x for x in list_weights(self._model) if x.name in self._model.added]
        kernel = next(x for x in added if x.name.startswith(KERNEL))
        biases = [x for x in added if x.name.startswith(BIAS)]
        if len(np.unique(pixels.labels)) < 2:
            return {}
        zeros = np.zeros((self._classes, self._width), FLOAT32)
        weights = np.ones(self._classes) if class_weights is None else class_weights
        fit = fit_logistic(pixels.features, pixels.labels, weights, zeros, zeros[:, 0] if biases else None)

        taps = fit.kernel[:, None, None] / prod(op.window.size) * np.ones((*op.window.size, 1), FLOAT32)
        if isinstance(op, Conv2DInputGradient):  # Its kernel is that of the convolution which it transposes.
            taps = taps.transpose(3, 1, 2, 0) * prod(op.window.stride)
        stored = _as_stored(self._model.graph, self._layer.inputs[1], taps)
        return {kernel.name: stored} | {x.name: (fit.bias / len(biases)).reshape(x.shape) for x in biases}


def _as_stored(graph: Graph, operand: int, values: Array) -> Array:
    """Undoes the transposes between a file's kernel and its convolution."""
    while maker := graph.definition(operand):
        if isinstance(maker.op, Transpose):
            values = values.transpose(np.argsort(maker.op.order))
        operand = maker.inputs[0]
    return np.ascontiguousarray(values, FLOAT32)


def _changed(x: SampleView, row: int, change: Callable[[Array], Array]) -> Array:
    assert x.layout
    [image] = x.layout.images(batch := x[row : row + 1])
    image[...] = change(image).copy()
    return batch
