"""Federated training: a Flower client app over `ot.Trainer`."""

import os
from importlib.util import find_spec

from onert_train.ir.errors import UnsupportedError

if find_spec("flwr") is None:
    raise UnsupportedError("federated training needs Flower: pip install 'onert-train[federated]'")

os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")  # It is read on import.

from onert_train.federated.client import Node, client_app, get_arrays, set_arrays

__all__ = ["Node", "client_app", "get_arrays", "set_arrays"]
