"""A subcommand's parser."""

from __future__ import annotations

import argparse
import re
import shutil
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onert_train.cli.flags.spelling import negated, with_flags
from onert_train.ir.errors import OptionError
from onert_train.tasks.job import parsers
from onert_train.tasks.job.options import TABLE, Options, flag, similar


@dataclass(frozen=True)
class Flags:
    """Which options of the table a subcommand takes, and how it presents them."""

    usage: str
    names: Sequence[str]
    required: Sequence[str] = ()
    help: Mapping[str, str] = field(default_factory=dict)  # Where an option means something narrower here.
    examples: str = ""  # With these, --help describes only the common flags.
    see_also: str = ""


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)  # A flag's name stays whole.


def add_flags(parser: argparse.ArgumentParser, flags: Flags, is_brief: bool) -> None:
    """Adds the flags. They give text, which `options_of` checks as it would keywords."""
    is_brief = is_brief and bool(flags.examples)
    # Abbreviated flags would stop working whenever a new flag shared their start.
    parser.usage, parser.formatter_class, parser.allow_abbrev = flags.usage, _Formatter, False
    if flags.examples:
        parser.description = f"{parser.description}\n\nexamples:\n{flags.examples}"
        parser.add_argument("--help-all", action="help", help="describe every flag")
    groups: dict[str, Any] = {}
    others: dict[str, list[str]] = {}
    for name in sorted(flags.names, key=lambda name: TABLE[name].group != "this command"):
        option = TABLE[name]
        text = with_flags(flags.help.get(name, option.help))
        if name == "model":
            parser.add_argument(name, metavar=option.metavar, help=text)
            continue
        title = "the flags that most runs need" if is_brief else option.group
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        is_hidden = is_brief and not option.is_common
        action = groups[title].add_argument(
            flag(name),
            dest=name,
            help=text + " (may be repeated)" * option.repeats,
            **_action(name),
        )
        if is_hidden:
            action.help = argparse.SUPPRESS
            others.setdefault(option.group, []).extend(
                [negated(name)] if option.default is True else action.option_strings
            )
    parser.epilog = _epilog(others, flags.see_also)


def _action(name: str) -> dict[str, Any]:
    option = TABLE[name]
    if option.parse is parsers.switch:
        if option.default is False:
            return {"action": "store_const", "const": True}
        return {"action": argparse.BooleanOptionalAction}
    if option.parse is parsers.path_or_switch:
        return {"metavar": option.metavar, "nargs": "?", "const": True}
    return {"metavar": option.metavar, "action": "append" if option.repeats else "store"}


def _epilog(others: Mapping[str, Sequence[str]], see_also: str) -> str:
    def wrapped(text: str, first: str = "", later: str = "") -> str:
        width = max(shutil.get_terminal_size().columns - 2, 40)
        return textwrap.fill(
            text, width, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
        )

    lines = [wrapped(f"{group}: {' '.join(names)}", "  ", "      ") for group, names in others.items()]
    listed = "\n".join(["other flags, which --help-all describes:", *lines]) if lines else ""
    return "\n\n".join(filter(None, [listed, wrapped(see_also)]))


def options_of(parser: argparse.ArgumentParser, flags: Flags, words: Sequence[str]) -> Options:
    """Parses a subcommand's words, or exits with its usage and the cause."""
    words = _with_values_attached(words)
    known = [name for name in flags.names if name != "model"]
    given, unknown = parser.parse_known_args(words)
    if unknown:
        wrong = next((word.partition("=")[0] for word in unknown if word.startswith("-")), "")
        meant = " or ".join(map(flag, similar(wrong, known))) if wrong else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}" + (meant and f". Did you mean {meant}?"))
    for name in flags.required:  # Only now, since a misspelt flag may be the one that is missing.
        if getattr(given, name) is None:
            parser.error(f"the following arguments are required: {flag(name)}")
    try:
        return Options.parse(vars(given), flags.names)
    except OptionError as error:
        parser.error(with_flags(str(error)))


def _with_values_attached(words: Sequence[str]) -> list[str]:
    """Writes `--mean -1,2` as `--mean=-1,2`, since argparse takes any but a plain negative number for a flag."""
    joined: list[str] = []
    for word in words:
        if joined and re.match(r"-\.?\d", word) and re.fullmatch(r"--[\w-]+", joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
