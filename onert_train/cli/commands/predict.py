"""Run a model on your data, and print or save a row for each sample."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say
from onert_train.data.masks.maps import ScoreMap
from onert_train.files.atomic import replacing
from onert_train.files.failures import reading
from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.ir.progress import showing
from onert_train.ir.text import count, printable
from onert_train.tasks.evaluate import predict
from onert_train.tasks.job import limit
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import PREDICT
from onert_train.tasks.job.result import Predictions
from onert_train.tasks.job.saving import check_destination
from onert_train.tasks.job.setup import open_model

_VALUES_SHOWN = 16  # On a terminal.


FLAGS = Flags(
    "onert-train predict MODEL --data PATH [--top K] [--out PATH] [options]",
    [*PREDICT, "out"],
    required=["data"],
    help={"data": "images or sounds; a table or workbook; an .npz, .npy or IDX file; or a zip of those"},
)


def run(job: Job) -> int:
    job.purpose = "predict"
    return limit.keep(job, _run)  # The model runs only as the rows are written.


def _run(job: Job) -> int:
    given, out = dict(job.options.given), job.options.out
    is_raw = out is not None and out.suffix.lower() == ".npy"
    if given.pop("out", None) and out and (out.is_dir() or not out.suffix):
        return _write_masks(job, out, given)
    if out and not str(out).lower().endswith((".csv", ".npy")):
        raise OptionError(f"--out {out} must end in .csv or .npy, or name a folder for a segmenter's masks.")
    if is_raw and job.options.top:
        raise OptionError("an .npy holds the whole output, so --top does not apply. Write a .csv instead.")
    check_destination(job, "out")
    with redirect_stdout(sys.stdout if out else sys.stderr):  # A pipe gets the rows alone.
        predictions = predict(**given, listener=job.listener)
    if not out:
        _print(job, predictions, is_ranking=bool(job.options.top))
        return 0
    with showing(True), replacing(out) as file:
        if is_raw:
            _write_npy(file, predictions.batches(), predictions.size)
        else:
            _write_csv(file, predictions.rows())
    job.fact("Wrote", f"{out}, {count(predictions.size, 'row')}")
    return 0


def _write_masks(job: Job, folder: Path, given: dict[str, Any]) -> int:
    """Gives each mask the name of its image, in the same subfolder."""
    with reading(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise OptionError(
                f"--out {folder} exists, and masks could replace what it holds. Name a new folder."
            )
    if not ScoreMap.of(open_model(job)):
        raise OptionError(
            f"--out {folder} must end in .csv or .npy. Only a segmenter's masks go in a folder."
        )
    predictions = predict(**{"task": "segment", **given}, listener=job.listener)
    paths = [Path(predictions.name_of(row)).absolute() for row in range(predictions.size)]
    root = os.path.commonpath([path.parent for path in paths])
    with showing(True):
        for path, content in zip(paths, predictions.masks(), strict=True):
            limit.commit(job)
            target = folder / path.relative_to(root).with_suffix(".png")
            while target.exists():  # As for 1.jpg beside 1.png.
                target = target.with_name(f"{target.name}.png")
            with suppress(OSError):  # Writing the file then tells why.
                target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as file:
                file.write(content)
    job.fact("Wrote", f"{folder}, {count(predictions.size, 'mask')}")
    return 0


def _print(job: Job, predictions: Predictions, is_ranking: bool) -> None:
    """Prints rows as they are computed, in widths that are fixed beforehand."""
    rows = predictions.rows()
    header = list(map(str, next(rows)))
    shown = 1 + _VALUES_SHOWN if sys.stdout.isatty() and not is_ranking else len(header)
    samples = range(
        0 if header[0] == "file" else predictions.size - 1, predictions.size
    )  # Numbers only grow.
    longest = max(len(printable(predictions.name_of(row))) for row in samples)
    of_class = max((len(printable(name)) for name in predictions.classes), default=0)
    least = [longest, *(of_class if x.startswith("class") else len("-1.2345e-06") for x in header[1:shown])]
    widths = [max(len(heading), width) for heading, width in zip(header, least, strict=False)]
    first = [list[object](header), *islice(rows, 1)]
    limit.commit(job)
    for row in chain(first, rows):
        cells = (f"{cell:.5g}" if isinstance(cell, np.floating) else printable(str(cell)) for cell in row)
        say("  ".join(cell.ljust(width) for width, cell in zip(widths, cells, strict=False)).rstrip())
    if shown < len(header):
        say(f"Each row has {len(header) - 1:,} values. --out FILE.csv or FILE.npy saves them all.")


def _write_csv(file: BinaryIO, rows: Iterable[list[object]]) -> None:
    import csv

    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    try:
        csv.writer(text).writerows(map(_as_text, row) for row in rows)
    finally:
        text.detach()


def _as_text(cell: object) -> str:
    """Puts an apostrophe before a name that starts like a formula, which a spreadsheet would run."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not str(cell).removeprefix("-").isdecimal() else str(cell)


def _write_npy(file: BinaryIO, batches: Iterable[list[Array]], total: int) -> None:
    for number, (batch, *others) in enumerate(batches):
        if others:
            raise OptionError(
                f"an .npy holds one array, but the model has {1 + len(others)} outputs. "
                "Choose one with --outputs, or write a .csv."
            )
        if not number:
            header = {"descr": batch.dtype.str, "fortran_order": False, "shape": (total, *batch.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(batch.tobytes())
