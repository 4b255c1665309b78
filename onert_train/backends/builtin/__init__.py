"""The `builtin` backend: what lies between backends, and what runs other graphs."""

from onert_train.backends.builtin.backend import BuiltinBackend

__all__ = ["BuiltinBackend"]
