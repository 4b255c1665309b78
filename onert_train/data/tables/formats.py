"""Opens any kind of table as CSV text, so that one reader serves them all."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from onert_train.data.files import gunzipped, limit_inflation
from onert_train.data.naming import folded, listed
from onert_train.data.tables.dialect import chosen_decimal, first_decimal
from onert_train.data.tables.text import TextFile
from onert_train.files.failures import reading
from onert_train.files.scratch import ScratchFile
from onert_train.files.zips import ZipReader
from onert_train.ir.errors import DataError, FileError, OptionError

_TEXT = (".csv", ".tsv", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson")
_CONTROL_BYTES = re.compile(rb"[\0-\x08\x0e-\x19]")
_BATCH_ROWS = 256
_NESTED, _FLOATS = (dict, list, tuple, np.ndarray), (float, np.floating)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    """Tells by the name alone."""
    return _suffix(path) in (*_TEXT, *_WORKBOOKS, *_PARQUET, *_JSON_LINES)


def holds_table(source: Any) -> bool:
    """Tells whether this is a DataFrame, or a table's file, which may be text of any name, such as a logger's .dat."""
    if not isinstance(source, Path):
        return hasattr(source, "itertuples")
    if not source.is_file() or is_table(source) or _suffix(source) in (".npy", ".npz"):
        return source.is_file() and is_table(source)
    with reading(source), source.open("rb") as file:
        head = gunzipped(file).read(256)
    return bool(head) and (head.startswith((b"\xff\xfe", b"\xfe\xff")) or not _CONTROL_BYTES.search(head))


def open_table(
    source: Any, encoding: str | None = None, sheet: str | None = None, decimal: str | None = None
) -> TextFile:
    """Takes a path or a DataFrame. `decimal` is the mark of any numbers that a workbook holds as text."""
    given, decimal = decimal, chosen_decimal(decimal or ".")
    if hasattr(source, "itertuples"):
        names = [" ".join(map(str, name)) if isinstance(name, tuple) else name for name in source.columns]
        rows = source.itertuples(index=False, name=None)
        return _converted("the DataFrame", "DataFrame", _spread(names, rows), decimal)
    path = Path(source)
    suffix = _suffix(path)
    if suffix in _WORKBOOKS:
        name, cells = _worksheet(path, sheet)
        texts = ((line, x.strip()) for line, row in enumerate(cells, 1) for x in row if isinstance(x, str))
        decimal = (
            decimal if given else first_decimal(texts, lambda line: f"{path}, row {line}", trusts_points=True)
        )
        return _converted(path, f"sheet {name!r}", cells, decimal, has_records=False)
    if suffix in _PARQUET:
        return _converted(path, "Parquet", _parquet_rows(path), decimal)
    text = TextFile.at(path, encoding)
    if suffix in (*_JSON_LINES, ".json"):
        return _converted(path, "JSON", _json_rows(text, suffix == ".json"), decimal)
    return text


def _converted(
    path: Path | str, form: str, rows: Iterable[Sequence[Any]], decimal: str, has_records: bool = True
) -> TextFile:
    def chunks(rows: Iterator[Sequence[Any]]) -> Iterator[bytes]:
        while batch := list(islice(rows, _BATCH_ROWS)):
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows([_cell(x, decimal) for x in row] for row in batch)
            yield text.getvalue().encode(errors="replace")

    def rewound() -> IO[bytes]:
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        return os.fdopen(os.dup(file.fileno()), "rb")

    with reading(path):
        file = ScratchFile(str(path)).extend(chunks(iter(rows)))
    return TextFile(path, "utf-8", rewound, form, has_records, decimal)


def _cell(value: Any, decimal: str) -> str:
    if isinstance(value, _FLOATS):
        return repr(float(value)).removesuffix(".0").replace(".", decimal)
    text = value.decode(errors="replace") if isinstance(value, bytes) else "" if value is None else str(value)
    return " ".join(text.splitlines())  # So that a row's number is its line's.


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Spreads lists and objects over columns such as `points_0_x`."""
    if isinstance(value, _NESTED):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}_{key}" if name else str(key), item)
    else:
        yield name, value


def _spread(names: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    """Yields a header, and then the rows."""
    is_flat = False
    for number, row in enumerate(rows):
        if is_flat:
            yield row
            continue
        leaves = [leaf for name, value in zip(names, row, strict=True) for leaf in _leaves(str(name), value)]
        if not number:
            yield [name for name, _ in leaves]
            is_flat = [name for name, _ in leaves] == list(map(str, names))
        yield [value for _, value in leaves]


def _parquet_rows(path: Path) -> Iterator[Sequence[Any]]:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise FileError(
            f"{path} is a Parquet file, which needs an extra: pip install 'onert-train[parquet]'. Or save it as CSV."
        ) from None
    with path.open("rb") as stream:
        file = ParquetFile(stream)
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        batches = file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False)
        rows = (row for batch in batches for row in zip(*(x.to_pylist() for x in batch.columns), strict=True))
        yield from _spread(names, rows)


def _json_rows(file: TextFile, may_be_list: bool) -> Iterator[Sequence[Any]]:
    """Matches each record to the first one's keys. What is no record becomes a row that the reader refuses."""

    def parsed(line: str) -> Any:
        try:
            return json.loads(line) if line.strip() else None
        except ValueError:
            return "invalid JSON"

    with file.lines() as stream:
        lines = iter(stream)
        start = next(lines, "")
        records: Iterable[Any] = map(parsed, chain([start], lines))
        if may_be_list and start.lstrip().startswith("["):
            records = json.loads(start + "".join(lines))
        rows = (dict(_leaves("", record)) for record in records)
        head = list(islice(rows, _BATCH_ROWS))
        if not (names := dict.fromkeys(name for row in head for name in row if name)):
            raise FileError(f"{file.path} must hold a JSON object on each line. Or save the table as CSV.")
        yield list(names)
        for row in chain(head, rows):
            yield [row[""]] * len(names) if "" in row else [row.get(name) for name in names]


def _worksheet(path: Path, wanted: str | None) -> tuple[str, list[list[Any]]]:
    """Returns the sheet that is asked for, or the only visible one that holds a table."""
    import zipfile

    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    # Newer versions announce a change to merged cells, by a keyword that older ones lack.
    quiet = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    with reading(path), path.open("rb") as file, quiet:
        if zipfile.is_zipfile(file):
            limit_inflation(path, ZipReader(file, path).nbytes, "a spreadsheet as CSV")
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
        sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        names = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
        if wanted is not None and not (names := [x.name for x in sheets if folded(x.name) == folded(wanted)]):
            raise OptionError(
                f"{path} has no sheet {wanted!r}. Give `sheet` one of {listed(book.sheet_names)}."
            )
        cells = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    # A cover or a sheet of remarks has at most a stray number or two.
    numbers = {
        name: sum(isinstance(x, int | float) for row in rows for x in row) for name, rows in cells.items()
    }
    tables = [name for name in names if numbers[name] > 2] or [
        name for name in names if any(map(any, cells[name]))
    ]
    if len(tables) > 1:
        raise DataError(f"{path} has tables on the sheets {listed(tables)}. Choose one with `sheet`.")
    if not tables:
        raise DataError(f"{path} is empty. It needs a row for each sample.")
    return tables[0], cells[tables[0]]
