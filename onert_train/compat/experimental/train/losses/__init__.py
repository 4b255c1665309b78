"""onert's two losses."""

from onert_train.compat.experimental.train.losses import loss, registry
from onert_train.compat.experimental.train.losses.cce import CategoricalCrossentropy
from onert_train.compat.experimental.train.losses.mse import MeanSquaredError
from onert_train.compat.records import lossinfo

__all__ = ["CategoricalCrossentropy", "MeanSquaredError", "loss", "lossinfo", "registry"]
