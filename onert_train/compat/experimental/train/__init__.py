"""Training, as `onert.experimental.train`."""

from onert_train.compat.experimental.train import losses, metrics, optimizer
from onert_train.compat.experimental.train.dataloader import DataLoader
from onert_train.compat.experimental.train.session import TrainSession as session
from onert_train.compat.records import traininfo

__all__ = ["DataLoader", "losses", "metrics", "optimizer", "session", "traininfo"]
