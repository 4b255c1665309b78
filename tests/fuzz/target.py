"""What the fuzzer needs to know about a kind of file. Each module `targets_*.py` here lists some in `TARGETS`."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from random import Random
from typing import NamedTuple

from tests.fuzz.mutations import damage_file


class Target(NamedTuple):
    """A sample is a file or a folder. Its name is part of each case's name, so it must be unique and stable."""

    name: str
    # Writes sound samples into an empty folder. Workers never call it, so its slow imports belong inside it.
    samples: Callable[[Path], list[Path]]
    # Uses a damaged copy as a user would, and may write beside it. It may return a word to be counted.
    exercise: Callable[[Path], str | None]
    # Damages a copy of a sample in place.
    damage: Callable[[Path, Random], None] = damage_file
    suffixes: tuple[str, ...] = ()  # Of the files that it takes from `--samples`.
    share: int = 1  # Of a run's cases.


def all_targets():
    modules = sorted(path.stem for path in Path(__file__).parent.glob("targets_*.py"))
    return {target.name: target for name in modules for target in import_module(f"tests.fuzz.{name}").TARGETS}
