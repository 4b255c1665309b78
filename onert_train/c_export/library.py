"""Compiles a trainer's step and its prediction for a device, and lays out their memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onert_train.backends.memory import ALIGNMENT, Place
from onert_train.backends.native import library as native
from onert_train.backends.native.program import KERNEL_WORD, command_starts
from onert_train.c_export.device import device_target
from onert_train.c_export.linking import Constants, Linked, Region
from onert_train.c_export.patching import Patch, find_patch
from onert_train.c_export.scales import Scales, link_scales
from onert_train.compiler.pipeline import compile, takes_dropout_keys
from onert_train.compiler.training.interface import Role
from onert_train.compiler.training.updates import RATE, STEP, state_variable
from onert_train.data.batching import TensorSpec
from onert_train.ir import FLOAT32
from onert_train.ir.errors import OptionError, UnsupportedError
from onert_train.ir.types import round_up
from onert_train.training.dropout import first_key
from onert_train.training.spec import TrainingSpec
from onert_train.training.trainer import Trainer

_WORD = 4  # Bytes in a float, and in a dropout key.
# These bound each thread's stack, with room for other compilers. The GEMM's panel is most of it.
BASELINE_STACK_BYTES, _STACK_BYTES = 16 * 1024, 72 * 1024


@dataclass(frozen=True)
class Library:
    isa: str
    threads: int
    kernels: Sequence[str]  # In the order of their numbers in the programs.
    training: Linked
    prediction: Linked
    scales: Scales
    patch: Patch | str  # Or why the model's file cannot be changed in place.
    constants: bytes
    state: bytes  # At the start.
    inputs: Sequence[TensorSpec]
    targets: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    batch_size: int
    prediction_size: int  # In samples.
    learning_rate: float
    # Offsets in the arena, but for `keep`, which is among the constants.
    rate: int
    step: int
    keys: int
    keep: int
    weights_end: int
    losses: Sequence[int]
    key_count: int
    first_key: int
    choices: Sequence[str]

    @property
    def stack_bytes(self) -> int:
        return BASELINE_STACK_BYTES if self.isa == "baseline" else _STACK_BYTES

    @property
    def arena_bytes(self) -> int:
        return max(each.arena_bytes for each in self.programs.values())

    @property
    def programs(self) -> dict[str, Linked]:
        return _programs(self.training, self.prediction, self.scales)


def _programs(training: Linked, prediction: Linked, scales: Scales) -> dict[str, Linked]:
    measuring = {"measuring": scales.measuring} if scales.measuring else {}
    return {"training": training, "prediction": prediction, **measuring}


def compile_library(trainer: Trainer, isa: str, threads: int, budget: str | int | None) -> Library:
    state, size = trainer.engine.state, trainer.engine.batch_size
    steps = trainer.engine.steps.for_own_shapes(size)
    spec, single = steps.spec, trainer.engine.steps.for_own_shapes(1).spec
    if single.inputs != spec.inputs:
        single = spec
    _require_exportable(trainer, isa, spec)
    graph, objective, batch = steps.job(state.full_update, size)

    layout = trainer.engine.checkpoints.c_layout()
    weights, optimizer = layout.offsets
    rate, step, keys = layout.nbytes, layout.nbytes + _WORD, layout.nbytes + 2 * _WORD
    key_count = size if takes_dropout_keys(graph, batch) else 0
    variables = {
        **weights,
        **{state_variable(key): at for key, at in optimizer.items()},
        RATE: rate,
        STEP: step,
    }
    state_bytes = round_up(keys + key_count * _WORD, ALIGNMENT)
    weight_bytes = min(optimizer.values(), default=layout.nbytes)
    target = device_target(native.ISAS[isa], threads, budget, weight_bytes, state_bytes - weight_bytes)
    constants = Constants()

    artifact = compile(graph, objective, target, batch)
    assert artifact.interface is not None
    ends = {role: artifact.interface.operands(artifact.lowered.graph, role) for role in Role}
    others = dict.fromkeys(ends[Role.KEEP].values(), Place(Region.KEEP, 0))
    others |= dict.fromkeys(ends[Role.DROPOUT_KEYS].values(), Place(Region.KEYS, 0))
    for name, each in artifact.interface.fixed_shares(size, FLOAT32).items():
        others[ends[Role.SHARE][name]] = Place(Region.CONSTANTS, constants.add(each))
    given = [*ends[Role.INPUT].values(), *ends[Role.TARGET].values()]
    training = Linked(artifact, given, others, variables, constants)

    forward = compile(single.graph, None, target)
    lowered = forward.lowered.graph
    prediction = Linked(forward, [*lowered.inputs, *lowered.outputs], {}, variables, constants)
    keep = constants.add((np.arange(artifact.micro_batches) >= artifact.choices.replicas).astype(FLOAT32))
    scales = link_scales(single, target, variables, constants)
    try:
        patch: Patch | str = find_patch(trainer, weights)
    except UnsupportedError as error:
        patch = str(error)
    return Library(
        isa=isa,
        threads=threads,
        kernels=_renumber_kernels(_programs(training, prediction, scales).values()),
        training=training,
        prediction=prediction,
        scales=scales,
        patch=patch,
        constants=bytes(constants.content),
        state=bytes(layout.encode(state.steps, state.updates)),
        inputs=spec.inputs,
        targets=spec.targets,
        outputs=single.specialization.tensor_specs("output", single.specialization.graph.outputs),
        batch_size=size,
        prediction_size=single.model_batch_size,
        learning_rate=trainer.optimizer.rate_after(state.updates),
        rate=rate,
        step=step,
        keys=keys,
        keep=keep,
        weights_end=weight_bytes,
        losses=[training.offset_in_arena(x) for x in ends[Role.LOSS].values()],
        key_count=key_count,
        first_key=first_key(trainer.engine.seed),
        choices=artifact.savings,
    )


def _require_exportable(trainer: Trainer, isa: str, spec: TrainingSpec) -> None:
    model_batch_size = spec.model_batch_size
    if not isinstance(isa, str) or isa not in native.ISAS:
        raise OptionError(
            f"the instruction set must be one of {', '.join(native.ISAS)}, and not {isa!r}. "
            "baseline compiles for any processor"
        )
    if type(trainer.optimizer).__module__.endswith("from_optax"):
        raise UnsupportedError("an optax optimizer runs in JAX, and has no C. Use one of ot.optimizers")
    if trainer.optimizer.accumulate > 1:
        raise OptionError(
            "an exported step does not accumulate. Raise the batch size: under a budget, it takes no more"
        )
    if trainer.engine.batch_size % model_batch_size:
        raise OptionError(
            f"the model runs {model_batch_size} samples at once. Make the batch size a multiple of that"
        )
    if trainer.engine.model.graph.state:
        raise UnsupportedError(
            "the model keeps variables from one run to the next, and a library would forget them at each call. "
            "Export a form of it that takes the whole sequence, or its state, as an input"
        )
    for tensor_spec in spec.inputs:
        if tensor_spec.dtype.kind not in "iub" and tensor_spec.dtype != FLOAT32:
            raise UnsupportedError(
                f"{tensor_spec} is {tensor_spec.dtype.name}, and a library takes float32 and integers"
            )
    trainer.engine.state.require_finite("nothing was exported")


def _renumber_kernels(programs: Iterable[Linked]) -> list[str]:
    """Numbers the kernels that the programs use from 0, and returns their names."""
    names, used = list(native.load().kernels), dict[str, int]()
    for words in (program.words for program in programs):
        for at in command_starts(words.tolist()):
            words[at + KERNEL_WORD] = used.setdefault(names[words[at + KERNEL_WORD]], len(used))
    return list(used)
