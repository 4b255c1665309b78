"""One run of a task: its options, the facts found so far, and who hears of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from onert_train.adapt.selectors import Trainable, with_frozen
from onert_train.compiler.target import MemoryLimit
from onert_train.ir.text import aligned, printable
from onert_train.model.model import Model
from onert_train.tasks.job.clock import Clock
from onert_train.tasks.job.options import TABLE, Options
from onert_train.tasks.job.result import Fact, Result
from onert_train.training.evaluation.evaluator import shown_score

Made = TypeVar("Made")

_LABEL_WIDTH = 12


class Listener:
    """Hears of a run's facts as they become known. This one ignores them."""

    def on_fact(self, fact: Fact) -> None: ...

    def on_caution(self, text: str) -> None: ...

    def on_section(self) -> None:
        """Marks the end of the setup, and of the epochs."""

    def on_result(self, result: Result) -> None: ...

    def spell(self, text: str) -> str:
        """Rewrites the options that a text names in backticks, as this listener's user gives them."""
        return text


class Printer(Listener):
    """Prints a run. All text passes through `printable`, since names come from users' files."""

    def on_fact(self, fact: Fact) -> None:
        value, reason = (printable(self.spell(text)) for text in (fact.value, fact.reason))
        label = self.styled(f"{fact.label:<{_LABEL_WIDTH - 1}} ", "bold")
        print(label + value + (reason and "  " + self.styled(f"({reason})", "dim")))

    def on_caution(self, text: str) -> None:
        print(" " * _LABEL_WIDTH + self.styled(printable(self.spell(text)), "yellow"))

    def on_section(self) -> None:
        print()

    def on_result(self, result: Result) -> None:
        before, after = result.comparison.before, result.comparison.after
        rows = [(name, shown_score(name, before[name]), shown_score(name, after[name])) for name in after]
        print()
        self.table((result.subject, "before", "after"), rows, right=(1, 2))
        is_forced = result.comparison.is_worse and not result.not_written
        for line in [f"It has {result.comparison}."] * is_forced + result.doubts:
            print(printable(line))

    def table(
        self, header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = ()
    ) -> None:
        """Prints aligned columns; those at the positions in `right` are flush right."""
        for number, line in enumerate(aligned([header, *rows], right)):
            print(line if number else self.styled(line, "bold"))

    def styled(self, text: str, style: str) -> str:
        return text


@dataclass
class Attempts:
    """What lasts when a job starts again under another memory limit."""

    told: set[Fact | str] = field(default_factory=set)
    earlier_peak: int = 0  # The process's, which a caller may have reached before the job.
    has_devices_limit: bool = False
    is_committed: bool = False


@dataclass
class Job:
    """What a task's hooks are given: the `options`, and a place to state facts and cautions."""

    options: Options
    listener: Listener
    purpose: str = "train"  # Or "evaluate", or "predict", whose data has no labels.
    is_node: bool = False  # Of a federated fleet, so that its data is only a part, and may lack classes.
    is_rehearsal: bool = False  # Nothing that it learns is worth keeping.
    classes: Sequence[str] = ()  # A new head's, if they are not for the data to decide.
    facts: list[Fact] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    memo: dict[object, Any] = field(default_factory=dict)
    limit: MemoryLimit | None = None  # Once the data is read: what all the job's trainers and sessions share.
    clock: Clock = field(default_factory=Clock)
    attempts: Attempts = field(default_factory=Attempts)

    def once(self, make: Callable[[Job, Model], Made], model: Model) -> Made:
        """Calls `make` the first time only, so that several hooks can share what it reads."""
        if make not in self.memo:
            self.memo[make] = make(self, model)
        return cast(Made, self.memo[make])

    def fact(self, label: str, value: str, reason: str = "") -> None:
        self.facts.append(Fact(label, value, reason))
        if self.facts[-1] not in self.attempts.told:
            self.listener.on_fact(self.facts[-1])

    def caution(self, text: str) -> None:
        self.cautions.append(text)
        if text not in self.attempts.told:
            self.listener.on_caution(text)

    @property
    def trainable(self) -> Trainable:
        return with_frozen(self.options.trainable, self.options.freeze)

    @property
    def resources(self) -> dict[str, Any]:
        """Returns the keywords of a session that runs beside the training."""
        given = self.options.pick("backends", "threads", "memory_budget", "memory_limit")
        return given | ({"memory_limit": self.limit} if self.limit else {})

    @property
    def resumed_choices(self) -> Mapping[str, str]:
        """Returns what the run that is resumed has chosen. Resuming says if its checkpoint is at fault."""
        if path := self.options.checkpoint if self.options.resume is True else self.options.resume:
            from onert_train.formats.state.checkpoint import saved_settings

            return saved_settings(path)
        return {}

    def paths(self, *but: str) -> list[Path]:
        """Lists the run's files, apart from those of the named options."""
        values = (getattr(self.options, name) for name in TABLE if name not in but)
        return [value for value in values if isinstance(value, Path)]


def listener_for(listener: Listener | None, progress: bool) -> Listener:
    return listener or (Printer() if progress else Listener())
