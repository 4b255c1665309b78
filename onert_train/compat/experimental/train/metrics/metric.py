from typing import Any


class Metric:
    """The base of a user's metric. `outputs` and `expecteds` are lists, with an array for each output."""

    def reset_state(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define reset_state()")

    def update_state(self, outputs: Any, expecteds: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define update_state(outputs, expecteds)")

    def result(self) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define result()")
