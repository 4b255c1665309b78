"""The `onert-train` command.

A subcommand is a module with a docstring, `add_arguments(parser)` and `run(arguments)`, which returns the
exit status.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache

from onert_train.cli import (
    demo,
    evaluate,
    export_c,
    gradcheck,
    inspect,
    plan,
    predict,
    profile,
    train,
    verify,
)
from onert_train.cli.display import FLAGS, complain, warn
from onert_train.cli.streams import Stream, guarded_streams
from onert_train.ir.errors import Error

_COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "inspect": inspect,
    "plan": plan,
    "profile": profile,
    "gradcheck": gradcheck,
    "verify": verify,
    "export-c": export_c,
    "demo": demo,
}
_WRITERS = (train.run, export_c.run, demo.run)
# A shell's statuses for a process ended by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141

_USAGE = """\
onert-train MODEL --data FILE [--epochs N] [--export OUT] [options]
       onert-train COMMAND [arguments]"""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    with guarded_streams() as output:
        return _run(list(sys.argv[1:] if argv is None else argv), output)


def _run(words: list[str], output: Stream) -> int:
    try:
        arguments = _parse(words)
        # A run that makes files must outlive its log. Any other has nothing to give but what it prints.
        output.is_result = arguments.run not in _WRITERS and not getattr(arguments, "out", None)
        with warnings.catch_warnings():
            once = cache(warn)  # Python forgets what it has shown whenever a library changes the filters.
            warnings.showwarning = lambda message, *details: once(str(message))
            return int(arguments.run(arguments))
    except Error as error:
        complain("\n".join([str(error), *getattr(error, "__notes__", ())]))
        return 1
    except MemoryError:
        complain(
            "out of memory. Try --memory-budget, a smaller --batch-size, or fewer layers with --trainable."
        )
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        return _PIPE_CLOSED


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="onert-train",
        usage=_USAGE,
        description="Fine-tune the model file you deploy, on the device that runs it.",
        epilog="New here? Try `onert-train demo`. For the training options, see `onert-train train --help`.",
    )
    parser.add_argument("--version", action="version", version=_version() if "--version" in words else "")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", prog="onert-train", required=True)
    for name, command in _COMMANDS.items():
        # Abbreviated flags would stop working whenever a new flag shared their start.
        subparser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        FLAGS.update({x.dest: x.option_strings[0] for x in subparser._actions if x.option_strings})
        subparser.set_defaults(run=command.run)
    if not words:
        words = ["--help"]
    elif words[0] not in (*_COMMANDS, "-h", "--help", "--version"):
        if (meant := get_close_matches(words[0], _COMMANDS, 1, 0.75)) and not os.path.lexists(words[0]):
            parser.error(f"{words[0]!r} is neither a command nor a file. Did you mean {meant[0]!r}?")
        words = ["train", *words]
    arguments, unknown = parser.parse_known_args(_with_values_attached(words))
    if unknown:
        subparsers.choices[words[0]].error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


def _with_values_attached(words: list[str]) -> list[str]:
    """Writes `--mean -1,2` as `--mean=-1,2`, since argparse takes any but a plain negative number for a flag."""
    joined: list[str] = []
    for word in words:
        if joined and re.match(r"-\.?\d", word) and re.fullmatch(r"--[\w-]+", joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return f"onert-train {version('onert-train')}"
    except PackageNotFoundError:
        return "onert-train, not installed"
