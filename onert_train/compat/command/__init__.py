"""The `onert_train` command, which stands in for onert's."""

from __future__ import annotations

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onert_train as ot
from onert_train.compat.command.epochs import Epochs, Interrupted
from onert_train.compat.command.flags import Parser, make_parser
from onert_train.compat.command.phases import Phases
from onert_train.compat.command.raw_data import read_tensors, split
from onert_train.compat.config import Config
from onert_train.compat.records import lossinfo, spoken, trainable_ops, traininfo
from onert_train.compat.settings import checked, parameter_block, stored_settings
from onert_train.compat.training import Training
from onert_train.formats.nnpackage.reader import is_package, package_config
from onert_train.ir.errors import OptionError

_FAILED = 255
_EXPORTS = ("export_checkpoint", "export_circle", "export_circleplus")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    parser = make_parser()
    try:
        flags = parser.parse_args(argv)
        _check_destinations(parser, flags)
        return _run(parser, flags)
    except SystemExit as exit:
        return int(exit.code or 0)
    except ot.Error as error:
        _complain(str(error))
        return _FAILED
    except MemoryError:
        _complain("out of memory. Lower --batch_size or --num_of_trainable_ops")
        return _FAILED
    except KeyboardInterrupt:
        _complain("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Otherwise Python reports the closed pipe again as it flushes on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run(parser: Parser, flags: Namespace) -> int:
    phases = Phases(flags.mem_poll)
    print("Package Filename" if is_package(flags.model) else "Model Filename", flags.model)
    with phases.measuring("MODEL_LOAD"):
        model, config = ot.load(flags.model), Config(package_config(flags.model))
    info = _settings(parser, flags, model)
    names = spoken(info.loss_info.loss), spoken(info.opt)
    print(parameter_block(info, f"{info.learning_rate:g}", *names, width=20), flush=True)
    with phases.measuring("PREPARE"):
        training = Training(model, config, info, {})
        if flags.checkpoint:
            training.load_checkpoint(flags.checkpoint)
    if not training.trains:
        _complain("no weight trains with these settings. Raise --num_of_trainable_ops, or give -1 for all")
    inputs = read_tensors(flags.inputs, training.input_types)
    expected = read_tensors(flags.expected, training.output_types)
    parts = split(inputs, expected, flags.validation_split, info.batch_size)
    try:
        with phases.measuring("EXECUTE"):
            times = Epochs(training, flags.export_checkpoint, flags.metric == 0).run(flags.epoch, *parts)
    except Interrupted as stop:
        saved = flags.export_checkpoint
        advice = (
            f"Go on with --checkpoint {saved}" if saved else "--export_checkpoint would have kept the work"
        )
        _complain(f"stopped by {stop}. {advice}")
        return stop.status
    if flags.export_circle:
        training.export(flags.export_circle)
    if flags.export_circleplus:
        training.export(flags.export_circleplus, with_settings=True)
    print(phases.report(times), flush=True)
    return 0


def _settings(parser: Parser, flags: Namespace, model: ot.Model) -> traininfo:
    """Merges the flags over the model's metadata, field by field."""
    stored = stored_settings(model)
    values: dict[str, Any] = {
        "learning_rate": stored.learning_rate,
        "batch_size": stored.batch_size,
        "loss": stored.loss_info.loss,
        "loss_reduction_type": stored.loss_info.reduction_type,
        "optimizer": stored.opt,
    }
    given = {name: getattr(flags, name) or value for name, value in values.items()}
    if missing := [f"--{name}" for name, value in given.items() if not value]:
        parser.error(f"give {', '.join(missing)}, for which the model has no Circle+ metadata")
    rate, batch_size, loss, reduction, optimizer = given.values()
    info = replace(
        stored, learning_rate=rate, batch_size=batch_size, loss_info=lossinfo(loss, reduction), opt=optimizer
    )
    if flags.num_of_trainable_ops is not None:
        info.num_of_trainable_ops = flags.num_of_trainable_ops
    elif not stored.opt:
        info.num_of_trainable_ops = trainable_ops.ALL
    try:
        return checked(info, model)
    except OptionError as error:
        parser.error(str(error))


def _check_destinations(parser: Parser, flags: Namespace) -> None:
    """Checks before training that each export can be written, and overwrites no input."""
    taken = {
        "the model": flags.model,
        "--load_input:raw": flags.inputs,
        "--load_expected:raw": flags.expected,
    }
    for name in _EXPORTS:
        if (path := getattr(flags, name)) is None:
            continue
        target = Path(os.path.realpath(path))
        if os.path.isdir(target) or not os.access(f"{target.parent}/.", os.W_OK):  # noqa: PTH112 (it never raises)
            parser.error(f"--{name} cannot write {path}; name a file in a folder that exists and is writable")
        others = taken if name == "export_checkpoint" else {**taken, "--checkpoint": flags.checkpoint}
        for role, other in others.items():
            if other and (target == (real := Path(os.path.realpath(other))) or _is_file_in(target, real)):
                parser.error(f"--{name} would overwrite {role}, {other}; name another file")
        taken[f"--{name}"] = path


def _is_file_in(path: Path, package: Path) -> bool:
    return path.is_relative_to(package) and os.path.lexists(path)


def _complain(message: str) -> None:
    print(f"onert_train: {message}", file=sys.stderr)
