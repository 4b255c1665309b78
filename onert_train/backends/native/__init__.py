"""The `native` backend: vectorised, threaded C kernels, with a whole sequence in one call."""

from onert_train.backends.native import (  # noqa: F401 (they register)
    attention,
    batch_norm,
    convolution,
    gemm,
    indexing,
    integer,
    loops,
    low_precision,
    output_layer,
    quantization,
    recurrent,
    resize,
    rows,
    step,
    stored,
    windows,
)
from onert_train.backends.native.backend import NativeBackend
from onert_train.backends.native.library import available_isas

__all__ = ["NativeBackend", "available_isas"]
