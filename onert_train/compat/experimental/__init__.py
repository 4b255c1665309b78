"""As `onert.experimental`."""

from onert_train.compat.experimental import train

__all__ = ["train"]
