"""Opens a table, or a folder of them: one for each class or each recording, for training and testing, or X and y."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from onert_train.data.arrays.source import labels_in
from onert_train.data.classes import Labels
from onert_train.data.files import contents, innermost, stem
from onert_train.data.kinds import NoLabelError, Request, Split, Splits
from onert_train.data.naming import SPLITS, Catalogue, ClassIndex, SplitName, listed, natural_order, words_in
from onert_train.data.rows import small_table_bytes
from onert_train.data.tables.columns import NoColumnError
from onert_train.data.tables.formats import holds_table, is_table
from onert_train.data.tables.source import Sheet, Tables
from onert_train.files.scratch import ScratchFile
from onert_train.ir import Array, DType, Shape
from onert_train.ir.errors import DataError, OptionError

_MAX_DEPTH = 4
_ORDER: tuple[SplitName, ...] = ("train", "", "validation", "test")


def open_tables(request: Request) -> Splits | None:
    """Opens a table, or a folder that holds any."""
    data, labels, tables = request.data, request.labels, Tables.of(request)
    if not holds_table(data):
        if not (data.is_dir() and (paths := find_tables(folder := innermost(data)))):
            return None
        if labels is None:
            return _open_folder(folder, paths, tables, request.has_labels)
        if len(inputs := [each for each in paths if not each.samefile(labels)]) != 1:
            raise OptionError(
                f"`labels` goes with one table, but {data} holds {len(inputs)}. Name it with `data`."
            )
        [data] = inputs
    if labels is not None and hasattr(labels, "to_frame"):
        labels = labels.to_frame("label")
    if holds_table(labels):
        return tables.with_labels(data, labels), None
    sheet = tables.sheet(data, request.has_labels and labels is None)
    if labels is None:
        return tables.split([sheet], sheet.file.name), None
    is_file = isinstance(labels, Path)
    found = labels_in(labels, request.model) if is_file else [Labels.of("the labels", np.atleast_1d(labels))]
    return tables.split([sheet], sheet.file.name, labels=lambda: found), None


def find_tables(folder: Path) -> list[Path]:
    """Lists the tables in a folder and below it. Beside other kinds, a .txt is a note."""
    found = sorted(_tables(folder, _MAX_DEPTH), key=lambda path: natural_order(str(path)))
    kinds = {path.parent for path in found if path.suffix.lower() != ".txt"}
    return [
        x
        for x in found
        if x.suffix.lower() != ".txt" or not any(each.is_relative_to(x.parent) for each in kinds)
    ]


def _tables(folder: Path, depth: int) -> list[Path]:
    found = []
    for path in contents(folder):
        if path.is_dir():
            found += _tables(path, depth - 1) if depth else []
        elif is_table(path) or path.suffix.lower() == ".dat":
            found.append(path)
    return found


def _open_folder(root: Path, paths: list[Path], tables: Tables, has_labels: bool) -> Splits:
    main, *others = by_split(root, paths)
    pair = _pair(main)
    if not has_labels:
        return _split(
            tables, root, (tables.sheet(path, False) for path in (pair[:1] if pair else main))
        ), None
    if pair:
        held = next(filter(None, map(_pair, others)), None)
        return tables.with_labels(*pair), tables.with_labels(*held) if held else None
    classes = _classes(root, main, tables)
    first = _labelled(tables, main[0]) if len(set(classes)) > 1 else tables.sheet(main[0], True)
    if first is None:
        train, *held_out = (
            _split(
                tables,
                root,
                (tables.sheet(path, False) for path in each),
                _classes(root, each, tables, checks=True),
            )
            for each in [main, *others[:1]]
        )
        return train, held_out[0] if held_out else None
    train = _split(tables, root, chain([first], (tables.sheet(path, True) for path in main[1:])))
    for each in others:
        # A competition's test table has no labels.
        if first := _labelled(tables, each[0], must_fit=False):
            return train, _split(
                tables, root, chain([first], (tables.sheet(path, True) for path in each[1:]))
            )
    return train, None


def _split(tables: Tables, root: Path, read: Iterable[Sheet], classes: list[str] | None = None) -> Split:
    sheets = _in_one_file(read)
    return tables.split(sheets, root.resolve().name if sheets[1:] else sheets[0].file.name, classes or ())


def _in_one_file(sheets: Iterable[Sheet]) -> list[Sheet]:
    """Moves each table to one scratch file as soon as it is read. Small tables in memory would add up."""
    file = ScratchFile("the tables", in_memory=small_table_bytes())

    def stored(array: Array) -> tuple[Shape, DType, int]:
        start = file.nbytes
        file.extend([array.reshape(-1).view(np.uint8).data, bytes(-array.nbytes % 8)])
        return array.shape, array.dtype, start

    places = [sheet._replace(table=sheet.table.with_arrays(stored)) for sheet in sheets]
    content = file.mapped()
    return [
        sheet._replace(table=sheet.table.with_arrays(lambda at: np.ndarray(at[0], at[1], content, at[2])))
        for sheet in places
    ]


def _labelled(tables: Tables, path: Path, must_fit: bool = True) -> Sheet | None:
    """Reads the table, if it has a column of labels."""
    is_required = must_fit and tables.given.label_column is not None
    try:
        sheet = tables.sheet(path, True)
    except (NoLabelError, NoColumnError):
        if is_required:
            raise
        return None
    return sheet if sheet.fits or is_required or not tables.sheet(path, False).fits else None


def _names(root: Path, path: Path) -> list[str]:
    return [*path.relative_to(root).parts[:-1], stem(path)]


def _split_in(name: str) -> SplitName:
    return next((SPLITS[word] for word in words_in(name) if word in SPLITS), "")


def by_split(root: Path, paths: list[Path]) -> list[list[Path]]:
    found = defaultdict[SplitName, list[Path]](list)
    for path in paths:
        found[_split_in(_names(root, path)[0])].append(path)
    # Beside bus.csv and car.csv, train.csv is a class.
    if len(found.keys() - {""}) < 2 and "" in found and "train" in found:
        return [paths]
    if "train" in found:
        found.pop("", None)
    return [found[split] for split in _ORDER if split in found]


def _pair(paths: list[Path]) -> list[Path] | None:
    """Finds the inputs and the labels, if the files are named as X.csv and y.csv are."""
    meanings = Catalogue(map(stem, paths), [], []).meanings
    roles = [meanings[stem(path)].role if stem(path) in meanings else "" for path in paths]
    return (
        {("x", "y"): paths, ("y", "x"): paths[::-1]}.get((roles[0], roles[-1])) if len(paths) == 2 else None
    )


def _classes(root: Path, paths: list[Path], tables: Tables, checks: bool = False) -> list[str]:
    """Names each table's class after its folder, or else after the file."""
    trails = [_names(root, path) for path in paths]
    if all(_split_in(trail[0]) for trail in trails):
        word = rf"(?i)[\W_]*(?<![a-z])({'|'.join(SPLITS)})(?![a-z])[\W_]*"
        trails = [trail[1:] or [re.sub(word, "", trail[0])] for trail in trails]
    names = [trail[0] for trail in trails]
    # walk_1.csv and walk_2.csv are recordings of one class, unless the model says that they are two.
    stems = [trail[0] if trail[1:] else re.sub(r"[\W_]*\d[\d\W_]*$", "", trail[0]) for trail in trails]
    index = ClassIndex(tables.model.classes if tables.model else ())
    if all(name in index for name in names) or not all(stems):
        return names
    if all(each in index for each in stems):
        return stems
    if checks and 1 < len(set(stems)) < len(set(names)):
        raise DataError(
            f"cannot tell whether the tables in {root} have the classes {listed(names, 4)} or "
            f"{listed(sorted(set(stems)), 4)}. Put each class's tables in a folder of its name."
        )
    return names
