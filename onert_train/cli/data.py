"""The flags that name a command's data and say how to read it."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import cast

from onert_train.cli import options
from onert_train.data import source as sources
from onert_train.data.images.source import CHANNEL_ORDERS, RESIZES


def add_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = add_input_arguments(parser, "a folder with a folder of images for each class")
    group.add_argument(
        "--labels", type=Path, metavar="FILE", help="(default: found in the data, or beside it)"
    )
    return group


def add_input_arguments(parser: argparse.ArgumentParser, images: str) -> argparse._ArgumentGroup:
    """The flags that `reading` looks at, and --data. Returns the group of --data."""
    data = parser.add_argument_group("data")
    data.add_argument(
        "--data",
        type=Path,
        required=True,
        metavar="FILE",
        help=f"{images}; a table or workbook; an .npz, .npy or IDX file; or a folder or zip of those",
    )
    data.add_argument(
        "--skip-bad", action="store_true", help="leave out files and rows that cannot be read, and list them"
    )
    group = parser.add_argument_group("preprocessing (default: as saved with the model, or else none)")
    group.add_argument(
        "--scale", type=options.positive, metavar="X", help="multiply inputs by this, such as 1/255"
    )
    group.add_argument("--offset", type=options.number, metavar="X", help="then add this")
    group.add_argument(
        "--mean", type=_numbers, metavar="X,...", help="then subtract this, or one for each channel"
    )
    group.add_argument(
        "--std", type=_numbers, metavar="X,...", help="then divide by this, or one for each channel"
    )
    group.add_argument(
        "--resize", choices=RESIZES, help="how images get the model's shape (default: stretch)"
    )
    group.add_argument(
        "--image-size", dest="size", type=_size, metavar="HxW", help="for a model that leaves it open"
    )
    group.add_argument(
        "--channel-order", choices=CHANNEL_ORDERS, help="in which the model takes colours (default: rgb)"
    )
    group.add_argument(
        "--bit-depth", type=int, metavar="N", help="how many bits of 16-bit images are used, such as 12"
    )
    group = parser.add_argument_group("tables (default: found from the file)")
    group.add_argument(
        "--label-column", type=_column, metavar="WHICH", help="its name, or its position from 0"
    )
    group.add_argument(
        "--ignore-columns",
        type=_columns,
        metavar="WHICH",
        help="names or positions to leave out, with commas",
    )
    group.add_argument(
        "--group-column",
        type=_column,
        metavar="WHICH",
        help="a person, device or session whose rows are held out together; it is no input",
    )
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns"
    )
    group.add_argument(
        "--delimiter", type=_delimiter, metavar="CHAR", help="between cells, such as ';' or tab"
    )
    group.add_argument("--decimal", choices=(".", ","), metavar="CHAR", help="the decimal mark, '.' or ','")
    group.add_argument("--encoding", metavar="NAME", help="such as cp1252")
    group.add_argument("--sheet", metavar="NAME", help="of a workbook that has several tables")
    return data


def _numbers(text: str) -> list[float]:
    return list(map(options.number, options.names(text)))


def _size(text: str) -> list[int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) for side in sides):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size such as 224, or a height and width as in 96x128"
        )
    return list(map(int, sides))


def _column(text: str) -> str | int:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _columns(text: str) -> list[str | int]:
    return [_column(name) for name in options.names(text) if name]


def _delimiter(text: str) -> str:
    return "\t" if text in ("tab", "\\t") else text


def reading(arguments: argparse.Namespace) -> sources.Reading:
    given = {name: getattr(arguments, name) for name in sources.Reading.__annotations__}
    return cast(sources.Reading, given)
