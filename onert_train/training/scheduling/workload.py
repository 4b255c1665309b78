"""A model with the settings under which it runs, seen as layers that can be placed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from onert_train.adapt.selectors import Trainable
from onert_train.compiler.lowering.placement import refuse, unrunnable
from onert_train.compiler.lowering.scheduler import Edge
from onert_train.compiler.observer import Observer
from onert_train.compiler.target import RuntimeArguments, Target
from onert_train.data.batching import TensorSpec, tensor_spec
from onert_train.formats.state.exec_time import Key, layer_key, operator_name
from onert_train.ir import Array, Graph, Operation, Origin
from onert_train.ir.arguments import whole_number
from onert_train.ir.types import ceil_div
from onert_train.losses import Loss
from onert_train.model.model import Model, require_model
from onert_train.ops.batching import model_batch_size
from onert_train.ops.composite import decompose
from onert_train.optimizers import Adam
from onert_train.runtime.executor_factory import with_builtin
from onert_train.runtime.session import Session
from onert_train.training.spec import TrainingSpec
from onert_train.training.trainer import Trainer

# So low that hundreds of steps on random data cannot drive the weights to an overflow.
_LEARNING_RATE = 1e-12


class Layer(NamedTuple):
    origin: Origin
    operator: str  # Its name in exec_time.json.
    quantized: bool
    nbytes: int  # Of all its inputs and outputs, weights included, for the whole batch.
    backends: tuple[str, ...]  # Those that can run all of it.
    inputs: tuple[Edge, ...]  # Producers by index among the layers.
    results: tuple[int, ...]  # The bytes of each of the model's outputs that it makes.


class Workload:
    def __init__(
        self,
        model: Model,
        target: Target,
        loss: str | Loss | Sequence[str | Loss] | None,
        trainable: Trainable,
        batch_size: int,
    ) -> None:
        graph = decompose(require_model(model).graph).pruned()
        self.target, self.backends, self.is_training = target, tuple(target.backends), loss is not None
        self._model, self._loss, self._trainable = model, loss, trainable
        self._batch_size = whole_number("batch_size", batch_size, 1)
        spec = None if loss is None else TrainingSpec(model, loss, trainable, target)
        refuse(unrunnable(graph, with_builtin(target)), "run")
        samples = model_batch_size(graph)
        self._inputs = [
            tensor_spec("input", graph.operands[x].name, graph.operands[x].type, samples)
            for x in graph.inputs
        ]
        self._targets = spec.targets if spec else []
        weights = list(spec.objective.weights) if spec else []
        invocations = ceil_div(self._batch_size, samples)
        self.layers = _layers(graph, target, invocations, graph.downstream(weights) if spec else None)
        # Stored files hold this digest, so what goes into it must stay as it is.
        facts = (
            [
                (each.origin.position, each.operator, each.nbytes, *map(tuple, each.inputs))
                for each in self.layers
            ],
            [(name, backend.channels_first) for name, backend in target.backends.items()],
            [each.name for each in spec.objective.losses] if spec else [],
            sorted(graph.operands[weight].name for weight in weights),
            (target.executor, target.threads, self._batch_size),
        )
        self.setting = sha256(ascii(facts).encode()).hexdigest()[:16]

    def key(self, layer: Layer, backend: str) -> Key:
        return layer_key(backend, layer.operator, layer.quantized, self.is_training)

    def all_on(self, backend: str) -> dict[int, str]:
        """Places on `backend` each layer that it can run. The others go where they would with no placement."""
        return {layer.origin.position: backend for layer in self.layers if backend in layer.backends}

    def with_loss(self, placement: Mapping[int, str]) -> dict[int | str, str]:
        """Keeps the loss beside the last layer. On the first backend, it would cut another's step in two."""
        last = placement.get(self.layers[-1].origin.position) if self.is_training and self.layers else None
        complete: dict[int | str, str] = dict(placement.items())
        if last and last != self.backends[0]:
            complete["loss"] = last
        return complete

    def runner(
        self, placement: Mapping[int, str], executor: str, observers: Sequence[Observer] = ()
    ) -> Callable[[], object]:
        """Returns a function that runs one batch of random data."""
        runtime: RuntimeArguments = {
            "backends": list(self.target.backends.values()),
            "executor": executor,
            "threads": self.target.threads,
            "placement": self.with_loss(placement),
            "observers": observers,
        }
        random = np.random.default_rng(0)
        x = [_random_batch(each, self._batch_size, random) for each in self._inputs]
        y = [_random_batch(each, self._batch_size, random) for each in self._targets]
        if self._loss is None:
            return partial(Session(self._model, **runtime).run, x)
        settings: dict[str, Any] = {"batch_size": self._batch_size, "trainable": self._trainable, **runtime}
        trainer = Trainer(self._model, loss=self._loss, optimizer=Adam(_LEARNING_RATE), **settings)
        return partial(trainer.step, x, y)


def _random_batch(tensor_spec: TensorSpec, count: int, random: np.random.Generator) -> Array:
    """Numbers from 0 to 1. Integers become 0, which is valid as any index or class."""
    return random.random((count, *tensor_spec.sample_shape)).astype(tensor_spec.dtype)


def _layers(graph: Graph, target: Target, invocations: int, trained: set[int] | None) -> list[Layer]:
    """Lists the layers that depend on the model's inputs. `trained` holds the operands that have a gradient."""
    activations = graph.downstream(graph.inputs)
    groups: dict[Origin, list[Operation]] = defaultdict(list)
    for operation in graph.operations:
        if operation.origin.position >= 0 and not activations.isdisjoint(operation.inputs):
            # A layer takes its place in the order at its last operation, when all that it reads exists.
            groups[operation.origin] = [*groups.pop(operation.origin, ()), operation]

    def nbytes(operand: int) -> int:
        return abs(graph.operands[operand].type.nbytes) * (invocations if operand in activations else 1)

    layers: list[Layer] = []
    producer: dict[int, int] = {}
    for origin, operations in groups.items():
        made = [x for operation in operations for x in operation.outputs]
        read = list(dict.fromkeys(x for operation in operations for x in operation.inputs if x not in made))
        given = [
            x
            for x in made
            if x in graph.outputs or any(graph.operations[user].origin != origin for user in graph.users[x])
        ]
        able = [
            name
            for name, backend in target.backends.items()
            if not any(
                each.op.has_kernel and backend.refusal(each.op, graph.types(each.inputs))
                for each in operations
            )
        ]
        is_frozen = trained is not None and trained.isdisjoint(made)
        layers.append(
            Layer(
                origin,
                operator_name(origin.kind) + ("/frozen" if is_frozen else ""),
                quantized=any(graph.operands[x].type.dtype == np.uint8 for x in read if x in activations),
                nbytes=sum(map(nbytes, read + given)),
                backends=tuple(able),
                inputs=tuple(Edge(producer.get(x), nbytes(x)) for x in read if x in activations),
                results=tuple(nbytes(x) for x in given if x in graph.outputs),
            )
        )
        producer.update(dict.fromkeys(given, len(layers) - 1))
    return layers
