"""A model's chat template, rendered as `llama-server --jinja` renders it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from onert_train.ir.errors import DataError, FileError, OptionError

# llama-server's choice for a file that has none.
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MOST_ADDED = 1 << 16  # Characters, beyond four times the chat's own.
_MARK = "7d1c0a"


class Template:
    """Runs in Jinja's sandbox, which bounds neither time nor memory: `worker` does."""

    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        jinja = sandbox()(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        jinja.filters["tojson"] = _to_json
        now = datetime.now()
        names = {"bos_token": bos_token, "eos_token": eos_token, "enable_thinking": True}
        jinja.globals.update(names, raise_exception=_refuse, strftime_now=now.strftime)
        # These tags only mark the answers for transformers.
        for tag, plain in (("endgeneration", "endif"), ("generation", "if true")):
            for opening in ("{% ", "{%- "):
                source = source.replace(f"{opening}{tag} ", f"{opening}{plain} ")
        question = {"role": "user", "content": _MARK}
        try:
            self._template = jinja.from_string(_CHATML if source in ("", "chatml") else source)
            if _MARK not in self._render([question], None, True):
                raise DataError("it leaves out the user's message")
        except Exception as error:  # A template may raise anything.
            raise unusable(_reason(error.__cause__ or error)) from None
        try:
            probe = [{"role": "system", "content": _MARK}, {"role": "user", "content": "?"}]
            self._takes_system = _MARK in self._render(probe, None, True)
        except DataError:
            self._takes_system = False

    def prompt(self, messages: Sequence[Mapping[str, Any]], tools: Any) -> str:
        """Returns the text that the model answers."""
        return self._render(self._merged(messages), tools, True)

    def answer(self, messages: Sequence[Mapping[str, Any]], tools: Any, prompt: str) -> str:
        """Returns what follows the `prompt` for the last message."""
        whole = self._render(self._merged(messages), tools, False)
        if whole.startswith(prompt) and messages[-1]["content"].strip() in whole[len(prompt) :]:
            return whole[len(prompt) :]
        # Some templates write a finished turn otherwise than they start one.
        if not (content := messages[-1]["content"].strip()) or content not in whole:
            raise DataError("the model's chat template does not write its answer")
        return whole[whole.rindex(content) :]

    def _merged(self, messages: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        if self._takes_system or len(messages) < 2 or messages[0]["role"] != "system":
            return messages
        system, first, *rest = messages
        return [{**first, "content": f"{system['content']}\n{first['content']}"}, *rest]

    def _render(self, messages: Sequence[Mapping[str, Any]], tools: Any, asks: bool) -> str:
        given = json.dumps({"messages": messages, **({"tools": tools} if tools else {})})
        parts, room = [], 4 * len(given) + _MOST_ADDED
        try:
            # It gets a copy, since templates may change their messages.
            for part in self._template.generate(json.loads(given), add_generation_prompt=asks):
                if (room := room - len(part)) < 0:
                    raise MemoryError("it writes far more text than the chat has")
                parts.append(part)
            return "".join(parts).encode().decode()
        except MemoryError as error:
            raise unusable(_reason(error)) from error
        except Exception as error:
            raise DataError(f"the model's chat template fails: {_reason(error)}") from error


def sandbox() -> Any:
    try:
        from jinja2.sandbox import SandboxedEnvironment
    except ImportError:
        raise OptionError("chats need Jinja2: pip install 'onert-train[chat]'") from None
    return SandboxedEnvironment


def unusable(reason: str) -> FileError:
    return FileError(
        f"the model's chat template is refused: {reason}. Get the model from a source that you trust, or replace "
        "its template with llama.cpp's gguf-new-metadata."
    )


def _reason(error: BaseException) -> str:
    return f"{error!s:.200}" or (
        "it takes too much memory" if isinstance(error, MemoryError) else repr(error)
    )


def _refuse(message: object) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
