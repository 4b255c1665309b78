"""The `xla` backend: each op sequence is one jitted call, on whatever device JAX has."""

from onert_train.ir.errors import OptionError

try:
    from onert_train.backends.xla.backend import XlaBackend
except ModuleNotFoundError as error:
    raise OptionError(
        f"the xla backend needs JAX ({error}); install it with pip install 'onert-train[jax]'"
    ) from error

__all__ = ["XlaBackend"]
