"""The process that turns records into tokens. `encoding` starts it.

Its end gives back all of the tokenizer's memory, and the system can stop it when a template runs away. It reads and
writes lines of JSON: the request, the vocabulary's lists and the records; then one line for each record.
"""

from __future__ import annotations

import json
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from onert_train.data.chat.records import Record
from onert_train.data.chat.template import Template, sandbox
from onert_train.data.chat.tokenizer import LISTS, Tokenizer, Vocabulary
from onert_train.files.resident import peak_resident_bytes
from onert_train.ir.errors import DataError, Error

_TEMPLATE_SECONDS = 2  # Of processor time, for one rendering.
_TEMPLATE_BYTES = 1 << 26


@contextmanager
def _bounded() -> Iterator[None]:
    """Lets the system end the process if the block takes long, even in one call, and refuse it much memory."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _TEMPLATE_BYTES
        if limits[0] == resource.RLIM_INFINITY or most < limits[0]:
            resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, _TEMPLATE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)


class Encoder:
    """Gives each of a record's turns as its prompt's tokens and its answer's."""

    def __init__(self, tokenizer: Tokenizer, source: str, has_answers: bool, piece: int) -> None:
        self._tokenizer, self._has_answers, self._piece = tokenizer, has_answers, piece
        self._template = cache(lambda: Template(source, tokenizer.bos_token, tokenizer.eos_token))

    def encode(self, record: Record) -> dict[str, Any]:
        if record.messages is None:
            return {"turns": self._pieces(record)}
        tokenizer = self._tokenizer
        given = [
            {**x, "content": tokenizer.without_ending(x["content"])} if x["role"] == "assistant" else x
            for x in record.messages
        ]
        messages, tools = self._as_text(given), self._as_text(record.tools)
        sandbox()  # Importing it is not the template's time.
        with _bounded():
            template = self._template()
        try:
            turns = list(self._turns(template, messages, tools))
        except DataError as error:
            return {"problem": str(error)}
        if not turns:
            return {"problem": "each of its answers has the weight 0"}
        if not all(prompt for prompt, _ in turns):
            return {"problem": "the model has no token for its question"}
        return {"turns": turns, "spells_control": messages != given}

    def _as_text(self, value: Any) -> Any:
        """Keeps a message from ending its turn, or starting another's."""
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(x) for key, x in value.items()}
        if isinstance(value, list):
            return [self._as_text(x) for x in value]
        return self._tokenizer.as_text(value) if isinstance(value, str) else value

    def _turns(self, template: Template, messages: list[Any], tools: Any) -> Iterator[list[list[int]]]:
        """Renders each turn as a server would see it, since a template may rewrite earlier ones."""
        tokenizer = self._tokenizer
        if not self._has_answers:
            with _bounded():
                prompt = template.prompt(messages, tools)
            yield [tokenizer.encode(prompt), []]
            return
        for at in range([x["role"] for x in messages].index("user"), len(messages)):
            if messages[at]["role"] == "assistant" and messages[at].get("weight") != 0:
                with _bounded():
                    prompt = template.prompt(messages[:at], tools)
                    answer = template.answer(messages[: at + 1], tools, prompt)
                # Apart, as the model never gets a token that spans both.
                tokens = [*tokenizer.encode(answer, continues=True), tokenizer.eos]
                end = next(at for at, token in enumerate(tokens, 1) if token in tokenizer.endings)
                yield [tokenizer.encode(prompt), tokens[:end]]

    def _pieces(self, record: Record) -> list[list[list[int]]]:
        """Cuts plain text so that each token but the first is predicted once."""
        tokenizer, start = self._tokenizer, self._tokenizer.start
        tokens = tokenizer.encode(record.text)
        if not self._has_answers:
            return [[tokens, []]]
        if record.is_whole and not tokenizer.endings & {*tokens[-2:]}:
            tokens.append(tokenizer.eos)
        step = max(self._piece - len(start), 1)
        return [
            [[*(start if at else []), tokens[at]], tokens[at + 1 : at + 1 + step]]
            for at in range(0, len(tokens) - 1, step)
        ]


def main() -> int:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    lines = map(json.loads, sys.stdin.buffer)
    request = next(lines)
    try:
        lists: dict[str, Any] = {
            name: [x for part in iter(lambda: next(lines), []) for x in part] for name in LISTS
        }
        encoder = Encoder(Tokenizer(Vocabulary(**request.pop("vocabulary"), **lists)), **request)
        del lists
        for fields in lines:
            record = Record(*fields)
            result = {"problem": record.problem} if record.problem else encoder.encode(record)
            print(json.dumps(result, separators=(",", ":")))
    except Error as error:
        print(json.dumps([type(error).__name__, str(error)]), file=sys.stderr)
        return 3
    with suppress(Error):  # Not every system counts it.
        print(peak_resident_bytes(), file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
