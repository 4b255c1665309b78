"""Federated training: a Flower client app over `ot.Trainer` or a task, and the server's side of a task."""

import os
from importlib.util import find_spec

from onert_train.ir.errors import UnsupportedError

if find_spec("flwr") is None:
    raise UnsupportedError("federated training needs Flower: pip install 'onert-train[federated]'")

os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")  # It is read on import.

from onert_train.federated.arrays import get_arrays, set_arrays
from onert_train.federated.client import client_app
from onert_train.federated.node import Node
from onert_train.federated.server import finetune_fleet
from onert_train.federated.task_node import TaskNode

__all__ = ["Node", "TaskNode", "client_app", "finetune_fleet", "get_arrays", "set_arrays"]
