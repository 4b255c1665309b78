"""The `onert-train` command.

A subcommand is a module with a docstring, `add_arguments(parser)` and `run(arguments)`, which returns the
exit status.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from difflib import get_close_matches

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
from onert_train.cli.display import complain, warn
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
# A shell's statuses for a process ended by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141

_USAGE = """\
onert-train MODEL --data FILE [--epochs N] [--export OUT] [options]
       onert-train COMMAND [arguments]"""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Progress must reach a log file as it happens, and an unencodable name is no error.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        arguments = _parse(list(sys.argv[1:] if argv is None else argv))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *details: warn(str(message))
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
        # Otherwise Python reports the closed pipe again as it flushes on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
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
        subparser.set_defaults(run=command.run)
    if not words:
        words = ["--help"]
    elif words[0] not in (*_COMMANDS, "-h", "--help", "--version"):
        if (meant := get_close_matches(words[0], _COMMANDS, 1, 0.75)) and not os.path.lexists(words[0]):
            parser.error(f"{words[0]!r} is neither a command nor a file. Did you mean {meant[0]!r}?")
        words = ["train", *words]
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        subparsers.choices[words[0]].error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


def _version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return f"onert-train {version('onert-train')}"
    except PackageNotFoundError:
        return "onert-train, not installed"
