"""`ot.export_c`."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onert_train.c_export.library import compile_library
from onert_train.c_export.sources import BANNER, files, model_file
from onert_train.files.atomic import replacing
from onert_train.ir.errors import FileError, OptionError
from onert_train.model.model import as_path, destination
from onert_train.training.trainer import Trainer


@dataclass(frozen=True)
class CLibrary:
    arena_bytes: int  # All the memory that it writes, but for its stack.
    state_bytes: int  # The part of the arena that is saved.
    stack_bytes: int  # At most, for each thread.
    constant_bytes: int  # Frozen weights, the first state and the commands.
    input_shapes: tuple[tuple[int, ...], ...]  # Of one sample.
    kernels: tuple[str, ...]
    choices: tuple[str, ...]  # What the planner did to keep the budget.
    model_file: Path | None = None  # The model to deploy, which the library changes in place,
    unpatched_because: str = ""  # or why it cannot.


def export_c(
    trainer: Trainer,
    folder: str | os.PathLike[str],
    *,
    name: str = "model",
    memory_budget: str | int | None = None,
    threads: int = 1,
    isa: str = "baseline",
) -> CLibrary:
    """Writes a C library that goes on training from the trainer's present state.

    `name` begins its files' and functions' names. `memory_budget` bounds its arena.
    """
    if not isinstance(trainer, Trainer):
        raise OptionError(f"expected an ot.Trainer, but was given a {type(trainer).__name__}")
    if (
        not isinstance(name, str)
        or not re.fullmatch(r"[A-Za-z]\w{0,31}", name, re.ASCII)
        or name.lower() == "ot"
    ):
        raise OptionError(
            f"the name must be a short C identifier, such as 'keywords', and cannot be {name!r}"
        )
    root = as_path(folder)
    _require_own(root, name)
    with trainer.engine.lock:
        library = compile_library(trainer, isa, threads, memory_budget)
    model_path = None if isinstance(library.patch, str) else root / model_file(library.patch, name)
    if (
        model_path and model_path.exists()
    ):  # It may be what was loaded, which must cost none of the other files.
        destination(model_path, trainer.engine.model)
    for path, content in files(library, trainer.engine.model, name):
        with suppress(OSError):  # `replacing` explains.
            (root / path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(destination(root / path, trainer.engine.model)) as file:
            file.write(content)
    commands = sum(each.words.nbytes for each in library.programs.values())
    return CLibrary(
        arena_bytes=library.arena_bytes,
        state_bytes=len(library.state),
        stack_bytes=library.stack_bytes,
        constant_bytes=len(library.constants) + len(library.state.rstrip(b"\0")) + commands,
        input_shapes=tuple(spec.sample_shape for spec in library.inputs),
        kernels=tuple(library.kernels),
        choices=tuple(library.choices),
        model_file=model_path,
        unpatched_because=library.patch if isinstance(library.patch, str) else "",
    )


def _require_own(root: Path, name: str) -> None:
    """Refuses a folder of other files, since a project's own CMakeLists.txt must not be replaced."""
    try:
        if not root.exists() or all(each.name.startswith(".") for each in root.iterdir()):
            return
        with suppress(FileNotFoundError):
            if BANNER.encode() in (root / f"{name}_train.h").read_bytes():
                return
    except (OSError, ValueError) as error:
        raise FileError(f"cannot use {root} as a folder: {error}. Name a new one") from None
    raise FileError(f"{root} holds files that are no earlier export of {name!r}. Name a new or empty folder")
