"""Runs on each device. Its data never leaves it."""

from collections.abc import Mapping

from flwr.app import Context

import onert_train as ot
from onert_train.data import load_data
from onert_train.federated import Node, client_app

from .task import make_trainer, open_model


class Progress(ot.Callback):
    def on_step(self, trainer: ot.Trainer, record: Mapping[str, float]) -> None:
        if record["step"] % 100 == 1:
            print(f"step {record['step']}: loss {record['loss']:.3f}", flush=True)


def make_node(context: Context) -> Node:
    model = open_model(context.node_config["model"])
    data, validation = load_data(str(context.node_config["data"]), model)
    return Node(make_trainer(model), data, validation, callbacks=[Progress()])


app = client_app(make_node)
