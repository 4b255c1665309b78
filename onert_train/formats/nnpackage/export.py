"""Writes an nnpackage again around its tuned model."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from zipfile import ZipFile, ZipInfo

from onert_train.files.atomic import replacing, staged_file
from onert_train.formats.nnpackage.members import MANIFEST, Archive, BadName, Folder
from onert_train.formats.registry import SUFFIXES
from onert_train.ir.errors import FileError


def write_package(
    files: Folder | Archive, model: str, suffix: str, path: Path, write_model: Callable[[Path], None]
) -> None:
    """Copies the package, with a new file named `model`, which has the format of `suffix`, to a folder or a zip."""
    if path.suffix.lower() in SUFFIXES:
        write_model(path)
        return
    path = Path(os.path.realpath(path))
    with staged_file(path) as stage:
        is_zip = path.is_file() or (path.suffix.lower() in (".zip", ".nnpkg") and not path.is_dir())
        if path.is_dir() and any(path.iterdir()) and not (path / MANIFEST).is_file():
            raise FileError(
                f"cannot write {path}: the folder holds other files than a package. Name a new one."
            )
        write_model(tuned := stage.with_name(f"{stage.name}{suffix}"))
        try:
            model = os.path.normpath(model.replace("\\", "/"))
            if model.startswith(("/", "../")):
                raise BadName(f"{model!r} is no path inside it")
            # Written last, the manifest names only files that are there.
            names = [*sorted({*files.names(), model} - {MANIFEST}), MANIFEST]
            for name in names:
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                if name == model:
                    tuned.replace(stage / name)
                else:
                    with replacing(stage / name) as file:
                        file.write(files.read(name).data if files.size(name) != 0 else b"")
        except BadName as error:
            raise FileError(f"cannot write {path}: in the package, {error}. Export a model file.") from None
        if is_zip:
            _pack(stage, names, path)
        elif not path.is_dir():
            stage.replace(path)
        else:
            for name in names:
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / name).replace(path / name)


def _pack(folder: Path, names: list[str], path: Path) -> None:
    with replacing(path) as file, ZipFile(file, "w") as archive:
        for name in names:
            member = ZipInfo(name)  # Uncompressed, so that the model can be mapped, and with no date.
            member.file_size = (folder / name).stat().st_size
            with (folder / name).open("rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target)
