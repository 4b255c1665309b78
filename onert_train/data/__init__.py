"""Readers and batching."""

from onert_train.data.dataset import Dataset, load_data, load_validation
from onert_train.data.view import SampleView

__all__ = ["Dataset", "SampleView", "load_data", "load_validation"]
