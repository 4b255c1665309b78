"""onert's low level."""

from onert_train.compat.native import libnnfw_api_pybind

__all__ = ["libnnfw_api_pybind"]
