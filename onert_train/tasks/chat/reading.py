"""From a job's chats to packed rows for training and for holding out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onert_train.data import Dataset, SampleView
from onert_train.data.chat.encoding import Chat, Chats, encode
from onert_train.data.chat.packing import pack
from onert_train.data.chat.records import open_records
from onert_train.data.chat.tokenizer import Vocabulary
from onert_train.data.split import choose_held_out
from onert_train.files.scratch import ScratchFile
from onert_train.formats.gguf.reader import gguf_of
from onert_train.ir import INT32
from onert_train.ir.errors import DataError, FileError, OptionError
from onert_train.ir.text import count
from onert_train.ir.types import round_up
from onert_train.model.model import Model
from onert_train.tasks.job.job import Job

ROW = 256  # Tokens. A longer row is no faster, and makes for fewer updates.
_LONGEST = 2048  # By default, since one long chat makes every row long.
_HELD_OUT, _MOST_HELD_OUT = 0.05, 200  # A chat has many scored tokens, so few give a steady loss.
_PROBLEMS_SHOWN = 10


class Part(NamedTuple):
    chats: Chats
    items: Sequence[Chat]
    rows: Dataset

    @property
    def summary(self) -> str:
        scored, rows = sum(chat.scored for chat in self.items), count(self.rows.size, "row")
        counted = self.chats.counted(len(self.items))
        return f"{counted} with {scored:,} scored tokens, in {rows} of {self.rows.x[0].shape[1]:,}"


class Prepared(NamedTuple):
    main: Part
    held_out: Part | None
    remark: str = ""  # On what is held out.


def vocabulary_of(model: Model) -> Vocabulary:
    file, key = gguf_of(model), "tokenizer.ggml.{}".format
    assert file is not None
    if key("tokens") not in file.metadata:
        raise FileError(
            f"{model.name} has no vocabulary. Convert the model again, with its tokenizer's files."
        )
    kind = file.text(key("model"), "")
    # llama.cpp's defaults, where the file is silent.
    bos, eos = (1, 2) if kind == "llama" else (11, 11)
    others = [key(f"{name}_token_id") for name in ("eot", "eom")]
    return Vocabulary(
        kind,
        file.text(key("pre"), "") or "default",
        file.integer(key("bos_token_id"), bos),
        [file.integer(key("eos_token_id"), eos), *(file.integer(x, 0) for x in others if x in file.metadata)],
        file.flag(key("add_bos_token"), False) if key("add_bos_token") in file.metadata else None,
        file.flag(key("add_space_prefix"), True),
        file.strings(key("tokens")),
        file.numbers(key("token_type")) if key("token_type") in file.metadata else (),
        file.numbers(key("scores")) if key("scores") in file.metadata else (),
        file.strings(key("merges")) if kind == "gpt2" else (),
    )


def context_of(model: Model) -> int:
    file = gguf_of(model)
    assert file is not None
    return file.integer(f"{file.architecture}.context_length", _LONGEST)


def read_chats(job: Job, model: Model, data: Any) -> Chats:
    """Tokenizes the data, and refuses or leaves out what cannot be used."""
    options, file, context = job.options, gguf_of(model), context_of(model)
    assert file is not None
    if (options.max_length or 0) > context:
        raise OptionError(f"`max_length` must be at most {context:,}, the model's context.")
    has_answers, template = job.purpose != "predict", file.text("tokenizer.chat_template", "")
    records, vocabulary = open_records(data, options.encoding, has_answers), vocabulary_of(model)
    if len(vocabulary.tokens) > (known := model.graph.types(model.graph.outputs)[0].shape[-1]):
        raise FileError(f"{model.name} has more tokens than its {known:,} embeddings. Download it again.")
    chats = encode(records, vocabulary, template, has_answers, options.max_length or min(ROW, context))

    most = options.max_length or (min(context, _LONGEST) if has_answers else context)
    advice = "Shorten it, or raise `max_length`" if most < context else "Shorten it"
    too_long = [
        (x.place, f"it has {x.size:,} tokens, and the most is {most:,}. {advice}")
        for x in chats.items
        if x.size > most
    ]
    chats.items = [chat for chat in chats.items if chat.size <= most]
    lines = [f"{chats.where(place)}: {problem}." for place, problem in sorted([*chats.problems, *too_long])]
    if lines and not (options.skip_bad and chats.items):
        more = f" {len(lines):,} in all cannot be used." if lines[1:] else ""
        raise DataError(lines[0] + more + (" `skip_bad=True` leaves out such ones." if chats.items else ""))
    if not chats.items:
        raise DataError(f"{chats.origin} has too little text to learn from.")
    if lines:
        job.caution(f"Left out {count(len(lines), chats.kind)} of {chats.origin}.")
        for line in lines[:_PROBLEMS_SHOWN]:  # Not recorded, since a report is passed on.
            job.listener.on_caution(line)
    if places := chats.spelling_control:
        job.caution(
            f"Control tokens are spelt in {count(len(places), 'chat')}, first in {chats.where(places[0])}. "
            "They are read as ordinary text, so no message can end its turn."
        )
    if not template and not chats.is_text and data is options.data:
        job.caution("The model has no chat template, so ChatML is used, as llama-server does.")
    return chats


def prepare(job: Job, model: Model) -> Prepared:
    """Holds out whole chats, and only then packs them."""
    options = job.options
    chats = others = read_chats(job, model, options.data)
    items, held, remark = chats.items, list[Chat](), ""
    if job.purpose == "train" and options.validation is not None:
        others = read_chats(job, model, options.validation)
        trained = {chat.question for chat in items}
        held = [chat for chat in others.items if chat.question not in trained]
        if not held:
            held, remark = others.items, "all are in the training data too, so they say nothing of new ones"
        elif copies := len(others.items) - len(held):
            remark = f"{copies:,} more are in the training data too, and are left out"
    elif job.purpose == "train" and options.validation_split != 0:
        items, held, remark = _split(job, items)
    # Beside a long system prompt, there should be room for several chats.
    usual = max(ROW, chats.common + min(chats.common, ROW))
    wanted = min(usual, sum(chat.size for chat in items))
    length = round_up(max(wanted, *(chat.size for chat in (*items, *held))), 32)
    length = min(length, options.max_length or length)
    main = Part(chats, items, _packed(chats, items, length))
    return Prepared(main, Part(others, held, _packed(others, held, length)) if held else None, remark)


def _split(job: Job, items: Sequence[Chat]) -> tuple[list[Chat], list[Chat], str]:
    options, questions = job.options, np.array([chat.question for chat in items], np.uint64)
    share = options.validation_split or min(_HELD_OUT, _MOST_HELD_OUT / len(items))
    view = SampleView(questions, "the chats", questions.dtype, ())
    try:
        is_held = choose_held_out([view], None, share, options.seed, questions, options.split_in_order)
    except OptionError:
        if options.validation_split:
            raise
        return list(items), [], "there is too little data to check the result"
    rest, held = ([items[at] for at in np.flatnonzero(side).tolist()] for side in (~is_held, is_held))
    return rest, held, "" if options.validation_split else "`validation_split` changes it"


def _packed(chats: Chats, items: Sequence[Chat], length: int) -> Dataset:
    # Hashes shuffle a file that is sorted by topic. Chats with one system prompt come together, to share it.
    shuffled = sorted(items, key=lambda chat: (chat.system, chat.question))
    file = ScratchFile("the packed chats")
    for row in pack(map(chats.turns, shuffled), length):
        file.write(row.tobytes())
    rows = file.mapped().view(INT32).reshape(-1, 4, length)
    *x, labels = (SampleView(rows[:, at], chats.origin, INT32, (length,)) for at in range(4))
    data = Dataset(x, [labels])
    data.fields = ("labels",)
    return data
