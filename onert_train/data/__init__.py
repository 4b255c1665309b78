"""Readers and batching."""

from onert_train.data.dataset import Dataset, find_classes, load_data, load_inputs, load_validation
from onert_train.data.view import SampleView

__all__ = ["Dataset", "SampleView", "find_classes", "load_data", "load_inputs", "load_validation"]
