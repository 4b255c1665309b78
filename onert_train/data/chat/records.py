"""Reads chats in the usual layouts, and plain text."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from onert_train.data.tables.text import TextFile, quoted
from onert_train.ir.errors import DataError, FileError

_BLOCK_CHARACTERS = 1 << 16
_TEXT, _TABLES, _JSON = (".txt", ".md"), (".csv", ".tsv"), (".jsonl", ".json", ".ndjson")
_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question", "input", "user")
_ANSWERS = ("completion", "output", "response", "answer", "assistant", "target", "label")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}
_KEPT = ("name", "tool_call_id", "reasoning_content", "weight")
_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'


class Record(NamedTuple):
    """A chat, or else plain text, or else what is wrong with the record."""

    place: int  # Its line, or its number in a list.
    messages: list[dict[str, Any]] | None = None
    tools: Any = None
    text: str = ""
    is_whole: bool = True  # Whether the text ends here.
    problem: str = ""


class Records(NamedTuple):
    origin: str
    kind: str  # What `place` counts: "line" or "record".
    items: Iterator[Record]


def open_records(data: Any, encoding: str | None = None, has_answers: bool = True) -> Records:
    """Opens a file, a DataFrame or a list. Without `has_answers`, each chat ends before its last answer."""
    if not isinstance(data, Path):
        rows = data.to_dict("records") if hasattr(data, "columns") and hasattr(data, "to_dict") else data
        if not isinstance(rows, list | tuple):
            raise DataError(f"a language model takes a file, or a list of chats such as {_EXAMPLE}.")
        return Records("the data", "record", (_record(*each, has_answers) for each in enumerate(rows, 1)))
    suffix = Path(data.name.lower().removesuffix(".gz")).suffix
    if data.is_dir() or suffix not in (*_JSON, *_TABLES, *_TEXT):
        raise FileError(
            f"{data} is no .jsonl, .json, .csv or .txt file. Name one that has a chat on each line: {_EXAMPLE}"
        )
    file = TextFile.at(data, encoding)
    with file.lines() as lines:
        start = next(filter(None, map(_stripped, lines)), "")
    # Otherwise the model would learn to write the file's own syntax.
    if suffix in _TEXT and not (isinstance(first := _parsed(start), dict) and _is_chat(first)):
        return Records(str(data), "line", _texts(file, has_answers))
    is_document = (
        start.startswith("[") or start == "{" or (suffix == ".json" and not isinstance(_parsed(start), dict))
    )
    read = _table if suffix in _TABLES else _document if is_document else _json_lines
    kind = "record" if read is _document else "line"
    return Records(str(data), kind, (_record(*each, has_answers) for each in read(file)))


def _stripped(line: str) -> str:
    return line.strip().strip("\ufeff\0\x1a")  # Files that were joined keep their byte order marks.


def _is_chat(value: Mapping[str, Any]) -> bool:
    return any(key.lower() in (*_LISTS, *_QUESTIONS, "text") for key in value)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        return DataError(f"it is not JSON ({error})")


def _json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    with file.lines() as lines:
        yield from ((lines.count, _parsed(line)) for line in map(_stripped, lines) if line)


def _document(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Reads a list of records, or any JSON values one after another, however they are indented."""
    with file.lines() as lines:
        text = "".join(chain.from_iterable(iter(lambda: lines.block(_BLOCK_CHARACTERS), []))).strip()
    values, at, decoder = [], 0, json.JSONDecoder(strict=False)
    try:
        while at < len(text):
            value, at = decoder.raw_decode(text, at)
            values.append(value)
            while at < len(text) and text[at].isspace():
                at += 1
    except (ValueError, RecursionError) as error:
        raise FileError(f"{file.path} is not JSON ({error}). Correct it.") from None
    is_list = len(values) == 1 and isinstance(values[0], list) and not _is_messages(values[0])
    return enumerate(values[0] if is_list else values, 1)


def _table(file: TextFile) -> Iterator[tuple[int, Any]]:
    with file.lines() as lines:
        rest = iter(lines)
        header = next(rest, "")
        try:
            for row in csv.DictReader(chain([header], rest), delimiter=max(",;\t", key=header.count)):
                if None in row:
                    yield lines.count, DataError("it has more cells than the header")
                elif any(row.values()):
                    yield lines.count, row
        except csv.Error as error:
            raise file.error(lines.count, f"{error}. Save the chats as JSONL.") from None


def _texts(file: TextFile, has_answers: bool) -> Iterator[Record]:
    with file.lines() as lines:
        if not has_answers:
            yield from (_record(lines.count, {"prompt": x}, False) for x in map(_stripped, lines) if x)
        while block := lines.block(_BLOCK_CHARACTERS):
            if (text := "".join(block)).strip():
                yield Record(lines.count - len(block) + 1, text=text, is_whole=False)


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(x, Mapping) and {"role", "from"} & {*x} for x in value)


def _record(place: int, value: Any, has_answers: bool) -> Record:
    try:
        if isinstance(value, DataError):
            raise value
        if isinstance(value, str):
            value = {"text" if has_answers else "prompt": value}
        if not isinstance(value := {"messages": value} if _is_messages(value) else value, Mapping):
            raise DataError(f"it is no chat, such as {_EXAMPLE}")
        # A table has NaN for an empty cell.
        fields = {str(key).strip().lower(): x for key, x in value.items() if x is not None}
        fields = {key: x for key, x in fields.items() if not (isinstance(x, float) and x != x)}
        if not (messages := _messages(fields)):
            if not (isinstance(text := fields.get("text"), str) and text.strip()):
                raise DataError(
                    f"it has no chat and no text, only {list(fields)!r:.80}. A chat is {_EXAMPLE}"
                )
            return _encodable(Record(place, text=text))
        if has_answers:
            _require_answer(messages)
        elif len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        return _encodable(Record(place, messages, _unquoted(fields.get("tools")) or None))
    except DataError as error:
        return Record(place, problem=str(error))


def _encodable(record: Record) -> Record:
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeError:
        raise DataError("it holds half of a character, such as an emoji that was cut in two") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"it holds what JSON cannot ({error})") from None
    return record


def _require_answer(messages: list[dict[str, Any]]) -> None:
    roles = [each["role"] for each in messages]
    if "user" not in roles or "assistant" not in roles[roles.index("user") :]:
        raise DataError("it has no question followed by an answer of the assistant, which is what is learnt")
    if not all(x["content"].strip() or "tool_calls" in x for x in messages if x["role"] == "assistant"):
        raise DataError("an answer is empty")


def _messages(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    system = next((fields[key] for key in ("system", "system_prompt") if fields.get(key)), None)
    questions = (*_QUESTIONS, "text") if fields.keys() & {*_ANSWERS} else _QUESTIONS
    question = next((key for key in questions if key in fields), None)
    if listed := next((key for key in _LISTS if key in fields), None):
        if not isinstance(turns := _unquoted(fields[listed]), list):
            raise DataError(f"its {listed} are no list. A chat is {_EXAMPLE}")
    elif question:
        if not isinstance(history := _unquoted(fields.get("history")) or [], list) or not all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
        ):
            raise DataError("its history is no list of pairs of a question and an answer")
        turns = [x for pair in history for x in (*_turns("user", pair[0]), *_turns("assistant", pair[1]))]
        asked = fields[question]
        if not _is_messages(asked):
            more = (fields.get(key, "") for key in ("input", "context") if key != question)
            asked = "\n\n".join(filter(None, map(_content, (asked, *more))))
        answer = next((fields[key] for key in _ANSWERS if key in fields), None)
        turns += [*_turns("user", asked), *([] if answer is None else _turns("assistant", answer))]
    else:
        return []
    messages = [_message(each) for each in turns]
    has_system = any(each["role"] == "system" for each in messages)
    return (
        messages if has_system or not system else [{"role": "system", "content": _content(system)}, *messages]
    )


def _turns(role: str, value: Any) -> list[Any]:
    return list(value) if _is_messages(value) else [{"role": role, "content": value}]


def _message(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not {"content", "value", "tool_calls"} & {*value}:
        raise DataError(f'a message must have a "role" and a "content", unlike {quoted(str(value))}')
    if (role := _ROLES.get(name := str(value.get("role", value.get("from"))).strip().lower())) is None:
        raise DataError(f"the role {quoted(name)} is none of system, user, assistant and tool")
    message: dict[str, Any] = {"role": role, "content": _content(value.get("content", value.get("value")))}
    message |= {key: value[key] for key in _KEPT if value.get(key) is not None}
    if calls := value.get("tool_calls"):
        try:
            message["tool_calls"] = [
                {**x, "function": {**x["function"], "arguments": _unquoted(x["function"]["arguments"])}}
                for x in calls
            ]
        except (KeyError, TypeError):
            raise DataError('each of its tool_calls needs a "function" with "arguments"') from None
    return message


def _content(value: Any) -> str:
    """Joins the parts of a message. An answer that is a number or an object is learnt as its JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    kinds = [x.get("type") for x in value if isinstance(x, Mapping)] if isinstance(value, list) else []
    if kinds and len(kinds) == len(value) and kinds.count("text") == len(kinds):
        return "\n".join(str(part.get("text", "")) for part in value)
    if any(kind in ("image", "image_url", "audio", "input_audio", "video") for kind in kinds):
        raise DataError("a message holds an image or a sound, and the model takes only text")
    return json.dumps(value, ensure_ascii=False, default=str)


def _unquoted(value: Any) -> Any:
    """Opens JSON that was saved as a string, as a table's cells and a tool's arguments are."""
    if isinstance(value, str):
        return parsed if isinstance(parsed := _parsed(value), list | dict) else value
    return value.tolist() if hasattr(value, "tolist") else value
