"""onert's metrics."""

from onert_train.compat.experimental.train.metrics import registry
from onert_train.compat.experimental.train.metrics.categorical_accuracy import CategoricalAccuracy
from onert_train.compat.experimental.train.metrics.metric import Metric

__all__ = ["CategoricalAccuracy", "Metric", "registry"]
