"""The flags that describe the optimizer."""

from __future__ import annotations

import argparse
import inspect
from typing import Any

import onert_train as ot
from onert_train.cli import options
from onert_train.ir.errors import OptionError
from onert_train.ir.text import count

_OPTAX = "optax."
_CLASSES = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "rmsprop": "RMSprop", "lion": "Lion"}
_USUAL_RATE, _OTHER_RATES = 1e-3, {"sgd": 1e-2, "lion": 1e-4}  # Keras's defaults.


def optimizer_name(text: str) -> str:
    name = text.lower()
    if name not in _CLASSES and not name.startswith(_OPTAX):
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_CLASSES)} or optax.NAME")
    return name


def _rate_factor(text: str) -> tuple[str | int, float]:
    group, _, factor = text.rpartition("=")
    if not group:
        raise argparse.ArgumentTypeError(f"{text!r} is not a group and a factor, such as first:10=0.1")
    return int(group) if group.isdecimal() else group, options.positive(factor)


def add_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The flags that change what a step computes."""
    group = parser.add_argument_group("optimizer")
    group.add_argument(
        "--optimizer",
        type=optimizer_name,
        default="adam",
        metavar="NAME",
        help=f"{', '.join(_CLASSES)}, or one of optax's, such as optax.lamb (default: adam)",
    )
    group.add_argument(
        "--clip-value", type=options.positive, metavar="X", help="limit each gradient element to this size"
    )
    group.add_argument(
        "--clip-norm", type=options.positive, metavar="X", help="limit the norm of all gradients together"
    )
    group.add_argument(
        "--accumulate",
        type=options.at_least(1),
        default=1,
        metavar="K",
        help="update once for every K batches, with their mean gradient (default: 1)",
    )
    group.add_argument(
        "--state-bits",
        type=int,
        choices=(8, 32),
        default=32,
        help="of each number in the state of adam or adamw; 8 rounds them (default: 32)",
    )
    return group


def add_learning_rate(group: argparse._ActionsContainer, default: str = "0.001") -> None:
    group.add_argument(
        "--learning-rate",
        type=options.positive,
        metavar="X",
        help=f"(default: {default}; 0.01 for sgd, 0.0001 for lion)",
    )


def add_rate_arguments(group: argparse._ActionsContainer) -> None:
    add_learning_rate(group, "for adam, chosen in short trials")
    group.add_argument(
        "--lr-factor",
        type=_rate_factor,
        action="append",
        default=[],
        metavar="WHICH=X",
        help="multiply the learning rate of a group, as in first:10=0.1; repeat it for several",
    )
    group.add_argument(
        "--lr-schedule",
        type=str.lower,
        choices=("cosine", "linear"),
        help="let the learning rate fall to 0 over --epochs",
    )
    group.add_argument(
        "--warmup",
        type=options.at_least(0),
        default=0,
        metavar="STEPS",
        help="after rising for so many updates",
    )
    group.add_argument(
        "--lr-steps",
        type=options.at_least(1),
        metavar="STEPS",
        help="the updates in the whole schedule (default: those of this run)",
    )


def peak_rate(arguments: argparse.Namespace) -> float:
    return arguments.learning_rate or _OTHER_RATES.get(arguments.optimizer.removeprefix(_OPTAX), _USUAL_RATE)


def is_given(arguments: argparse.Namespace) -> bool:
    """Tell whether the user has taken the learning rate out of the recipe's hands."""
    return bool(arguments.learning_rate or arguments.lr_schedule or arguments.optimizer != "adam")


def check(arguments: argparse.Namespace, samples: int, epochs: int) -> None:
    if (batches := epochs * -(-samples // arguments.batch_size)) < arguments.accumulate:
        raise OptionError(
            f"--accumulate {arguments.accumulate} would never update: the run has {batches} batches"
        )
    if not arguments.lr_schedule and (arguments.warmup or arguments.lr_steps):
        raise OptionError("--warmup and --lr-steps shape a schedule. Add --lr-schedule cosine or linear.")


def for_training(arguments: argparse.Namespace, samples: int, epochs: int) -> tuple[Any, str]:
    """The optimizer for a run over so many samples, and its description."""
    peak = peak_rate(arguments)
    rate, words = peak, [f"learning rate {peak:g}"]
    if arguments.lr_schedule:
        steps = arguments.lr_steps or epochs * -(-samples // arguments.batch_size) // arguments.accumulate
        if arguments.warmup >= steps:
            raise OptionError(f"--warmup {arguments.warmup} must be less than the schedule's {steps} updates")
        rate = _schedule(arguments, peak, steps)
        words.append(f"{arguments.lr_schedule} over {count(steps, 'update')}")
        words += [f"warm-up {arguments.warmup:,}"] if arguments.warmup else []
    return make(arguments, rate), description(arguments, ", ".join(words))


def description(arguments: argparse.Namespace, rate: str) -> str:
    words = [arguments.optimizer, rate]
    words += [f"gradients clipped at {arguments.clip_value:g}"] if arguments.clip_value else []
    words += [f"norm clipped at {arguments.clip_norm:g}"] if arguments.clip_norm else []
    words += [f"{arguments.state_bits}-bit state"] if arguments.state_bits != 32 else []
    words.append(f"batches of {arguments.batch_size}")
    words += [f"{arguments.accumulate} to an update"] if arguments.accumulate > 1 else []
    return ", ".join(words)


def make(arguments: argparse.Namespace, rate: Any) -> Any:
    state = {} if arguments.state_bits == 32 else {"state_bits": arguments.state_bits}
    if state and arguments.optimizer not in ("adam", "adamw"):
        raise OptionError(
            f"--state-bits 8 is for adam and adamw, not {arguments.optimizer}. Leave out one flag."
        )
    if arguments.optimizer.startswith(_OPTAX):
        return _from_optax(arguments, rate)
    return getattr(ot.optimizers, _CLASSES[arguments.optimizer])(
        rate,
        clip_value=arguments.clip_value,
        clip_norm=arguments.clip_norm,
        accumulate=arguments.accumulate,
        **state,
    )


def _schedule(arguments: argparse.Namespace, peak: float, steps: int) -> Any:
    is_cosine, warmup = arguments.lr_schedule == "cosine", arguments.warmup
    if not arguments.optimizer.startswith(_OPTAX):
        return (ot.optimizers.cosine_decay if is_cosine else ot.optimizers.linear_decay)(peak, steps, warmup)
    # optax evaluates its schedule under jax.jit, which ours do not allow.
    optax, rest = _import_optax(), steps - warmup
    fall = optax.cosine_decay_schedule(peak, rest) if is_cosine else optax.linear_schedule(peak, 0.0, rest)
    return (
        optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), fall], [warmup]) if warmup else fall
    )


def _from_optax(arguments: argparse.Namespace, rate: Any) -> Any:
    optax, name = _import_optax(), arguments.optimizer.removeprefix(_OPTAX)
    known = {each: maker for each, maker in vars(optax).items() if each[0] != "_" and _is_optimizer(maker)}
    if name not in known:
        raise OptionError(
            f"optax has no optimizer {name!r} to make from a rate; choose from {', '.join(known)}"
        )
    try:
        links = [known[name](learning_rate=rate)]
    except (TypeError, ValueError) as error:
        raise OptionError(f"optax.{name} needs other settings ({error}); make it in Python") from None
    links[:0] = [optax.clip_by_global_norm(arguments.clip_norm)] if arguments.clip_norm else []
    links[:0] = [optax.clip(arguments.clip_value)] if arguments.clip_value else []
    # A lone link stays bare, so that its checkpoints fit a script that uses the same optimizer.
    chain = optax.chain(*links) if len(links) > 1 else links[0]
    return optax.MultiSteps(chain, arguments.accumulate) if arguments.accumulate > 1 else chain


def _is_optimizer(maker: object) -> bool:
    """optax's scale_by_* functions are only links of a chain."""
    if not inspect.isfunction(maker) or maker.__name__.startswith("scale_by"):
        return False
    return "learning_rate" in inspect.signature(maker).parameters


def _import_optax() -> Any:
    try:
        import optax
    except ImportError:
        raise OptionError("optax's optimizers need JAX and optax: pip install 'onert-train[jax]'") from None
    return optax
