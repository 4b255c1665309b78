"""Readers and batching."""

from onert_train.data.dataset import Dataset, load_data, load_validation
from onert_train.data.samples import Samples

__all__ = ["Dataset", "Samples", "load_data", "load_validation"]
