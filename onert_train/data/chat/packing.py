"""Packs turns into rows of one length, in which a common prefix is there once.

A row is a trie, laid out depth first. Token j is visible to token i if j <= i < ends[j].
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onert_train.ir import INT32, Array

IGNORED = -1  # The label of a token that is not scored.
_OPEN_ROWS = 32


class Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]  # With its end token, which is a label and never an input.


def shared(previous: Turn | None, turn: Turn) -> int:
    """Counts the tokens that a turn takes over from the one before it. None of them has a label of its own."""
    if previous is None:
        return 0
    ours, theirs = turn.prompt[:-1], (previous.prompt + previous.answer)[:-1]
    differing = (at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


def size_of(turns: Sequence[Turn], previous: Turn | None = None) -> int:
    """Counts the tokens that these turns add to a row."""
    pairs = zip([previous, *turns], turns, strict=False)
    return sum(len(turn.prompt) + len(turn.answer) - 1 - shared(before, turn) for before, turn in pairs)


def pack(chats: Iterable[Sequence[Turn]], length: int) -> Iterator[Array]:
    """Puts each chat in the first of the latest rows that has room. Yields tokens, positions, ends and labels."""
    rows: list[list[Turn]] = []
    rooms: list[int] = []
    for chat in chats:
        least = sum(len(turn.answer) for turn in chat)
        for at, row in enumerate(rows):
            if least <= rooms[at] and (size := size_of(chat, row[-1])) <= rooms[at]:
                row += chat
                rooms[at] -= size
                break
        else:
            rows.append(list(chat))
            rooms.append(length - size_of(chat))
        if len(rows) > _OPEN_ROWS:
            del rooms[0]
            yield _laid_out(rows.pop(0), length)
    yield from (_laid_out(row, length) for row in rows)


def _laid_out(turns: Sequence[Turn], length: int) -> Array:
    tokens, positions, ends, labels = row = np.zeros((4, length), INT32)
    ends[:], labels[:] = np.arange(1, length + 1), IGNORED  # Padding sees only itself.
    path, end = list[int](), 0
    for previous, turn in zip([None, *turns], turns, strict=False):
        kept, inputs = shared(previous, turn), (turn.prompt + turn.answer)[:-1]
        start, end = end, end + len(inputs) - kept
        path[kept:] = range(start, end)
        tokens[start:end], positions[start:end] = inputs[kept:], range(kept, len(inputs))
        labels[end - len(turn.answer) : end], ends[path] = turn.answer, end
    return row
