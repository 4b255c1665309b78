"""onert's Python API: `import onert_train.compat as onert`."""

from onert_train.compat import common, experimental, infer, native
from onert_train.compat.records import tensorinfo

__all__ = ["common", "experimental", "infer", "native", "tensorinfo"]
