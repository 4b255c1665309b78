"""Times phases in milliseconds, as onert reports them."""

from time import perf_counter


class Stopwatch:
    def __init__(self) -> None:
        self._start = perf_counter()

    def lap(self) -> float:
        """Returns the milliseconds since the start or the last lap."""
        start, self._start = self._start, perf_counter()
        return (self._start - start) * 1000
