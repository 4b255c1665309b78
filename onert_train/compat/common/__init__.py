"""What onert's two high-level sessions share."""

from onert_train.compat.common.basesession import BaseSession
from onert_train.compat.records import tensorinfo

__all__ = ["BaseSession", "tensorinfo"]
