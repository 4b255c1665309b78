"""Tells what kind of data a path holds, and opens it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from onert_train.data.annotations.source import BoxOptions, open_boxes
from onert_train.data.arrays import source as arrays
from onert_train.data.audio import source as sounds
from onert_train.data.classes import Labels
from onert_train.data.files import Unpacked, contents, innermost
from onert_train.data.images import source as images
from onert_train.data.kinds import Data, Inputs, Kind, Request, Split, Splits
from onert_train.data.masks.source import MaskPreprocessing, open_masks
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.tables.folders import open_tables
from onert_train.data.tables.formats import holds_table
from onert_train.data.tables.source import TableOptions, TablePreprocessing, Tables
from onert_train.data.text import source as texts
from onert_train.ir.errors import Error, FileError, OptionError
from onert_train.model.model import Model

IMAGES = Kind(
    "image files", images.open_images, images.ImageOptions.__annotations__, images.ImagePreprocessing
)
SOUNDS = Kind(
    "sound files", sounds.open_sounds, sounds.SoundOptions.__annotations__, sounds.SoundPreprocessing
)
TABLES = Kind("tables", open_tables, TableOptions.__annotations__, TablePreprocessing)
BOXES = Kind("images with boxes", open_boxes, IMAGES.options, images.ImagePreprocessing)
TEXTS = Kind(
    "texts",
    texts.open_texts,
    (*texts.TextOptions.__annotations__, *texts.SHARED_OPTIONS),
    texts.TextPreprocessing,
)
MASKS = Kind("images with masks", open_masks, IMAGES.options, MaskPreprocessing)
ARRAYS = Kind("arrays", arrays.open_known)
KINDS = (BOXES, MASKS, ARRAYS, SOUNDS, IMAGES, TEXTS, TABLES)  # The first that knows the data reads it.


class Reading(
    BoxOptions, images.ImageOptions, sounds.SoundOptions, TableOptions, texts.TextOptions, total=False
):
    """The keywords that say how to read files."""

    scale: float | None
    offset: float | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    skip_bad: bool | None


class Source(NamedTuple):
    main: Split
    held_out: Split | None
    preprocessing: Preprocessing  # The user's choices, and the model's where the user made none.

    @property
    def classes(self) -> tuple[str, ...]:
        labels = self.main.labels()
        return labels[0].classes if len(labels) == 1 else ()


def open_source(
    data: Data,
    model: Model | None,
    reading: Reading,
    *,
    labels: Data | None = None,
    has_labels: bool = True,
    prefers_held_out: bool = False,
) -> Source:
    """Opens data of any kind. Of the model, only the inputs, the outputs' names and the metadata matter."""
    if unknown := sorted(reading.keys() - Reading.__annotations__.keys()):
        raise OptionError(
            f"there is no option {unknown[0]!r}. Choose from {', '.join(Reading.__annotations__)}."
        )
    data, labels = (Path(each) if isinstance(each, str | PathLike) else each for each in (data, labels))
    for each in (data, labels):
        if isinstance(each, Path):
            _require_reachable(each)
    given = _checked(reading)
    try:
        asked = _checked(given.with_defaults(model.preprocessing if model else {}))
    except OptionError as error:
        raise FileError(
            f"the preprocessing saved with the model is damaged: {error}. Give that setting yourself."
        ) from None
    request = Request(data, labels, model, reading, given, asked, has_labels, prefers_held_out)
    main, held_out = _open(request)
    return Source(held_out, None, asked) if prefers_held_out and held_out else Source(main, held_out, asked)


def _checked(settings: Mapping[str, Any]) -> Preprocessing:
    """Keeps the settings that some kind records, and has that kind check them."""
    names = {name for kind in KINDS for name in kind.preprocessing.names()}
    settings = {name: value for name, value in settings.items() if name in names}
    for kind in KINDS:
        settings = kind.preprocessing.parse(settings).as_json()
    return Preprocessing.parse(settings)


def _open(request: Request) -> Splits:
    data, labels = request.data, request.labels
    if isinstance(data, Path) and data.suffix.lower() == ".zip" and data.is_file():
        return _unzipped(request)
    is_pair = isinstance(data, tuple) and len(data) == 2 and labels is None
    if not (is_pair or holds_table(data) or (isinstance(data, Path) and isinstance(labels, Path | None))):
        raise OptionError("the data must be a path, a DataFrame, or a pair of arrays (x, y).")
    if holds_table(labels):
        request = request._replace(label_table=partial(Tables.of(request).labels, labels))
    for kind in KINDS:
        if splits := kind.open(request):
            break
    else:  # Arrays may have any name, and their reader tells what is missing.
        kind, splits = ARRAYS, arrays.open_arrays(request)
    # Held-out data may be of another kind than the training data, whose options it is given.
    allowed = {*kind.options, *(TABLES.options if request.label_table else ())}
    for other in () if request.prefers_held_out else sorted(KINDS, key=lambda each: each is TEXTS):
        for name in other.options:
            if name not in allowed and request.reading.get(name) not in (None, (), []):
                origin = data if isinstance(data, Path) else "the data"
                raise OptionError(
                    f"`{name}` applies to {other.name}, but {origin} holds {kind.name}. Leave it out."
                )
    return splits


def _unzipped(request: Request) -> Splits:
    """Opens what a zip holds, under the zip's name. The splits keep the unpacked files for as long as they last."""
    unpacked = Unpacked(request.data)
    shown = unpacked.shown

    @contextmanager
    def naming_the_zip() -> Iterator[None]:
        try:
            yield
        except Error as error:
            error.args = (shown(str(error)),)
            raise

    def renamed(split: Split) -> Split:
        @naming_the_zip()
        def inputs(model: Model, asked: Preprocessing) -> Inputs:
            found = split.inputs(model, asked)
            return found._replace(
                x=[replace(x, origin=shown(x.origin)) for x in found.x],
                name_of=lambda row: shown(found.name_of(row)),
                description=shown(found.description),
                cautions=list(map(shown, found.cautions)),
                skipped=list(map(shown, found.skipped)),
            )

        def of(labels: Labels) -> Labels:
            return replace(labels, origin=shown(labels.origin), place=lambda row: shown(labels.place(row)))

        return split._replace(inputs=inputs, labels=naming_the_zip()(lambda: list(map(of, split.labels()))))

    with naming_the_zip():
        inside = contents(folder := innermost(unpacked.folder))
        is_one = len(inside) == 1 and inside[0].suffix.lower() != ".zip"
        main, held_out = _open(request._replace(data=inside[0] if is_one else folder))
    return renamed(main), held_out and renamed(held_out)


def _require_reachable(path: Path) -> None:
    try:
        path.stat()
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from None
