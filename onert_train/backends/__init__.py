"""The backend contract, and the backends that ship with the package."""
