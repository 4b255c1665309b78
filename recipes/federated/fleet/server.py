"""Runs the rounds, and exports the global model."""

import time

from flwr.app import ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from onert_train.federated import get_arrays, set_arrays

from .task import make_trainer, open_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    trainer = make_trainer(open_model(config["model"]))
    # The strategy's own minimum holds for every round, so one lost node would stall the run.
    while len(list(grid.get_node_ids())) < int(config["nodes"]):
        time.sleep(0.2)
    result = FedAvg(min_available_nodes=1, min_train_nodes=1, fraction_evaluate=0).start(
        grid,
        get_arrays(trainer),
        num_rounds=int(config["rounds"]),
        timeout=float(config["timeout"]),
        train_config=ConfigRecord({"epochs": config["epochs"]}),
    )
    set_arrays(trainer, result.arrays)
    trainer.export(str(config["export"]))
