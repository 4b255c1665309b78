"""Makes the optimizer that the options describe."""

from __future__ import annotations

import inspect
from typing import Any

from onert_train import optimizers
from onert_train.ir.errors import OptionError
from onert_train.ir.text import count
from onert_train.ir.types import ceil_div
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import Options
from onert_train.tasks.job.parsers import OPTAX, OPTIMIZERS

_USUAL_RATE, _OTHER_RATES = 1e-3, {"sgd": 1e-2, "lion": 1e-4}  # Keras's defaults.


def peak_rate(options: Options) -> float:
    return options.learning_rate or _OTHER_RATES.get(options.optimizer.removeprefix(OPTAX), _USUAL_RATE)


def is_given(options: Options) -> bool:
    """Tells whether the user has taken the learning rate out of the recipe's hands."""
    return bool(options.learning_rate or options.lr_schedule or options.optimizer != "adam")


def follows_recipe(job: Job) -> bool:
    return job.purpose == "train" and not is_given(job.options)


def check(options: Options, samples: int, epochs: int) -> None:
    if (batches := epochs * ceil_div(samples, options.batch_size)) < options.accumulate:
        raise OptionError(
            f"`accumulate={options.accumulate}` would never update: the run has {batches} batches"
        )
    if not options.lr_schedule and (options.warmup or options.lr_steps):
        raise OptionError(
            "`warmup` and `lr_steps` shape a schedule. Add `lr_schedule='cosine'` or `lr_schedule='linear'`."
        )


def for_training(options: Options, samples: int, epochs: int) -> tuple[Any, str]:
    """Makes the optimizer for a run over so many samples, and its description."""
    peak = peak_rate(options)
    rate, words = peak, [f"learning rate {peak:g}"]
    if options.lr_schedule:
        steps = options.lr_steps or epochs * ceil_div(samples, options.batch_size) // options.accumulate
        if options.warmup >= steps:
            raise OptionError(f"`warmup={options.warmup}` must be less than the schedule's {steps} updates")
        rate = _schedule(options, peak, steps)
        words.append(f"{options.lr_schedule} over {count(steps, 'update')}")
        words += [f"warm-up {options.warmup:,}"] if options.warmup else []
    return make(options, rate), description(options, ", ".join(words))


def description(options: Options, rate: str) -> str:
    words = [options.optimizer, rate]
    words += [f"gradients clipped at {options.clip_value:g}"] if options.clip_value else []
    words += [f"norm clipped at {options.clip_norm:g}"] if options.clip_norm else []
    words += [f"{options.state_bits}-bit state"] if options.state_bits != 32 else []
    words.append(f"batches of {options.batch_size}")
    words += [f"{options.accumulate} to an update"] if options.accumulate > 1 else []
    return ", ".join(words)


def make(options: Options, rate: Any) -> Any:
    state = {} if options.state_bits == 32 else {"state_bits": options.state_bits}
    if state and options.optimizer not in ("adam", "adamw"):
        raise OptionError(f"`state_bits=8` is for adam and adamw, not {options.optimizer}. Leave one out.")
    if options.optimizer.startswith(OPTAX):
        return _from_optax(options, rate)
    return getattr(optimizers, OPTIMIZERS[options.optimizer])(
        rate,
        clip_value=options.clip_value,
        clip_norm=options.clip_norm,
        accumulate=options.accumulate,
        **state,
    )


def _schedule(options: Options, peak: float, steps: int) -> Any:
    is_cosine, warmup = options.lr_schedule == "cosine", options.warmup
    if not options.optimizer.startswith(OPTAX):
        return (optimizers.cosine_decay if is_cosine else optimizers.linear_decay)(peak, steps, warmup)
    # optax evaluates its schedule under jax.jit, which ours do not allow.
    optax, rest = _import_optax(), steps - warmup
    fall = optax.cosine_decay_schedule(peak, rest) if is_cosine else optax.linear_schedule(peak, 0.0, rest)
    return (
        optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), fall], [warmup]) if warmup else fall
    )


def _from_optax(options: Options, rate: Any) -> Any:
    optax, name = _import_optax(), options.optimizer.removeprefix(OPTAX)
    known = {each: maker for each, maker in vars(optax).items() if each[0] != "_" and _is_optimizer(maker)}
    if name not in known:
        raise OptionError(
            f"optax has no optimizer {name!r} to make from a rate; choose from {', '.join(known)}"
        )
    try:
        links = [known[name](learning_rate=rate)]
    except (TypeError, ValueError) as error:
        raise OptionError(f"optax.{name} needs other settings ({error}); give it to a Trainer") from None
    links[:0] = [optax.clip_by_global_norm(options.clip_norm)] if options.clip_norm else []
    links[:0] = [optax.clip(options.clip_value)] if options.clip_value else []
    # A lone link stays bare, so that its checkpoints fit a script that uses the same optimizer.
    chain = optax.chain(*links) if len(links) > 1 else links[0]
    return optax.MultiSteps(chain, options.accumulate) if options.accumulate > 1 else chain


def _is_optimizer(maker: object) -> bool:
    """Excludes optax's scale_by_* functions, which are only links of a chain."""
    if not inspect.isfunction(maker) or maker.__name__.startswith("scale_by"):
        return False
    return "learning_rate" in inspect.signature(maker).parameters


def _import_optax() -> Any:
    try:
        import optax
    except ImportError:
        raise OptionError("optax's optimizers need JAX and optax: pip install 'onert-train[jax]'") from None
    return optax
