"""The names of onert's binding."""

from onert_train.compat.native.libnnfw_api_pybind import exception, experimental, infer
from onert_train.compat.records import (
    loss,
    loss_reduction,
    lossinfo,
    optimizer,
    prepare_config,
    tensorinfo,
    trainable_ops,
    traininfo,
)
from onert_train.compat.session import nnfw_session

__all__ = [
    "exception",
    "experimental",
    "infer",
    "loss",
    "loss_reduction",
    "lossinfo",
    "nnfw_session",
    "optimizer",
    "prepare_config",
    "tensorinfo",
    "trainable_ops",
    "traininfo",
]
