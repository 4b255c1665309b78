"""Run a model on your data, and print or save a row for each sample."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from itertools import chain
from math import prod
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

import onert_train as ot
from onert_train.cli import data, options, runtime, shapes
from onert_train.cli.destinations import check_destination, other_files
from onert_train.cli.display import field, say, warn
from onert_train.cli.inputs import show_inputs
from onert_train.compiler.training.logits import output_info
from onert_train.data import SampleView
from onert_train.data.classes import class_count
from onert_train.data.dataset import scaled_inputs
from onert_train.data.matching import lost_levels, sized_for, tensor_specs
from onert_train.data.source import open_source
from onert_train.files.atomic import replacing
from onert_train.ir import Array
from onert_train.ir.errors import DataError, OptionError
from onert_train.ir.text import count, printable
from onert_train.ops.batching import model_batch_size

_BATCH_SAMPLES = 128
_BATCH_ELEMENTS = 1 << 20
_VALUES_SHOWN = 16  # On a terminal.
_SUM_SLACK = 1e-3  # A row of probabilities misses a sum of one by less.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "onert-train predict MODEL --data FILE [--top K] [--out FILE] [options]"
    options.add_model(parser)
    parser.add_argument(
        "--top", type=options.at_least(1), metavar="K", help="give the K likeliest classes (default: 1)"
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="write the rows to a .csv, or the raw output to an .npy"
    )
    parser.add_argument(
        "--outputs",
        type=options.selectors,
        metavar="WHICH",
        help="give these instead: an output's number, a tensor's name or op:N, with commas",
    )
    parser.add_argument(
        "--stream",
        action="store_true",
        help="carry a streaming model's state from each sample to the next (default: start each afresh)",
    )
    runtime.add_backends(parser)
    data.add_input_arguments(parser, "an image or a folder of images")


def run(arguments: argparse.Namespace) -> int:
    model, out = shapes.load_model(arguments), arguments.out
    suffix = out.suffix.lower() if out else ""
    if out:
        _check_out(model, arguments, suffix)
    source = open_source(arguments.data, model, data.reading(arguments), has_labels=False)
    inputs = scaled_inputs(source.main, model, source.preprocessing)
    with redirect_stdout(sys.stdout if out else sys.stderr):  # A pipe gets the rows alone.
        show_inputs(inputs, model, arguments)
        if fault := lost_levels(inputs.x, inputs.preprocessing, model):
            warn(fault)
        if model.graph.state and not arguments.stream:
            field("State", "reset for each sample", "--stream carries it from one to the next")
    sized, total = sized_for(model, [x.shape for x in inputs.x]), len(inputs.x[0])
    session = ot.Session(model, keep_state=arguments.stream, backends=arguments.backends)
    batches = _predictions(session, sized, inputs.x)
    if suffix == ".npy":
        with replacing(out) as file:
            _write_npy(file, (outputs[0] for outputs in batches), total)
    else:
        ranking = _Ranking.of(sized, arguments.top)
        rows = ranking.rows(batches) if ranking else _raw_rows(batches)
        names = chain([source.main.kind], map(inputs.name_of, range(total)))
        named = ([name, *row] for name, row in zip(names, rows, strict=True))
        if not out:
            longest = max(len(printable(inputs.name_of(row))) for row in _candidates(source.main.kind, total))
            _print(named, [longest, *(ranking.widths if ranking else ())])
            return 0
        with replacing(out) as file:
            _write_csv(file, named)
    field("Wrote", f"{out}, {count(total, 'row')}")
    return 0


def _check_out(model: ot.Model, arguments: argparse.Namespace, suffix: str) -> None:
    if suffix not in (".csv", ".npy"):
        raise OptionError(f"--out {arguments.out} must end in .csv or .npy.")
    if suffix == ".npy" and arguments.top:
        raise OptionError("an .npy holds the whole output, so --top does not apply. Write a .csv instead.")
    if suffix == ".npy" and len(model.graph.outputs) != 1:
        raise OptionError(
            f"an .npy holds one array, but the model has {len(model.graph.outputs)} outputs. "
            "Choose one with --outputs, or write a .csv."
        )
    check_destination("--out", arguments.out, Path.touch, other_files(arguments, "out"))


def _candidates(kind: str, total: int) -> range:
    """The samples that may have the longest name. Numbers only grow."""
    return range(total) if kind == "file" else range(total - 1, total)


def _predictions(session: ot.Session, model: ot.Model, x: Sequence[SampleView]) -> Iterator[list[Array]]:
    """The outputs for a few samples at a time, each with samples along axis 0."""
    total, graph = len(x[0]), model.graph
    if other := next((each for each in x if len(each) != total), None):
        raise DataError(
            f"{x[0].origin} has {total:,} samples, but {other.origin} has {len(other):,}. They must pair up."
        )
    per_run, outputs = model_batch_size(graph), tensor_specs(model, "y")
    elements = sum(prod(each.sample_shape) for each in x) + sum(abs(prod(y.sample_shape)) for y in outputs)
    is_dynamic = any(type.is_dynamic for type in graph.types(graph.outputs))
    runs = 1 if is_dynamic else max(1, min(_BATCH_SAMPLES, _BATCH_ELEMENTS // max(elements, 1)) // per_run)
    shapes_of_first = None
    for start in range(0, total, runs * per_run):
        batch = [each[start : start + runs * per_run] for each in x]
        size = len(batch[0])
        results = [y if y.shape[:1] == (size,) else y.reshape(size, -1) for y in session.run(batch)]
        found = [y.shape[1:] for y in results]
        if found != (shapes_of_first := shapes_of_first or found):
            raise DataError(
                f"the shapes of the model's outputs change at sample {start}, so they make no table. "
                "Choose outputs of a fixed shape with --outputs, or call ot.Session for each sample."
            )
        yield results


class _Ranking(NamedTuple):
    """How to read a classifier's output."""

    names: Sequence[str]
    top: int
    values: str  # "logits", "probabilities" or "unknown".

    @staticmethod
    def of(model: ot.Model, top: int | None) -> _Ranking | None:
        """None unless the model, or --top, says that the output scores classes."""
        outputs = tensor_specs(model, "y")
        classes = class_count(outputs[0]) if len(outputs) == 1 else 0
        if classes < 2:
            if top:
                raise OptionError(
                    "--top needs one output that is a row of class scores. Choose it with --outputs."
                )
            return None
        is_named = len(model.classes) == classes
        info = output_info(model.graph, model.graph.outputs[0])
        if not (top or is_named or info.activation == "softmax"):
            return None
        names = model.classes if is_named else [str(number) for number in range(classes)]
        return _Ranking(names, min(top or 1, classes), info.values)

    @property
    def widths(self) -> list[int]:
        return [max(len(printable(name)) for name in self.names), 0] * self.top

    def rows(self, batches: Iterable[list[Array]]) -> Iterator[list[object]]:
        ranks = ["", *(f"_{rank}" for rank in range(2, self.top + 1))]
        yield [f"{heading}{rank}" for rank in ranks for heading in ("class", "probability")]
        for [scores] in batches:
            probabilities = self._probabilities(scores.reshape(len(scores), -1).astype(np.float64))
            for row, best in zip(
                probabilities, np.argsort(-probabilities, kind="stable")[:, : self.top], strict=True
            ):
                yield [cell for number in best for cell in (self.names[number], np.float32(row[number]))]

    def _probabilities(self, scores: Array) -> Array:
        """Takes scores as logits unless they are known or seen to be probabilities, as training does."""
        if scores.shape[1] == 1:
            second = scores if self.values == "probabilities" else (1 + np.tanh(scores / 2)) / 2
            return np.hstack([1 - second, second])
        if self.values == "probabilities":
            return scores
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        misfit = abs(scores.sum(axis=1, keepdims=True) - 1) - scores.clip(max=0).sum(axis=1, keepdims=True)
        is_kept = (misfit < _SUM_SLACK) & (self.values == "unknown")
        return np.where(is_kept, scores, powers / powers.sum(axis=1, keepdims=True))


def _raw_rows(batches: Iterable[list[Array]]) -> Iterator[list[object]]:
    for number, outputs in enumerate(batches):
        flat = [y.reshape(len(y), prod(y.shape[1:])) for y in outputs]
        if not number:
            stems = ["y"] if len(flat) == 1 else [f"y{at}" for at in range(len(flat))]
            yield [f"{stem}_{at}" for stem, y in zip(stems, flat, strict=True) for at in range(y.shape[1])]
        for parts in zip(*flat, strict=True):
            yield list(chain(*parts))


def _print(rows: Iterator[list[object]], least_widths: Sequence[int]) -> None:
    """Rows appear as they are computed, so the widths are fixed beforehand."""
    header = next(rows)
    shown = 1 + _VALUES_SHOWN if sys.stdout.isatty() and len(least_widths) == 1 else len(header)
    least = chain(least_widths, [len("-1.2345e-06")] * len(header))
    widths = [max(len(str(heading)), width) for heading, width in zip(header[:shown], least, strict=False)]
    for row in chain([header], rows):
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
    """A spreadsheet would run a name that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not str(cell).removeprefix("-").isdecimal() else str(cell)


def _write_npy(file: BinaryIO, batches: Iterable[Array], total: int) -> None:
    for number, batch in enumerate(batches):
        if not number:
            header = {"descr": batch.dtype.str, "fortran_order": False, "shape": (total, *batch.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(batch.tobytes())
