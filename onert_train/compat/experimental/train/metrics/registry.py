from onert_train.compat.experimental.train.metrics.categorical_accuracy import CategoricalAccuracy
from onert_train.compat.experimental.train.metrics.metric import Metric
from onert_train.compat.experimental.train.naming import create


class MetricsRegistry:
    @staticmethod
    def create_metric(name: str) -> Metric:
        return create("metric", name, {"categorical_accuracy": CategoricalAccuracy})
