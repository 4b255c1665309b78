"""Greedy generation, with a cache of keys and values."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from onert_train.compiler.memory.limit import measured
from onert_train.formats.gguf.reader import generation_form
from onert_train.ir import FLOAT32, INT32, Array
from onert_train.ir.types import round_up
from onert_train.model.model import Model
from onert_train.runtime.session import Session

_CHUNK = 32  # A prompt's tokens in one run.
_MOST_AT_ONCE = 8


class Generator:
    """Answers a few prompts at a time. The cache has one size, so only two shapes are compiled.

    `longest` is the longest prompt, `most` the tokens of an answer, and `room` the bytes for the caches.
    """

    def __init__(
        self,
        model: Model,
        endings: Collection[int],
        longest: int,
        most: int,
        count: int,
        room: int,
        **runtime: Any,
    ) -> None:
        form = generation_form(model)
        self._endings, self._most = endings, most
        self._slots = round_up(longest, _CHUNK) + most
        self._shapes = [(type.shape[1], self._slots, type.shape[3]) for type in form.input_types[3:]]
        nbytes = FLOAT32.itemsize * sum(int(np.prod(shape)) for shape in self._shapes)
        self._batch = max(1, min(room // nbytes, _MOST_AT_ONCE, count))
        if limit := runtime.get("memory_limit"):
            # A trainer may have been compiled since it was measured, and the caches lie outside the plan.
            limit = measured(limit._replace(held=None))
            runtime["memory_limit"] = limit._replace(held=(limit.held or 0) + self._batch * nbytes)
        self._session = Session(form, **runtime)

    def answers(self, prompts: Iterable[Sequence[int]]) -> Iterator[list[list[int]]]:
        """Yields the answers of each batch. An answer that the model ended has its end token."""
        prompts = iter(prompts)
        while batch := list(islice(prompts, self._batch)):
            yield self._answer(batch + batch[:1] * (self._batch - len(batch)))[: len(batch)]

    def _answer(self, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        slots, width = self._slots, round_up(max(map(len, prompts)), _CHUNK)
        # Padding goes on the left, so that all prompts end together. It has negative positions.
        positions = (np.arange(slots) - width + np.array([*map(len, prompts)])[:, None]).astype(INT32)
        tokens = np.array([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], INT32)
        cache = [np.zeros((len(prompts), *shape), FLOAT32) for shape in self._shapes]

        def run(new: Array, start: int) -> Array:
            end = start + new.shape[1]
            at = np.concatenate([positions, positions[:, start:end]], axis=1)
            ends = np.where(at < 0, 0, at.shape[1]).astype(INT32)
            ends[:, start:slots] = 0
            logits, *made = self._session.run([new, at.clip(0), ends, *cache])
            for kept, added in zip(cache, made, strict=True):
                kept[:, :, start:end] = added
            return np.asarray(logits.argmax(-1), INT32)

        for start in range(0, width, _CHUNK):
            chosen = run(tokens[:, start : start + _CHUNK], start)
        answers: list[list[int]] = [[] for _ in prompts]
        going = list(range(len(prompts)))
        for start in range(width, width + self._most):
            for row in going:
                answers[row].append(int(chosen[row, 0]))
            going = [row for row in going if answers[row][-1] not in self._endings]
            if not going or start + 1 == width + self._most:
                break
            chosen = run(chosen, start)
        return answers
