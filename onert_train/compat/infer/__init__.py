"""Inference, as `onert.infer`."""

from onert_train.compat.infer.session import session

__all__ = ["session"]
