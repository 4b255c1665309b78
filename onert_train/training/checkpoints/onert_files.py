"""Translates between a trainer and onert's files: its checkpoints, and the settings in a Circle+ model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from onert_train.adapt.selectors import list_weights
from onert_train.compiler.training.weights import with_copies
from onert_train.files.snapshots import map_file
from onert_train.formats.onert.checkpoint import OnertCheckpoint, has_magic, read_checkpoint, write_checkpoint
from onert_train.formats.onert.circle_plus import TrainingInfo
from onert_train.formats.onert.constants import Constant, checkpoint_constants, suffix_of
from onert_train.ir import Array, TensorType
from onert_train.ir.errors import FileError, OptionError, UnsupportedError
from onert_train.loading import load_export
from onert_train.losses import CategoricalCrossentropy, Loss, MeanSquaredError, SparseCategoricalCrossentropy
from onert_train.model.model import Model
from onert_train.optimizers import SGD, Adam, Optimizer

if TYPE_CHECKING:
    from onert_train.training.state import TrainState

_SLOTS = {"sgd": (), "adam": ("m", "v")}
_NO_MOMENT = np.empty(0, np.float32)


def is_onert_checkpoint(path: Path) -> bool:
    try:
        return has_magic(map_file(path))
    except FileError:
        return False


def save_onert_checkpoint(model: Model, state: TrainState, optimizer: Optimizer, path: Path) -> None:
    if (kind := _kind(optimizer)) is None:
        raise OptionError(
            f"onert's checkpoints hold the state of plain SGD and Adam, not of {_described(optimizer)}. "
            "Save an ordinary checkpoint"
        )
    if state.pending:
        raise OptionError(
            f"the gradients of {state.pending} batch(es) wait for an update, and onert's checkpoints cannot hold "
            "them. Save right after an update, or save an ordinary checkpoint"
        )
    state.require_finite("nothing was saved")
    trained, slots = with_copies(model.graph, state.constants()), state.optimizer_state()
    constants = _constants(model, trained)
    weights = [trained.get(name, data) for name, data in constants]
    moments = [[slots.get(f"{slot}/{name}", _NO_MOMENT) for name, _ in constants] for slot in _SLOTS[kind]]
    write_checkpoint(OnertCheckpoint(weights, moments, state.updates), path)


def load_onert_checkpoint(
    model: Model, state: TrainState, optimizer: Optimizer, path: Path, weights_only: bool
) -> None:
    """Loads the weights and moments. Changes nothing unless the whole checkpoint fits."""
    checkpoint, trained = read_checkpoint(path), state.constants()
    constants = _constants(model, trained)
    saved = _weights(checkpoint, constants, path)
    kind = "adam" if checkpoint.moments else "sgd"
    if not weights_only and kind != _kind(optimizer):
        raise FileError(
            f"{path} was saved with {'Adam' if checkpoint.moments else 'SGD'}, and the trainer uses "
            f"{_described(optimizer)}. Use the same optimizer, or load with weights_only=True"
        )
    weights = {name: saved[name] for name in trained}
    if changed := _unexplained(model, constants, saved, weights):
        raise _frozen_weights_differ(model, changed, trained, path)
    if weights_only:
        state.adopt(weights, None, 0)
        return
    moments = {
        f"{slot}/{name}": array
        for slot, block in zip(_SLOTS[kind], checkpoint.moments, strict=True)
        for name, array in _moments(slot, block, constants, state.weights, path).items()
    }
    state.adopt(weights, moments, checkpoint.updates)


def trained_by_onert(model: Model, path: Path) -> set[str]:
    """Finds the constants that a checkpoint has other values or moments for."""
    checkpoint, constants = read_checkpoint(path), checkpoint_constants(model)
    saved = _weights(checkpoint, constants, path)
    moved = {
        x.name for block in checkpoint.moments for x, raw in zip(constants, block, strict=True) if raw.size
    }
    changed = moved | {name for name, data in constants if not _same(saved[name], data)}
    own = {name: saved[name] for name in changed - {x.name for x in list_weights(model) if x.tie}}
    return {*moved, *own, *_unexplained(model, constants, saved, own)}


def _unexplained(
    model: Model, constants: Sequence[Constant], saved: Mapping[str, Array], trained: Mapping[str, Array]
) -> list[str]:
    """Lists the constants whose saved values are neither the file's, nor trained, nor a trained weight's copy."""
    expected = {**dict(constants), **with_copies(model.graph, trained)}
    return [name for name, _ in constants if not _same(saved[name], np.ascontiguousarray(expected[name]))]


def with_onert_weights(model: Model, path: Path) -> Model:
    """Returns the model with all of a checkpoint's weights, so that a trainer may freeze layers that onert trained."""
    from tempfile import TemporaryDirectory, gettempdir

    constants = checkpoint_constants(model)
    saved = _weights(read_checkpoint(path), constants, path)
    if not (changed := {name: saved[name] for name, data in constants if not _same(saved[name], data)}):
        return model
    try:
        # The mapping outlives the file.
        with TemporaryDirectory(prefix="onert-train-", ignore_cleanup_errors=True) as folder:
            model.write(copy := Path(folder, f"model{suffix_of(model)}"), changed)
            loaded = load_export(copy, model)
    except OSError as error:
        raise FileError(
            f"cannot write in {gettempdir()}: {error}. Set TMPDIR to a folder with room"
        ) from None
    return replace(model, graph=loaded.graph, layers=loaded.layers, source=loaded.source)


def _constants(model: Model, trained: Mapping[str, Array]) -> list[Constant]:
    constants = checkpoint_constants(model)
    types = {name: TensorType.of(data) for name, data in constants}
    for name, array in trained.items():
        if types.get(name) != TensorType.of(array):
            raise UnsupportedError(
                f"onert's checkpoints have no place for the weight {name!r} of {model.name}. "
                "Freeze it, or use an ordinary checkpoint"
            )
    return constants


def _weights(checkpoint: OnertCheckpoint, constants: Sequence[Constant], path: Path) -> dict[str, Array]:
    """Returns every constant as the checkpoint has it. Only sizes and integers tell which model it belongs to."""
    if len(checkpoint.weights) != len(constants):
        raise _foreign(path, f"it holds {len(checkpoint.weights):,} tensors, not {len(constants):,}")
    pairs = [(x, _shaped(raw, x, path)) for x, raw in zip(constants, checkpoint.weights, strict=True)]
    for (name, data), array in pairs:
        if data.dtype.kind != "f" and not _same(array, data):
            raise _foreign(path, f"its {name!r}, which training never changes, has other values")
    saved: dict[str, Array] = {}
    for (name, data), array in pairs:
        # A frozen mask may well be infinite.
        if not (np.isfinite(array).all() or _same(array, data)):
            raise FileError(f"{path} holds infinite or NaN values for {name!r}. Use an earlier checkpoint")
        if saved.setdefault(name, array) is not array and not _same(saved[name], array):
            raise FileError(
                f"{path} holds different values for {name!r}: onert trains a copy of it for each operator that "
                "shares it, and the model has room for one. Export the model from onert, which keeps one of the "
                "copies, and train that"
            )
    return saved


def _moments(
    slot: str, block: Sequence[Array], constants: Sequence[Constant], weights: Mapping[str, Array], path: Path
) -> dict[str, Array]:
    """Returns one of Adam's moments for each weight. A weight that was frozen gets zeros."""
    saved = {x.name: _shaped(raw, x, path) for x, raw in zip(constants, block, strict=True) if raw.size}
    for name, array in saved.items():
        if not np.isfinite(array).all() or (slot == "v" and (array < 0).any()):
            raise FileError(
                f"{path} holds impossible values for Adam's {slot} of {name!r}. "
                "Use an earlier checkpoint, or load with weights_only=True"
            )
    return {name: saved[name] if name in saved else np.zeros_like(x) for name, x in weights.items()}


def _shaped(raw: Array, constant: Constant, path: Path) -> Array:
    name, data = constant
    if raw.nbytes != data.nbytes:
        wanted = f"{TensorType.of(data)} takes {data.nbytes:,}"
        raise _foreign(path, f"it has {raw.nbytes:,} bytes for {name!r}, whose {wanted}")
    return raw.view(data.dtype).reshape(data.shape)


def _same(a: Array, b: Array) -> bool:
    """Compares bit for bit."""
    return np.array_equal(a.reshape(-1).view(np.uint8), b.reshape(-1).view(np.uint8))


def _foreign(path: Path, cause: str) -> FileError:
    return FileError(
        f"{path} does not fit this model: {cause}. Load it with the very file that onert trained"
    )


def _frozen_weights_differ(
    model: Model, changed: Sequence[str], trained: Iterable[str], path: Path
) -> FileError:
    usual = {weight.name: weight for weight in list_weights(model) if not weight.frozen_because}
    if strays := [name for name in changed if name not in usual]:
        return _foreign(path, f"its {strays[0]!r}, which is no trainable weight, has other values")
    first = min(usual[name].layers[-1].position for name in (*changed, *trained) if name in usual)
    return FileError(
        f"{path} has other values than the model for {len(set(changed))} weight(s) that this trainer freezes, "
        f"such as {changed[0]!r}. Make the trainer with trainable='last:{len(model.layers) - first}'; "
        "or export such a trainer's model, and freeze layers of that"
    )


def training_info(
    model: Model, losses: Sequence[Loss], optimizer: Optimizer, batch_size: int, trained_names: Iterable[str]
) -> TrainingInfo:
    """Converts a trainer's settings for a Circle+ file, or says which one it cannot hold."""
    if len(losses) != 1:
        raise _beyond_circle_plus(f"{len(losses)} losses")
    if model.changes.redirections:
        raise _beyond_circle_plus("a loss on another tensor than the file's output")
    if model.is_adapted:
        raise _beyond_circle_plus("adapters")
    loss = losses[0]
    if type(loss) not in (MeanSquaredError, CategoricalCrossentropy, SparseCategoricalCrossentropy):
        raise _beyond_circle_plus(f"the loss {loss.name}")
    if isinstance(loss, CategoricalCrossentropy) and (loss.label_smoothing or loss.class_weights is not None):
        raise _beyond_circle_plus("label smoothing or class weights")
    if loss.ignore_label is not None:
        raise _beyond_circle_plus("an ignored label")
    if (kind := _kind(optimizer)) is None:
        raise _beyond_circle_plus(_described(optimizer))
    if callable(rate := optimizer.learning_rate):
        raise _beyond_circle_plus("a schedule of learning rates")
    if optimizer.clip_value or optimizer.clip_norm or optimizer.accumulate > 1:
        raise _beyond_circle_plus("clipping or accumulation of gradients")
    info = TrainingInfo(
        kind,
        rate,
        loss.name,
        "sum" if loss.terms[0].per == "batch" else "mean",
        batch_size,
        _trainable_ops(model, set(trained_names)),
        from_logits=bool(getattr(loss, "from_logits", None)),
    )
    if isinstance(optimizer, Adam):
        return replace(info, beta1=optimizer.beta1, beta2=optimizer.beta2, epsilon=optimizer.epsilon)
    return info


def _trainable_ops(model: Model, trained: Collection[str]) -> tuple[int, ...]:
    weights: dict[int, set[str]] = {}
    for weight in list_weights(model):
        for layer in () if weight.frozen_because else weight.layers:
            weights.setdefault(layer.position, set()).add(weight.name)
    whole = sorted(at for at, names in weights.items() if names.issubset(trained))
    if strays := sorted(set(trained).difference(*(weights[at] for at in whole))):
        raise _beyond_circle_plus(f"a part of an operator's weights, such as {strays[0]!r}, as trainable")
    # onert reports its settings only if they name the last N operators, so those without weights are counted in.
    frozen = weights.keys() - whole
    if whole and max(frozen, default=-1) < whole[0]:
        return tuple(range(whole[0] if frozen else 0, len(model.layers)))
    return tuple(whole)


def _beyond_circle_plus(what: str) -> OptionError:
    return OptionError(
        f"a Circle+ file cannot record {what}. It holds plain SGD or Adam at one learning rate, mse or "
        "categorical cross-entropy, and whole operators to train. Use those, or export a plain file"
    )


def _kind(optimizer: Optimizer) -> Literal["sgd", "adam"] | None:
    """Names the optimizer as onert does, if onert has it. A subclass has a rule of its own."""
    if type(optimizer) is SGD and not optimizer.momentum:
        return "sgd"
    return "adam" if type(optimizer) is Adam and optimizer.state_bits == 32 else None


def _described(optimizer: Optimizer) -> str:
    name = type(optimizer).__name__
    if getattr(optimizer, "momentum", 0):
        return f"{name} with momentum"
    return f"{name} with 8-bit moments" if getattr(optimizer, "state_bits", 32) == 8 else name
