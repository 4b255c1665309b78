"""The task: adapters that learn the assistant's turns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import exp, sqrt
from typing import NoReturn

import numpy as np

from onert_train.data import Dataset
from onert_train.data.chat.packing import IGNORED
from onert_train.formats.gguf.reader import gguf_of
from onert_train.ir import INT32
from onert_train.ir.errors import OptionError
from onert_train.ir.progress import tracked
from onert_train.ir.types import ceil_div
from onert_train.losses.base import Loss, Output, OutputSpec, Target, Term
from onert_train.losses.crossentropy import cross_entropy
from onert_train.model.model import Model
from onert_train.ops.value import Value
from onert_train.tasks.chat.generation import Generator
from onert_train.tasks.chat.reading import ROW, context_of, prepare, read_chats, vocabulary_of
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import names_in
from onert_train.tasks.job.result import Predictions
from onert_train.tasks.task import DecidingScore, Recipe, Task
from onert_train.training.trainer import Trainer

RANK = 8
_RATE, _AT_WIDTH = 2e-3, 576  # The rate falls as the model widens, to 3e-4 at 7B.
_EPOCHS, _AT_TOKENS, _MOST_EPOCHS = 6, 16_000, 20  # Four times the data gets half the epochs.
_UPDATES_IN_EPOCH, _LARGEST_BATCH = 500, 8  # Rows are batched only once updates are plenty.
# Answers go on improving after the held-out loss has turned, so a perplexity a tenth above the best is still kept.
_SLACK = 0.1
_ANSWER_TOKENS, _CACHE_BYTES = 256, 1 << 27
_UNUSED = {
    *names_in("preprocessing", "tables", "loss"),
    *("labels", "input_shape", "class_names", "class_weights", "label_smoothing", "augment", "top", "stream"),
} - {"max_length", "encoding"}


class NextToken(Loss):
    """The mean cross-entropy of the scored tokens. It has no kind, as a classifier's metrics need all the logits."""

    name = "next_token"
    terms = (Term("loss", lambda labels: int(np.count_nonzero(labels != IGNORED))),)
    relates_samples, reads_logits = False, False

    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        *shape, tokens = outputs[0].shape
        return [Target("labels", tuple(shape), INT32, (0, tokens - 1), IGNORED)]

    def emit(
        self, outputs: Sequence[Output], targets: Sequence[Value], inputs: Sequence[Value]
    ) -> Sequence[Value]:
        return [cross_entropy(outputs[0].value, targets[0])]

    def derived(self, loss: float) -> dict[str, float]:
        return {"perplexity": exp(min(loss, 700))}


class Chat(Task):
    name = "chat"
    data = "chats as JSONL (messages, prompt and completion, Alpaca or ShareGPT), or plain text"
    unit = "packed row"

    def allows(self, model: Model) -> bool:
        return gguf_of(model) is not None

    def fits(self, job: Job, model: Model) -> str:
        return "the model is a language model"

    def recipe(self, job: Job, model: Model) -> Recipe:
        if (file := gguf_of(model)) is None:
            raise OptionError(f"`task='chat'` needs a language model in a .gguf file, unlike {model.name}.")
        for name in sorted(_UNUSED & job.options.given.keys()):
            raise OptionError(f"a language model has no use for `{name}`. Leave it out.")
        if job.purpose != "train":
            return Recipe({"batch_size": 1})
        rows, length = job.once(prepare, model).main.rows.x[0].shape
        batch = min(ceil_div(rows, _UPDATES_IN_EPOCH), _LARGEST_BATCH)
        adapters = {"lora": RANK, "lora_alpha": 2 * (job.options.lora or RANK)}
        width = file.integer(f"{file.architecture}.embedding_length", _AT_WIDTH)
        epochs = min(max(round(_EPOCHS * sqrt(_AT_TOKENS / (rows * max(length, ROW)))), 1), _MOST_EPOCHS)
        return Recipe(
            {"batch_size": batch, "clip_norm": 1.0, **({} if model.is_adapted else adapters)},
            rates=[float(f"{_RATE * min(_AT_WIDTH / width, 1):.1g}")],
            most_epochs=epochs,
            most_epochs_unvalidated=epochs,
            fewest_epochs=epochs,
            updates=epochs * ceil_div(rows, batch),
            warmup=0.1,
        )

    def read(self, job: Job, model: Model) -> Dataset:
        main = job.once(prepare, model).main
        job.fact("Inputs", f"{main.chats.origin}: {main.summary}")
        return main.rows

    def read_held_out(self, job: Job, model: Model, train: Dataset) -> Dataset | None:
        return None if job.options.validation is None else self.split(job, train)[1]

    def split(self, job: Job, data: Dataset) -> tuple[Dataset, Dataset | None]:
        _, held_out, remark = job.memo[prepare]
        job.fact("Validation", held_out.summary if held_out else "none", remark)
        return data, held_out and held_out.rows

    def losses(self, job: Job, model: Model, data: Dataset) -> Sequence[Loss]:
        is_text = job.once(prepare, model).main.chats.is_text
        job.fact(
            "Loss", f"cross-entropy of {'each next token' if is_text else 'the answers and their end tokens'}"
        )
        return [NextToken()]

    def deciding_score(self, job: Job, model: Model, held_out: Dataset, loss: Loss) -> DecidingScore:
        scored = sum(np.count_nonzero(labels != IGNORED) for labels in held_out.y[0].chunks())
        return DecidingScore("loss", [int(scored)], _SLACK)

    def illustrate(self, job: Job, original: Model, trainer: Trainer, data: Dataset) -> str:
        from onert_train.tasks.chat.report import answers

        prepared = job.once(prepare, original)
        return answers(job, original, trainer, prepared.held_out or prepared.main)

    def predictions(self, job: Job, model: Model) -> Predictions:
        chats, vocabulary = read_chats(job, model, job.options.data), vocabulary_of(model)
        items, endings = chats.items, vocabulary.endings()
        longest, length = max(chat.size for chat in items) + 1, job.options.max_length
        most = max(length - longest if length else min(_ANSWER_TOKENS, context_of(model) - longest), 1)
        job.fact("Answers", f"the likeliest token at each step, {most:,} at most", "`max_length` changes it")

        def rows() -> Iterator[list[object]]:
            yield [chats.kind, "ended", "answer"]
            room = 0 if job.options.pick("memory_limit", "memory_budget") else _CACHE_BYTES
            generator = Generator(model, endings, longest, most, len(items), room, **job.resources)
            batches, rest = generator.answers(chats.turns(chat)[0].prompt for chat in items), iter(items)
            for batch in tracked(batches, "answering", len(items), len):
                for tokens, text, chat in zip(batch, vocabulary.decode(batch), rest, strict=False):
                    yield [str(chat.place), "yes" if tokens[-1] in endings else "no", text]

        def arrays() -> NoReturn:
            raise OptionError("a language model's answers are texts. Write them to a .csv.")

        return Predictions(len(items), lambda at: str(items[at].place), (), arrays, rows)
