"""The low-level session, under the name that scripts use for training."""

from onert_train.compat.session import nnfw_session

__all__ = ["nnfw_session"]
