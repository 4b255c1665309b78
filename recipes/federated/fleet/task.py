"""The model and the trainer, which the server and every node must make alike."""

import onert_train as ot


def open_model(path: object) -> ot.Model:
    """Opens the model with its preprocessing, which the nodes are checked against and the export records."""
    return ot.load(str(path)).with_preprocessing({"scale": 1 / 255})


def make_trainer(model: ot.Model) -> ot.Trainer:
    optimizer = ot.optimizers.SGD(0.01, momentum=0.9)
    return ot.Trainer(model, loss="sparse_categorical_crossentropy", optimizer=optimizer, threads=1)
