"""A table that modules fill as they are imported, and that imports no more of them than it must."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence
from importlib import import_module
from typing import TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")


class LazyTable(MutableMapping[Key, Entry]):
    """Imports a package's modules in turn until one has entered the key, so the usual ones go first."""

    def __init__(self, package: str, modules: Sequence[str]) -> None:
        self._modules = [f"{package}.{name}" for name in modules]
        self._entries: dict[Key, Entry] = {}

    def __getitem__(self, key: Key) -> Entry:
        for module in self._modules:
            if key in self._entries:
                break
            import_module(module)
        return self._entries[key]

    def __setitem__(self, key: Key, entry: Entry) -> None:
        self._entries[key] = entry

    def __delitem__(self, key: Key) -> None:
        del self._whole()[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def _whole(self) -> dict[Key, Entry]:
        for module in self._modules:
            import_module(module)
        return self._entries
