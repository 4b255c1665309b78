"""The `onert-train` command: it parses flags into options, and prints what the layers below find."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType

from onert_train.cli.flags.parser import add_flags, options_of
from onert_train.cli.output.display import Terminal, complain, warn
from onert_train.cli.output.streams import Stream, guarded_streams
from onert_train.ir.errors import Error
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import Options

COMMANDS = (
    "train",
    "evaluate",
    "predict",
    "inspect",
    "plan",
    "profile",
    "gradcheck",
    "verify",
    "export-c",
    "demo",
)
_HELP = ("-h", "--help", "--version")
_WRITERS = ("train", "export-c", "demo")
# A shell's statuses for a process ended by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141

_USAGE = """\
onert-train MODEL --data PATH [--export FILE] [options]
       onert-train COMMAND [arguments]"""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    with guarded_streams() as output:
        return _run(list(sys.argv[1:] if argv is None else argv), output)


def command_module(name: str) -> ModuleType:
    """Imports a subcommand, so that a run holds no other's code."""
    return import_module(f"onert_train.cli.commands.{name.replace('-', '_')}")


def _run(words: list[str], output: Stream) -> int:
    try:
        command, options = parse(words)
        # A run that makes files must outlive its log. Any other has nothing to give but what it prints.
        output.is_result = command not in _WRITERS and not options.out
        with warnings.catch_warnings():
            once = cache(warn)  # Python forgets what it has shown whenever a library changes the filters.
            warnings.showwarning = lambda message, *details: once(str(message))
            return int(command_module(command).run(Job(options, Terminal())))
    except Error as error:
        complain("\n".join([str(error), *getattr(error, "__notes__", ())]))
        return 1
    except MemoryError:
        complain(
            "out of memory. Try --memory-limit, a smaller --batch-size, or fewer layers with --trainable."
        )
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        return _PIPE_CLOSED


def parse(words: list[str]) -> tuple[str, Options]:
    """Returns the subcommand and its options, or exits with help or an error."""
    parser, subparsers = _parsers(words, is_brief="--help-all" not in words)
    if not words or words[0] in _HELP:
        parser.parse_args(words[:1] or ["--help"])
    if words[0] not in COMMANDS:
        if not os.path.lexists(words[0]):
            from difflib import get_close_matches

            for meant in get_close_matches(words[0], COMMANDS, 1, 0.75):
                parser.error(f"{words[0]!r} is neither a command nor a file. Did you mean {meant!r}?")
        words = ["train", *words]
    return words[0], options_of(subparsers[words[0]], command_module(words[0]).FLAGS, words[1:])


def _parsers(
    words: list[str], is_brief: bool
) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="onert-train",
        usage=_USAGE,
        description="Fine-tune the model file you deploy, on the device that runs it.",
        epilog="New here? Try `onert-train demo`. For the training options, see `onert-train train --help`.",
    )
    parser.add_argument("--version", action="version", version=_version() if "--version" in words else "")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", prog="onert-train", required=True)
    for name in (
        COMMANDS if not words or words[0] in _HELP else [words[0] if words[0] in COMMANDS else "train"]
    ):
        command = command_module(name)
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        add_flags(subparser, command.FLAGS, is_brief)
    return parser, subparsers.choices


def _version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return f"onert-train {version('onert-train')}"
    except PackageNotFoundError:
        return "onert-train, not installed"
