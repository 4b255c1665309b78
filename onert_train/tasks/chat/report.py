"""The report's samples for a language model: a few answers, before and after."""

from __future__ import annotations

from itertools import chain

from onert_train.adapt.lora import with_trained
from onert_train.ir.errors import BudgetError
from onert_train.model.model import Model
from onert_train.report.markup import section, table
from onert_train.tasks.chat.generation import Generator
from onert_train.tasks.chat.reading import Part, vocabulary_of
from onert_train.tasks.job.job import Job
from onert_train.training.trainer import Trainer

_SHOWN, _MOST_TOKENS, _TEXT_PROMPT = 3, 96, 24
_PROMPT_CHARACTERS = 240
_CACHE_BYTES = 1 << 24


def answers(job: Job, original: Model, trainer: Trainer, part: Part) -> str:
    """Shows the shortest chats' last answers, since those take least time and memory."""
    vocabulary, chats = vocabulary_of(original), part.chats
    chosen = sorted(part.items, key=lambda chat: chat.size)[:_SHOWN]
    prompts, expected = [], []
    for prompt, answer in (chats.turns(chat)[-1] for chat in chosen):
        given = min(_TEXT_PROMPT, len(answer) // 2) if chats.is_text else 0
        prompts.append(prompt + answer[:given])
        expected.append(answer[given:])
    endings, most = vocabulary.endings(), min(max(map(len, expected)) + 8, _MOST_TOKENS)
    sizes = max(map(len, prompts)), most, len(prompts), _CACHE_BYTES
    trainer.engine.factory.make_room()
    columns = [[answer[:most] for answer in expected]]
    try:
        for model in (original, with_trained(trainer.engine.model, trainer.weights)):
            columns.append([*chain(*Generator(model, endings, *sizes, **job.resources).answers(prompts))])
    except BudgetError:
        return section(
            "Answers", "The memory that was allowed had no room to generate any beside the trainer."
        )
    texts = [
        [
            text + ("" if x[-1] in endings else " …")
            for x, text in zip(each, vocabulary.decode(each), strict=True)
        ]
        for each in columns
    ]
    asked = (
        ("… " if len(text) > _PROMPT_CHARACTERS else "") + " ".join(text[-_PROMPT_CHARACTERS:].split())
        for text in vocabulary.decode(prompts)
    )
    rows = zip(asked, *texts, strict=True)
    header = "Prompt", "Expected", "Before", "After"
    return section("Answers", "The likeliest token at each step.", table(header, rows, names=4))
