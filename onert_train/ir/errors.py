"""Every error that a user can cause. Each message names the cause and a way forward."""

from typing import Any


class Error(Exception):
    """The base of all errors that a user can cause."""


class FileError(Error):
    """A file is missing, damaged, of the wrong kind, or cannot be written."""


class GraphError(Error):
    """A graph, or one operation in it, is not valid."""


class ShapeError(GraphError):
    """An operation does not accept the shapes or types of its inputs."""


class UnsupportedError(Error):
    """A valid model needs something that the selected backends or the target format lack."""


class DataError(Error):
    """Inputs or labels do not fit the model."""


class OptionError(Error):
    """An argument has a value that cannot be used."""


class NonFiniteError(Error):
    """A loss or gradient is infinite or NaN. The weights were left as they were."""


class WorseModelError(Error):
    """The exported model scored worse than the original, and was not written. `comparison` has the scores."""

    def __init__(self, message: str, comparison: Any = None, result: Any = None) -> None:
        super().__init__(message)
        self.comparison = comparison
        self.result = result  # From `finetune`: the whole run.


class BudgetError(Error):
    """No plan fits the memory budget, or the memory limit. `smallest_bytes` is the least that would do."""

    def __init__(self, message: str, smallest_bytes: int = 0) -> None:
        super().__init__(message)
        self.smallest_bytes = smallest_bytes


class LimitError(BudgetError):
    """The limit on the whole process cannot be kept, for this `cause`."""

    def __init__(self, message: str, smallest_bytes: int = 0, cause: str = "") -> None:
        super().__init__(message, smallest_bytes)
        self.cause = cause


class UnboundedError(OptionError):
    """No budget or limit can be kept, since a part of the step does not say what it allocates."""
