"""A model with its losses and trainable weights, checked: what trainers and gradient checks start from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onert_train.compiler.autodiff import without_gradient
from onert_train.compiler.executor_factory import with_builtin
from onert_train.compiler.options import Options
from onert_train.compiler.passes.constants import make_variables
from onert_train.compiler.placement import check_placement, refuse, unrunnable
from onert_train.compiler.trainable_graph import Objective
from onert_train.data.batching import Port, Samples
from onert_train.ir import Array, Graph, Origin, TensorType
from onert_train.ir.errors import OptionError
from onert_train.ir.model import Model
from onert_train.losses import Loss, resolve_loss
from onert_train.ops.base import Unsupported
from onert_train.ops.batching import samples_per_run
from onert_train.training.loading import require_model
from onert_train.training.selection import Trainable, refuse_empty, select_weights
from onert_train.training.session import ports


class Problem:
    def __init__(
        self, model: Model, loss: str | Loss | Sequence[str | Loss], trainable: Trainable, options: Options
    ) -> None:
        graph = require_model(model).graph.pruned()
        losses = _one_loss_per_output(loss, len(graph.outputs))
        weights = [weight.operand for weight in select_weights(model, trainable)]
        for backend in options.backends.values():
            if not backend.trains:
                raise OptionError(
                    f"the backend {backend.name!r} only runs inference; leave it out of `backends`"
                )
        refuse(_obstacles(graph, weights, with_builtin(options)), "trained")
        check_placement(graph, model.layers, options)
        if not weights:
            raise refuse_empty(model, trainable)

        self.graph = make_variables(graph, weights)
        self.initial_weights: dict[str, Array] = {
            operand.name: operand.data
            for each in weights
            if (operand := graph.operands[each]).data is not None
        }
        self.samples_per_run = samples_per_run(graph)
        self.inputs = ports(graph, "input", graph.inputs)
        outputs = ports(graph, "output", graph.outputs)
        dtype = outputs[0].dtype
        self.targets = [
            _target(replace(out, dtype=dtype), each) for out, each in zip(outputs, losses, strict=True)
        ]
        self.objective = Objective(losses, [output.sample_shape for output in outputs], weights)

    def samples(self, x: Any, y: Any) -> Samples:
        return Samples((self.inputs, x), (self.targets, y))


def _one_loss_per_output(loss: str | Loss | Sequence[str | Loss], outputs: int) -> list[Loss]:
    given: list[Any] = list(loss) if isinstance(loss, (list, tuple)) else [loss] * outputs
    if len(given) != outputs:
        raise OptionError(f"the model has {outputs} output(s), but {len(given)} losses were given")
    return [resolve_loss(each) for each in given]


def _obstacles(graph: Graph, weights: Sequence[int], options: Options) -> list[tuple[Origin, str]]:
    obstacles = unrunnable(graph, options)
    obstacles += [
        (operation.origin, f"{operation.op.name} has no gradient; train only the layers after it")
        for operation in without_gradient(graph, weights)
        if not isinstance(operation.op, Unsupported)
    ]
    for output in graph.outputs:
        type, name = graph.operands[output].type, graph.operands[output].name
        if not type.is_float or not type.size:
            obstacles.append((Origin(-1, "output", name), f"a loss needs floating-point numbers, not {type}"))
    return obstacles


def _target(output: Port, loss: Loss) -> Port:
    shape = output.sample_shape or (1,)
    type = loss.target_type(TensorType(output.dtype, shape))
    has_rows = output.has_rows and bool(type.shape)
    return Port("target", output.name, type.dtype, type.shape, has_rows, loss.target_range(shape[-1]))
