"""Holds the gradients that training uses against float64 finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onert_train.adapt.selectors import Trainable
from onert_train.backends.memory import Variables
from onert_train.compiler.passes.precision import widen
from onert_train.compiler.pipeline import Batch
from onert_train.compiler.target import Target
from onert_train.data.batching import Samples, TensorSpec
from onert_train.formats.gguf.reader import gguf_of, random_inputs
from onert_train.ir import FLOAT64, Array, Shape
from onert_train.ir.arguments import whole_number
from onert_train.ir.text import aligned
from onert_train.losses import Losses
from onert_train.model.model import Model
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.specializations import Specializations
from onert_train.training.spec import TrainingSpec

_RANDOM_SAMPLES = 2
_NAME_WIDTH = 48
# float32 can put an activation on the other side of a ReLU than float64 does, which moves a gradient this much.
TOLERANCE = 1e-2
# The first step is small enough to cross few kinks; the others are tried only if it disagrees.
_STEPS = (1e-6, 1e-8, 1e-4)
# A gradient this much smaller than the largest one is float32 rounding noise, on a true gradient of zero.
_NOISE = 1e-5


class WeightCheck(NamedTuple):
    name: str
    shape: Shape
    norm: float  # Of our gradient.
    error: float  # The worst over the directions tried, relative to the gradient's size.

    @property
    def ok(self) -> bool:
        return self.error <= TOLERANCE


@dataclass(frozen=True)
class GradientReport:
    weights: tuple[WeightCheck, ...]

    @property
    def ok(self) -> bool:
        return all(weight.ok for weight in self.weights)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [("weight", "shape", "gradient norm", "relative error", "")]
        for each in self.weights:
            # A name's end tells most.
            name = each.name if len(each.name) <= _NAME_WIDTH else "..." + each.name[3 - _NAME_WIDTH :]
            verdict = "WRONG" if not each.ok else "ok" if each.norm else "ok (zero)"
            rows.append((name, str(list(each.shape)), f"{each.norm:.2e}", f"{each.error:.1e}", verdict))
        passed = sum(weight.ok for weight in self.weights)
        summary = (
            f"{passed} of {len(self.weights)} gradients agree with finite differences within {TOLERANCE:g}"
        )
        return "\n".join([*aligned(rows), summary])


def gradcheck(
    model: Model,
    x: Any = None,
    y: Any = None,
    *,
    loss: Losses = "mse",
    trainable: Trainable = "all",
    backends: Sequence[str] | None = None,
    seed: int = 0,
) -> GradientReport:
    """Checks the gradients that `backends` compute for one batch, which is random where it is not given.

    Each weight is moved along its gradient and along a random direction, so every element takes part.
    Rounding has no slope, so a quantized model is checked with only its clamps.
    """
    target = Target.parse(backends)
    spec = TrainingSpec(model, loss, trainable, target, rounds=False)
    random = np.random.default_rng(whole_number("seed", seed, 0))
    if x is None and (file := gguf_of(model)):
        x = random_inputs(file, (_RANDOM_SAMPLES, model.traced_shapes[0][1]), random)
    if x is not None:
        spec = Specializations(model, spec.at).for_inputs(x)
    count = _RANDOM_SAMPLES if x is None else Samples((spec.inputs, x)).count
    x = [_random_data(tensor_spec, count, random) for tensor_spec in spec.inputs] if x is None else x
    y = [_random_data(tensor_spec, count, random) for tensor_spec in spec.targets] if y is None else y
    arrays = spec.samples(x, y).take()

    factory = ExecutorFactory(target, Variables(spec.initial_weights))
    ours, _ = factory.trainable(spec.graph, spec.objective, Batch(count, spec.model_batch_size))
    gradients = ours.step(arrays, count).gradients

    weights = {name: data.astype(FLOAT64) for name, data in spec.initial_weights.items()}
    factory = ExecutorFactory(Target.parse(["reference"]), Variables(weights))
    objective = replace(spec.objective, weights=())
    exact, _ = factory.trainable(widen(spec.graph), objective, Batch(count, spec.model_batch_size))
    wide = [array.astype(FLOAT64) if array.dtype.kind == "f" else array for array in arrays]

    def exact_loss() -> float:
        return sum(exact.step(wide, count).losses)

    found = {
        name: gradients.get(name, np.zeros(data.shape)).astype(FLOAT64) for name, data in weights.items()
    }
    norms = {name: float(np.linalg.norm(gradient)) for name, gradient in found.items()}
    floor = _NOISE * max((norm for norm in norms.values() if np.isfinite(norm)), default=0.0)
    return GradientReport(
        tuple(
            WeightCheck(
                name, weight.shape, norms[name], _error(weight, found[name], exact_loss, floor, random)
            )
            for name, weight in weights.items()
        )
    )


def _random_data(tensor_spec: TensorSpec, count: int, random: np.random.Generator) -> Array:
    shape = (count, *tensor_spec.sample_shape)
    if tensor_spec.dtype.kind == "f":
        return random.random(shape).astype(tensor_spec.dtype)
    return random.integers(
        0, tensor_spec.bounds[1] if tensor_spec.bounds else 1, shape, endpoint=True
    ).astype(tensor_spec.dtype)


def _error(
    weight: Array, gradient: Array, loss: Callable[[], float], floor: float, random: np.random.Generator
) -> float:
    norm = float(np.linalg.norm(gradient))
    if not np.isfinite(norm):
        return np.inf
    # Both directions are scaled so that the slope along them is of the order of the gradient's norm.
    directions: list[Any] = [random.standard_normal(weight.shape), *([gradient / norm] if norm else [])]
    worst = 0.0
    for direction in directions:
        claimed, best = float(np.vdot(gradient, direction)), np.inf
        for slope in _slopes(weight, direction, loss):
            best = min(best, abs(slope - claimed) / max(norm, abs(slope), floor / TOLERANCE, 1e-300))
            if best <= TOLERANCE / 10:
                break
        worst = max(worst, best)
    return worst


def _slopes(weight: Array, direction: Array, loss: Callable[[], float]) -> Iterator[float]:
    original = weight.copy()
    for step in _STEPS:
        weight[...] = original + step * direction
        above = loss()
        weight[...] = original - step * direction
        below = loss()
        weight[...] = original
        yield (above - below) / (2 * step)
