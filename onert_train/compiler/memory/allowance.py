"""What may stay in memory beside the planned step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from onert_train.compiler.memory.room import spare_bytes
from onert_train.files.pages import mapping_of
from onert_train.files.scratch import spilled
from onert_train.ir import Array

# The system's page cache makes a file nearly as fast, and frees the memory when another program needs it.
_MAX_CACHE_BYTES = 32 * 2**20
# A batch of cached features is read, joined and then parted by tensor.
_FEATURE_COPIES = 3


@dataclass(frozen=True)
class Allowance:
    """Answers for the parts of a run that hold memory outside the plan, so that none of them reads the budget."""

    budget: int | None

    @property
    def is_unlimited(self) -> bool:
        """Tells whether whole batches may be held, and read ahead."""
        return self.budget is None

    def copies(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Copies arrays: in memory, or under a budget to a mapped scratch file."""
        if self.is_unlimited or not arrays:
            return {name: array.copy() for name, array in arrays.items()}
        return spilled(arrays)

    def set_aside(self, arrays: Iterable[tuple[str, Array]]) -> dict[str, Array]:
        """Collects arrays that are seldom read. Under a budget, those in memory move to a scratch file as they come."""
        if self.is_unlimited:
            return dict(arrays)
        names, mapped = [], {}

        def held() -> Iterator[tuple[str, Array]]:
            for name, array in arrays:
                names.append(name)
                if mapping_of(array) is None:
                    yield name, array
                else:
                    mapped[name] = array

        first = next(rest := held(), None)
        moved = spilled(chain([first], rest)) if first else {}
        return {name: mapped[name] if name in mapped else moved[name] for name in names}

    def cache_bytes(self, step_bytes: int | None) -> int:
        """Returns what cached features may take. `step_bytes` is None if the step's plan depends on the data."""
        most = int(min(_MAX_CACHE_BYTES, spare_bytes()))
        if self.budget is None:
            return most
        return min(most, self.budget - step_bytes) if step_bytes else 0

    def reserve_features(self, batch_bytes: int) -> tuple[int, int | None]:
        """Returns what reading a batch of cached features takes, and the budget that this leaves to the step."""
        reserved = _FEATURE_COPIES * batch_bytes
        return reserved, None if self.budget is None else max(self.budget - reserved, 1)
