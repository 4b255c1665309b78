"""onert's two optimizers."""

from onert_train.compat.experimental.train.optimizer import optimizer, registry
from onert_train.compat.experimental.train.optimizer.adam import Adam
from onert_train.compat.experimental.train.optimizer.sgd import SGD
from onert_train.compat.records import trainable_ops

__all__ = ["SGD", "Adam", "optimizer", "registry", "trainable_ops"]
