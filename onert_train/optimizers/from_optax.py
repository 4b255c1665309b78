"""An optax gradient transformation as an optimizer: its whole update is one `JaxCall`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onert_train.ir import FLOAT64, Array
from onert_train.ir.errors import OptionError
from onert_train.ops.external import JaxCall
from onert_train.optimizers.base import Optimizer, Step, Values

# Tensors by weight name: arrays, JAX's tracers, or only their types.
Tree = Mapping[str, Any]


class Optax(Optimizer):
    """The transformation's parameters are a flat dictionary by weight name."""

    def __init__(self, transformation: Any) -> None:
        self.transformation = transformation

    @property
    def learning_rate(self) -> Any:
        return None

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        raise OptionError(
            "an optax transformation keeps its learning rate to itself; give it a schedule, or use one of "
            "ot.optimizers, whose rate can be set between steps"
        )

    def init_all(self, weights: Mapping[str, Array]) -> Mapping[str, Array]:
        if "ScheduleFree" in self.state_identity(weights):
            raise OptionError(
                "a schedule-free optimizer's weights are only where it takes gradients, so scores and exports would "
                "miss its result. Use one with a schedule, such as optax.adamw(optax.cosine_decay_schedule(...))"
            )
        with _tracing(weights):
            template = self._template(weights)
            start = self.transformation.init({name: jnp.array(array) for name, array in weights.items()})
            leaves = jax.tree.leaves_with_path(jax.tree.map(_conform, start, template))
            return {jax.tree_util.keystr(path): np.asarray(_stored(leaf)) for path, leaf in leaves}

    def update_all(
        self, weights: Values, gradients: Values, state: Values, step: Step
    ) -> tuple[Values, Values]:
        with _tracing(weights):
            template = self._template(weights)
        # The function outlives the graph, so it keeps only names and types.
        names, reached, types = list(weights), list(gradients), _types(weights)
        likes, structure = jax.tree.flatten(template)

        @jax.jit
        def update(*arrays: Any) -> list[Any]:
            given = iter(arrays)
            with _tracing(types):
                old = {name: next(given) for name in names}
                before = jax.tree.unflatten(structure, [_restored(next(given), like) for like in likes])
                found = {name: next(given) for name in reached}
                slopes = {name: found.get(name, jnp.zeros_like(old[name])) for name in names}
                new, after = self._apply(old, slopes, before, next(given))
                leaves = jax.tree.leaves(jax.tree.map(_conform, after, template))
                return [*(new[name] for name in names), *map(_stored, leaves)]

        variables = [*weights.values(), *state.values()]
        op = JaxCall("Optax", update, tuple(each.type for each in variables), overwrites=len(variables))
        results = iter(step.loss.tracer.emit(op, *variables, *gradients.values(), step.loss))
        return {name: next(results) for name in weights}, {key: next(results) for key in state}

    def rate_after(self, updates_done: int) -> float:
        return 0.0

    def state_identity(self, weights: Mapping[str, Array]) -> str:
        """Names the chain's links by their states, which also shows those that have no tensors."""
        links: list[str] = []

        def note(node: Any) -> bool:
            if type(node).__name__.endswith("State"):
                links.append(type(node).__name__.removesuffix("State"))
            return False

        with _tracing(weights):
            jax.tree.leaves(jax.eval_shape(self.transformation.init, _types(weights)), is_leaf=note)
        return f"optax({', '.join(links)})"

    def _apply(self, weights: Tree, gradients: Tree, state: Any, loss: Any) -> tuple[Tree, Any]:
        update = self.transformation.update
        parameters = inspect.signature(update).parameters.values()
        takes_loss = any(each.name == "value" or each.kind is each.VAR_KEYWORD for each in parameters)
        changes, state = update(gradients, state, weights, **({"value": loss} if takes_loss else {}))
        return jax.tree.map(_changed, weights, changes), state

    def _template(self, weights: Tree) -> Any:
        """Finds the state's types after an update, which may have widened a leaf that started as a plain 0."""

        def after_one_update(weights: Tree) -> Any:
            loss = jnp.zeros((), next(iter(weights.values())).dtype)
            return self._apply(weights, weights, self.transformation.init(weights), loss)[1]

        return jax.eval_shape(after_one_update, _types(weights))


@contextmanager
def _tracing(weights: Tree) -> Iterator[None]:
    """Gives a transformation the same types whichever backend traces it, and explains its failures."""
    wide = any(weight.dtype == FLOAT64 for weight in weights.values())
    try:
        with jax.enable_x64(wide), jax.default_matmul_precision("highest"):
            yield
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError, RuntimeError) as error:
        if any(callback in str(error) for callback in ("value_fn", "grad_fn", "obj_fn")):
            advice = (
                "It evaluates the model at points of its own choice, which a compiled step cannot do; "
                "choose another, or leave out the line search, as in optax.lbfgs(0.1, linesearch=None)"
            )
        else:
            advice = (
                "It must work under jax.jit, given gradients, state, the loss as `value`, and parameters that are "
                f"a flat dictionary by weight name, such as {next(iter(weights))!r}"
            )
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise OptionError(
            f"the optax transformation cannot be used ({type(error).__name__}: {cause}). {advice}"
        ) from error


def _changed(weight: Any, change: Any) -> Any:
    # Broadcasting would hide a transformation that takes axis 0 for a batch of per-example gradients.
    if jnp.shape(change) != weight.shape:
        raise ValueError(
            f"it gave an update of shape {jnp.shape(change)} for a weight of shape {weight.shape}"
        )
    return (weight + change).astype(weight.dtype)


def _types(weights: Tree) -> Tree:
    struct: Any = jax.ShapeDtypeStruct  # JAX leaves it untyped.
    return {name: struct(weight.shape, weight.dtype) for name, weight in weights.items()}


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _conform(leaf: Any, like: Any) -> Any:
    return leaf if _is_key(like) else jnp.broadcast_to(jnp.asarray(leaf, like.dtype), like.shape)


def _stored(leaf: Any) -> Any:
    """Keeps as its bits what NumPy has no type for, such as a random key or bfloat16."""
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    return leaf if leaf.dtype.isbuiltin == 1 else leaf.view(f"uint{8 * leaf.dtype.itemsize}")


def _restored(stored: Any, like: Any) -> Any:
    if _is_key(like):
        return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    return stored.view(like.dtype)
