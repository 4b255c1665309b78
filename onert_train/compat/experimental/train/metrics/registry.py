from onert_train.compat.errors import create
from onert_train.compat.experimental.train.metrics.categorical_accuracy import CategoricalAccuracy
from onert_train.compat.experimental.train.metrics.metric import Metric


class MetricsRegistry:
    @staticmethod
    def create_metric(name: str) -> Metric:
        return create("metric", name, {"categorical_accuracy": CategoricalAccuracy})
