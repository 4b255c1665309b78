"""Tokenizes all the records up front, in another process, and keeps the tokens in a scratch file."""

from __future__ import annotations

import json
import os
import signal
import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import Any, NamedTuple

from onert_train.data.chat.packing import Turn, shared, size_of
from onert_train.data.chat.records import Records
from onert_train.data.chat.template import unusable
from onert_train.data.chat.tokenizer import LISTS, Vocabulary
from onert_train.files.resident import give_back, note_child, present_limit
from onert_train.files.scratch import ScratchFile
from onert_train.ir import errors
from onert_train.ir.errors import DataError, FileError
from onert_train.ir.text import count

_PART = 4096


class Chat(NamedTuple):
    """What is kept in memory of a chat, or of a piece of plain text."""

    place: int
    start: int  # In the scratch file.
    nbytes: int
    size: int  # The tokens that it takes in a row of its own.
    scored: int
    question: int  # A hash of all before its last answer.
    system: int  # A hash of its system prompt.


@dataclass
class Chats:
    origin: str
    kind: str
    file: ScratchFile
    items: list[Chat] = field(default_factory=list)
    problems: list[tuple[int, str]] = field(default_factory=list)
    spelling_control: list[int] = field(
        default_factory=list
    )  # The places of chats that spell a control token.
    common: int = 0  # The tokens that all of them start with.
    is_text: bool = True

    def turns(self, chat: Chat) -> list[Turn]:
        return [Turn(*each) for each in json.loads(self.file.read(chat.start, chat.nbytes))]

    def where(self, place: int) -> str:
        return f"{self.origin}, {self.kind} {place}"

    def counted(self, number: int) -> str:
        return f"{count(number, 'piece')} of text" if self.is_text else count(number, "chat")


def encode(records: Records, vocabulary: Vocabulary, template: str, has_answers: bool, piece: int) -> Chats:
    """Tokenizes the records. Plain text is cut into pieces of `piece` tokens."""
    vocabulary.check()
    request, results = ScratchFile("the chats"), ScratchFile("the chats' tokens")

    def send(value: Any) -> None:
        request.write(json.dumps(value).encode() + b"\n")

    settings = {name: x for name, x in vocabulary._asdict().items() if name not in LISTS}
    send({"vocabulary": settings, "source": template, "has_answers": has_answers, "piece": piece})
    for name in LISTS:
        values = iter(getattr(vocabulary, name))
        while part := [x if isinstance(x, str | int | float) else x.item() for x in islice(values, _PART)]:
            send(part)
        send([])
    facts = array("Q")
    for record in records.items:
        send(record)
        messages = record.messages or []
        opening = [x for x in messages[:1] if x["role"] == "system"]
        facts.extend((record.place, bool(messages), _hash(messages[:-1]), _hash([opening, record.tools])))
    if not facts:
        raise DataError(f"{records.origin} is empty. Give it a chat on each line.")
    _run(request, results)

    chats, first = Chats(records.origin, records.kind, ScratchFile("the chats' tokens")), None
    for at, result in enumerate(_lines(results)):
        place, is_chat, question, system = facts[4 * at : 4 * at + 4]
        if "problem" in result:
            chats.problems.append((place, result["problem"]))
            continue
        chats.is_text &= not is_chat
        chats.spelling_control += [place] * result.get("spells_control", False)
        every = [Turn(*each) for each in result["turns"]]
        for turns in [every] if is_chat else ([each] for each in every):
            stored, scored = json.dumps(turns).encode(), sum(len(turn.answer) for turn in turns)
            key = question if is_chat else _hash(turns)
            chats.items.append(
                Chat(place, chats.file.nbytes, len(stored), size_of(turns), scored, key, system)
            )
            chats.file.write(stored)
            chats.common = min(
                chats.common if first else len(turns[0].prompt), shared(first or turns[0], turns[0])
            )
            first = first or turns[0]
    return chats


def _hash(value: Any) -> int:
    from hashlib import blake2b

    return int.from_bytes(blake2b(json.dumps(value).encode(), digest_size=8).digest())


def _lines(file: ScratchFile) -> Iterator[Any]:
    with open(file.fileno(), "rb", closefd=False) as stream:
        stream.seek(0)
        yield from map(json.loads, stream)


def _run(request: ScratchFile, results: ScratchFile) -> None:
    os.lseek(request.fileno(), 0, os.SEEK_SET)
    search = os.pathsep.join(os.path.abspath(each) for each in sys.path)  # noqa: PTH100 (they may be any strings)
    import subprocess

    if present_limit() < inf:
        give_back()
    done = subprocess.run(
        [sys.executable, "-P", "-m", "onert_train.data.chat.worker"],
        stdin=request.fileno(),
        stdout=results.fileno(),
        stderr=subprocess.PIPE,
        env={
            **os.environ,
            "PYTHONPATH": search,
            "OPENBLAS_NUM_THREADS": "1",
            "TOKENIZERS_PARALLELISM": "false",
        },
    )
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if not done.returncode and last.isdecimal():
        note_child(int(last))
    if done.returncode == -signal.SIGPROF:
        raise unusable("it runs too long on one chat")
    if done.returncode == 3:
        name, message = json.loads(last)
        raise getattr(errors, name)(message)
    if done.returncode:
        raise FileError(
            f"the chats could not be tokenized ({last[:200] or f'status {done.returncode}'}). Check that memory and "
            "TMPDIR have room, and that the model's file is whole."
        )
