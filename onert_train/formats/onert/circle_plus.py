"""Circle+: training settings, as a small FlatBuffer in a model's metadata."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from onert_train.formats.wire.flatbuffer import Document, Record, Table, TableLayout, serialize
from onert_train.ir.errors import FileError, OptionError
from onert_train.model.model import Model

ENTRY = "CIRCLE_TRAINING"

_IDENTIFIER = b"CTR0"
_LATER_IDENTIFIER = b"CTR1"  # The same tables, but released runtimes refuse it.
_TRAINING = TableLayout(
    "ModelTraining",
    version="I",
    optimizer="b",
    optimizer_opt_type="B",
    optimizer_opt="opaque",
    lossfn="b",
    lossfn_opt_type="B",
    lossfn_opt="opaque",
    epochs="i",
    batch_size="i",
    loss_reduction_type="b",
    trainable_ops="[i]",
)
# Each in the order of its codes. The union tag of an optimizer's or a loss's options is its code plus 1.
_OPTIMIZERS: tuple[Literal["sgd", "adam"], ...] = ("sgd", "adam")
_LOSSES = ("sparse_categorical_crossentropy", "categorical_crossentropy", "mse")
_REDUCTIONS: tuple[Literal["mean", "sum"], ...] = ("mean", "sum")
_SGD = TableLayout("SGDOptions", learning_rate="f")
_ADAM = TableLayout("AdamOptions", learning_rate="f", beta1="f", beta2="f", epsilon="f")
_CROSSENTROPY = TableLayout("CrossentropyOptions", from_logits="?")
_SQUARED_ERROR = TableLayout("MeanSquaredErrorOptions")

Name = TypeVar("Name", bound=str)


@dataclass(frozen=True)
class TrainingInfo:
    """A learning rate, batch size or number of epochs is 0 where the file does not give one."""

    optimizer: Literal["sgd", "adam"]
    learning_rate: float
    loss: str
    reduction: Literal["mean", "sum"]
    batch_size: int
    trainable_ops: tuple[int, ...]  # Positions among the file's operators.
    epochs: int = 0
    version: int = 0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-7
    from_logits: bool = False


def read_training_info(model: Model) -> TrainingInfo | None:
    if not (content := model.source.metadata(ENTRY)):
        return None
    try:
        info = _decoded(content)
        if fault := _fault(info, len(model.layers)):
            raise FileError(fault)
    except FileError as error:
        raise FileError(
            f"the training settings in {model.name} (its {ENTRY} entry) are damaged: {error}. "
            "Copy the model again, or export it with new ones"
        ) from None
    return info


def training_metadata(info: TrainingInfo) -> dict[str, bytes]:
    """Returns the metadata entry that makes an export a Circle+ file."""
    if fault := _fault(info, 2**31):
        raise OptionError(f"a Circle+ file cannot hold these settings: {fault}. Export a plain file")
    # onert cannot open a file that names the sparse loss, even for inference. On one-hot labels they are the same.
    loss = max(_LOSSES.index(info.loss), _LOSSES.index("categorical_crossentropy"))
    optimizer = _OPTIMIZERS.index(info.optimizer)
    layout = _ADAM if info.optimizer == "adam" else _SGD
    root = Record(
        _TRAINING,
        version=info.version,
        optimizer=optimizer,
        optimizer_opt_type=optimizer + 1,
        optimizer_opt=Record(layout, **{name: getattr(info, name) for name in layout.fields}),
        lossfn=loss,
        lossfn_opt_type=loss + 1,
        lossfn_opt=(
            Record(_SQUARED_ERROR)
            if info.loss == "mse"
            else Record(_CROSSENTROPY, from_logits=info.from_logits)
        ),
        epochs=info.epochs,
        batch_size=info.batch_size,
        loss_reduction_type=_REDUCTIONS.index(info.reduction),
        trainable_ops=info.trainable_ops,
    )
    return {ENTRY: serialize(root, _IDENTIFIER)}


def _decoded(content: bytes) -> TrainingInfo:
    if content[4:8] not in (_IDENTIFIER, _LATER_IDENTIFIER):
        raise FileError(f"bytes 4 to 7 are {content[4:8]!r}, not {_IDENTIFIER.decode()}")
    root = Document(np.frombuffer(content, np.uint8)).root(_TRAINING)
    optimizer, loss = _named(root, "optimizer", _OPTIMIZERS), _named(root, "lossfn", _LOSSES)
    if root["optimizer_opt_type"] != root["optimizer"] + 1 or root["optimizer_opt"] is None:
        raise FileError(f"it lacks the options of its optimizer, {optimizer}")
    options = root.union("optimizer_opt", _ADAM if optimizer == "adam" else _SGD)
    # By way of the shortest text, a stored 0.01 comes back as 0.01.
    numbers = {name: float(str(np.float32(options[name]))) for name in options.layout.fields}
    has_loss_options = loss != "mse" and root["lossfn_opt_type"] == root["lossfn"] + 1
    return TrainingInfo(
        optimizer,
        numbers["learning_rate"],
        loss,
        _named(root, "loss_reduction_type", _REDUCTIONS),
        root["batch_size"],
        tuple(sorted(set(root["trainable_ops"]))),
        root["epochs"],
        root["version"],
        # onert leaves these at 0.
        numbers.get("beta1") or TrainingInfo.beta1,
        numbers.get("beta2") or TrainingInfo.beta2,
        numbers.get("epsilon") or TrainingInfo.epsilon,
        has_loss_options and bool(root.union("lossfn_opt", _CROSSENTROPY)["from_logits"]),
    )


def _named(root: Table, field: str, names: tuple[Name, ...]) -> Name:
    code: int = root[field]
    if not 0 <= code < len(names):
        raise FileError(f"its {field} has the unknown code {code}")
    return names[code]


def _fault(info: TrainingInfo, operators: int) -> str | None:
    for field, names in (("optimizer", _OPTIMIZERS), ("loss", _LOSSES), ("reduction", _REDUCTIONS)):
        if getattr(info, field) not in names:
            return f"the {field} is {getattr(info, field)!r}, and none of {', '.join(names)}"
    largest = float(np.finfo(np.float32).max)
    ends = {"learning_rate": largest, "batch_size": 2**31, "epochs": 2**31, "version": 2**32}
    for field, end in ends.items():
        if not 0 <= getattr(info, field) < end:
            return f"{field} is {getattr(info, field)}"
    # A stored 0 means the default.
    for field, end in {"beta1": 1, "beta2": 1, "epsilon": largest}.items():
        if not 0 < (value := getattr(info, field)) < end:
            return f"{field} is {value}"
    if strays := [at for at in info.trainable_ops if not 0 <= at < operators]:
        return f"there is no operator {strays[0]} to train"
    return None
