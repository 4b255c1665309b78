"""The trainer, which the server and every node must make alike."""

import onert_train as ot


def make_trainer(model: ot.Model) -> ot.Trainer:
    optimizer = ot.optimizers.SGD(0.01, momentum=0.9)
    return ot.Trainer(model, loss="sparse_categorical_crossentropy", optimizer=optimizer, threads=1)
