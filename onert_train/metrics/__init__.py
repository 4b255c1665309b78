"""Metrics: scores of a model that training does not differentiate."""

from onert_train.metrics.base import Metric

__all__ = ["Metric"]
